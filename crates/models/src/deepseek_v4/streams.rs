//! The four residual streams, and the hyper-connections that read and write them.

use std::sync::Arc;

use rorqual_checkpoint::{Result, V4Settings};
use rorqual_ops::{Buffer, Embed, Fold, HyperConnect, Matrix, Plan, RmsNorm, STREAMS, Vector};

use crate::parts::Loader;

/// A weight for the sublayer's result in each stream, and one for each stream in each other.
const COEFFICIENTS: usize = STREAMS + STREAMS * STREAMS;

pub struct HyperConnection {
    mixer: Vector,
    base: Vector,
    scale: [f32; 3],
    epsilon: f32,
    sinkhorn_rounds: usize,
    norm: RmsNorm,
}

impl HyperConnection {
    pub fn of_sublayer(loader: Loader, v4: &V4Settings, name: &str) -> Result<Self> {
        let (name, norm) = (format!("hc_{name}"), format!("{name}_norm"));
        Self::load(loader, v4, [&name, &norm], STREAMS + COEFFICIENTS, 3)
    }

    /// Nothing comes back from the head, so this one only weighs the streams.
    pub fn of_head(loader: Loader, v4: &V4Settings) -> Result<Self> {
        Self::load(loader, v4, ["output_hc", "output_norm"], STREAMS, 1)
    }

    fn load(
        loader: Loader,
        v4: &V4Settings,
        [name, norm]: [&str; 2],
        outputs: usize,
        scales: usize,
    ) -> Result<Self> {
        let hidden = loader.settings.hidden;
        let vector =
            |part, shape: &[usize]| loader.weights.vector(&format!("{name}_{part}"), shape);
        let mut scale = [0.0; 3];
        scale[..scales].copy_from_slice(&vector("scale", &[scales])?);
        Ok(Self {
            mixer: vector("fn", &[outputs, STREAMS * hidden])?,
            base: vector("base", &[outputs])?,
            scale,
            epsilon: v4.hyper_epsilon,
            sinkhorn_rounds: v4.sinkhorn_rounds,
            norm: loader.norm(norm, hidden)?,
        })
    }
}

pub struct Streams {
    streams: Buffer,
    /// The last sublayer's result and coefficients, which the next hyper-connection folds in.
    unfolded: Option<(Buffer, Buffer)>,
}

impl Streams {
    pub fn embed(plan: &mut Plan, table: &Arc<Matrix>) -> Self {
        let streams = plan.buffer(STREAMS * table.columns);
        plan.push(Embed {
            table: table.clone(),
            scale: 1.0,
            output: streams,
        });
        Self {
            streams,
            unfolded: None,
        }
    }

    pub fn around(
        &mut self,
        plan: &mut Plan,
        connection: &HyperConnection,
        sublayer: impl FnOnce(&mut Plan, Buffer) -> Buffer,
    ) {
        let coefficients = plan.buffer(COEFFICIENTS);
        let input = self.mix(plan, connection, Some(coefficients));
        self.unfolded = Some((sublayer(plan, input), coefficients));
    }

    pub fn collapse(mut self, plan: &mut Plan, connection: &HyperConnection) -> Buffer {
        self.mix(plan, connection, None)
    }

    fn mix(
        &mut self,
        plan: &mut Plan,
        connection: &HyperConnection,
        coefficients: Option<Buffer>,
    ) -> Buffer {
        let streams = self.streams;
        let fold = self.unfolded.take().map(|(branch, coefficients)| {
            self.streams = plan.buffer(streams.width);
            Fold {
                branch,
                coefficients,
                streams: self.streams,
            }
        });
        let output = plan.buffer(streams.width / STREAMS);
        plan.push(HyperConnect {
            streams,
            fold,
            mixer: connection.mixer.clone(),
            base: connection.base.clone(),
            scale: connection.scale,
            epsilon: connection.epsilon,
            sinkhorn_rounds: connection.sinkhorn_rounds,
            norm: connection.norm.clone(),
            coefficients,
            output,
        });
        output
    }
}
