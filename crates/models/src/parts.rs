//! The pieces that families have in common.

use std::sync::Arc;

use rorqual_checkpoint::{ExpertCounts, Result, Settings, Weights};
use rorqual_ops::{
    Addend, Buffer, Cache, CacheFormat, Choice, Experts, FeedForward, Matrix, Norm, Plan,
    Precision, Retention, RmsNorm, Route, Scoring, SwiGlu,
};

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

pub fn norm(plan: &mut Plan, input: Buffer, addend: Option<Addend>, norm: &RmsNorm) -> Buffer {
    let output = plan.buffer(input.width);
    plan.push(Norm {
        input,
        addend,
        norm: norm.clone(),
        output,
    });
    output
}

pub fn feed_forward(plan: &mut Plan, input: Buffer, network: &SwiGlu) -> Buffer {
    let output = plan.buffer(input.width);
    plan.push(FeedForward {
        input,
        network: network.clone(),
        output,
    });
    output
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
            output,
        });
        output
    }
}
