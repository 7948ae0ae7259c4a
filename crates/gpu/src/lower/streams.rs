//! Hyper-connections and Engram, which work on the four residual streams.

use rorqual_kernels::hyper::{self, Streams};
use rorqual_ops::{Buffer, Engram, Fold, HyperConnect, Mixer, Phase, Result, Weighting};

use super::Lowering;

impl Lowering<'_> {
    fn streams(&self, before: Buffer, fold: Option<&Fold>) -> Streams {
        Streams {
            before: self.view(before),
            fold: fold.map(|fold| hyper::Fold {
                branch: self.view(fold.branch),
                coefficients: self.view(fold.coefficients),
                streams: self.view(fold.streams),
            }),
        }
    }

    fn mixer(&mut self, mixer: &Mixer, output: Buffer) -> Result<hyper::Mixer> {
        let parts = hyper::parts_bytes(self.plan.rows(output), output.width);
        Ok(hyper::Mixer {
            matrix: self.inventory.constant(&mixer.matrix)?,
            base: self.inventory.constant(&mixer.base)?,
            scale: mixer.scale,
            epsilon: mixer.epsilon,
            sinkhorn_rounds: mixer.sinkhorn_rounds,
            parts: self.lowered.block(parts),
            coefficients: mixer.coefficients.map(|buffer| self.view(buffer)),
        })
    }

    pub(super) fn hyper_connect(&mut self, op: &HyperConnect) -> Result<()> {
        let mixer = op.mixer.as_ref().map(|mixer| self.mixer(mixer, op.output));
        let connection = hyper::HyperConnection {
            streams: self.streams(op.streams, op.fold.as_ref()),
            mixer: mixer.transpose()?,
            weighting: match op.weighting {
                Weighting::Own => hyper::Weighting::Own,
                Weighting::First => hyper::Weighting::First,
                Weighting::Carried(carried) => hyper::Weighting::Carried(self.view(carried)),
            },
            norm: self.row_norm(&op.norm)?,
            output: self.view(op.output),
        };
        let collapse_first = match op.weighting {
            Weighting::Own => self.profile.bundles() && self.profile.collapses_first,
            _ => self.plan.shape.phase == Phase::Decode,
        };
        let launches = hyper::hyper_connect(self.step(op.output), connection, collapse_first);
        self.extend(launches);
        Ok(())
    }

    pub(super) fn engram(&mut self, op: &Engram) -> Result<()> {
        let engram = hyper::Engram {
            streams: self.streams(op.streams, op.fold.as_ref()),
            recalled: self.view(op.recalled),
            gate: self.inventory.constant(&op.gate)?,
            epsilon: op.epsilon,
            output: self.view(op.output),
        };
        self.push(hyper::engram(self.step(op.output), engram));
        Ok(())
    }
}
