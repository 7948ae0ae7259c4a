//! The pieces that families have in common.

use std::sync::Arc;

use rorqual_checkpoint::{ExpertCounts, Result, Settings, Weights};
use rorqual_ops::{
    Buffer, Cache, CacheFormat, Choice, Embed, Experts, FeedForward, Join, Matrix, Plan, Precision,
    Project, Retention, RmsNorm, Route, STREAMS, Scoring, Store, SwiGlu,
};

use crate::residual::Residual;

/// What loading any part of a model needs.
#[derive(Clone, Copy)]
pub struct Loader<'a> {
    pub weights: Weights<'a>,
    pub settings: &'a Settings,
    pub precision: Precision,
}

impl Loader<'_> {
    pub fn layer(self, index: usize) -> Self {
        Self {
            weights: self.weights.layer(index),
            ..self
        }
    }

    /// A matrix that takes the hidden state.
    pub fn projection(&self, name: &str, rows: usize) -> Result<Arc<Matrix>> {
        self.weights.matrix(name, rows, self.settings.hidden)
    }

    pub fn norm(&self, name: &str, width: usize) -> Result<RmsNorm> {
        Ok(RmsNorm {
            weight: self.weights.vector(name, &[width])?,
            epsilon: self.settings.norm_epsilon,
        })
    }

    /// A cache that is `rounded` unless the precision is exact.
    pub fn cache(&self, retention: Retention, rounded: CacheFormat, width: usize) -> Arc<Cache> {
        let format = match self.precision {
            Precision::Fast => rounded,
            Precision::Exact => CacheFormat::F32,
        };
        Arc::new(Cache {
            retention,
            format,
            width,
        })
    }

    /// The Hadamard matrix evens out index keys before they are rounded. It cancels in the product
    /// with a query, so without that rounding it is left out.
    pub fn needs_hadamard(&self) -> bool {
        self.precision == Precision::Fast
    }

    /// The network `ffn_{gate,up,down}SUFFIX`.
    pub fn network(&self, suffix: &str, width: usize, limit: f32) -> Result<SwiGlu> {
        self.swiglu(width, limit, |name, rows, columns| {
            self.weights
                .matrix(&format!("{name}{suffix}"), rows, columns)
        })
    }

    pub fn experts(&self, counts: ExpertCounts, width: usize, limit: f32) -> Result<SwiGlu> {
        self.swiglu(width, limit, |name, rows, columns| {
            let name = format!("{name}_exps");
            self.weights.experts(&name, counts.total, rows, columns)
        })
    }

    fn swiglu(
        &self,
        width: usize,
        limit: f32,
        matrix: impl Fn(&str, usize, usize) -> Result<Arc<Matrix>>,
    ) -> Result<SwiGlu> {
        let hidden = self.settings.hidden;
        Ok(SwiGlu {
            gate: matrix("ffn_gate", width, hidden)?,
            up: matrix("ffn_up", width, hidden)?,
            down: matrix("ffn_down", hidden, width)?,
            limit,
        })
    }
}

pub fn project(plan: &mut Plan, input: Buffer, matrix: &Arc<Matrix>) -> Buffer {
    plan.project(input, &[matrix])[0]
}

/// Each of `groups` runs of the input is multiplied by its own run of the matrix's rows.
pub fn project_groups(
    plan: &mut Plan,
    input: Buffer,
    matrix: &Arc<Matrix>,
    groups: usize,
) -> Buffer {
    let output = plan.buffer(matrix.rows);
    plan.push(Project {
        input,
        matrices: vec![matrix.clone()],
        groups,
        output,
    });
    output
}

pub fn norm(plan: &mut Plan, input: Buffer, norm: &RmsNorm) -> Buffer {
    Residual::new(input, 1.0).norm(plan, norm)
}

/// Lays `scale` times the sum of each part end to end.
pub fn join(plan: &mut Plan, parts: Vec<Vec<Buffer>>, scale: f32) -> Buffer {
    let output = plan.buffer(parts.iter().map(|part| part[0].width).sum());
    plan.push(Join {
        parts,
        scale,
        output,
    });
    output
}

/// The first `width` columns of `buffer`, and the rest.
pub fn split(buffer: Buffer, width: usize) -> (Buffer, Buffer) {
    let rest = Buffer {
        start: buffer.start + width,
        width: buffer.width - width,
        ..buffer
    };
    (Buffer { width, ..buffer }, rest)
}

/// The columns of each of the residual streams that `buffer` holds.
pub fn each_stream(buffer: Buffer) -> Vec<Buffer> {
    let width = buffer.width / STREAMS;
    let stream = |index| split(split(buffer, index * width).1, width).0;
    (0..STREAMS).map(stream).collect()
}

/// Stores rows as they are.
pub fn store(plan: &mut Plan, input: Buffer, cache: &Arc<Cache>) {
    plan.push(Store {
        input,
        norm: None,
        rope: None,
        hadamard: false,
        cache: cache.clone(),
    });
}

#[derive(Clone)]
pub struct Embedding {
    pub table: Arc<Matrix>,
    pub scale: f32,
    /// One for each residual stream.
    pub copies: usize,
}

impl Embedding {
    pub fn new(table: Arc<Matrix>) -> Self {
        Self {
            table,
            scale: 1.0,
            copies: 1,
        }
    }

    pub fn plan(&self, plan: &mut Plan) -> Buffer {
        let output = plan.buffer(self.copies * self.table.columns);
        plan.push(Embed {
            table: self.table.clone(),
            scale: self.scale,
            output,
        });
        output
    }
}

fn feed_forward(plan: &mut Plan, input: Buffer, network: &SwiGlu) -> Buffer {
    let output = plan.buffer(input.width);
    plan.push(FeedForward {
        input,
        network: network.clone(),
        output,
    });
    output
}

/// The second sublayer of a layer.
pub enum Network {
    Dense(SwiGlu),
    Mixture(Mixture),
}

impl Network {
    pub fn plan(&self, plan: &mut Plan, input: Buffer) -> Buffer {
        match self {
            Self::Dense(network) => feed_forward(plan, input, network),
            Self::Mixture(mixture) => mixture.plan(plan, input),
        }
    }
}

/// A mixture of experts.
pub struct Mixture {
    pub router: Arc<Matrix>,
    pub scoring: Scoring,
    pub choice: Choice,
    pub used: usize,
    /// What the weights of the chosen experts add up to.
    pub scale: f32,
    pub experts: SwiGlu,
    pub shared: Option<SwiGlu>,
}

impl Mixture {
    pub fn plan(&self, plan: &mut Plan, input: Buffer) -> Buffer {
        let logits = project(plan, input, &self.router);
        let (experts, weights) = (plan.buffer(self.used), plan.buffer(self.used));
        plan.push(Route {
            logits,
            scoring: self.scoring,
            choice: self.choice.clone(),
            scale: self.scale,
            experts,
            weights,
        });
        let shared = self.shared.as_ref();
        let shared = shared.map(|network| feed_forward(plan, input, network));
        let output = plan.buffer(input.width);
        plan.push(Experts {
            input,
            experts,
            weights,
            networks: self.experts.clone(),
            shared,
            forecast: None,
            output,
        });
        output
    }
}
