//! Each model family as a plan of operations.
//!
//! A [`Model`] holds views of a checkpoint's weights and descriptions of its caches, and writes
//! the [`Plan`] of one step for any [`Shape`]. It computes nothing itself.

mod decoder;
mod deepseek_v4;
mod parts;
mod rope;

use std::sync::Arc;

use rorqual_checkpoint::{Architecture, Checkpoint, Reading, Weights};
pub use rorqual_checkpoint::{Error, Family, Result};
use rorqual_ops::{Buffer, LastRow, Matrix, Phase, Pick, Plan, Precision, Shape};

use crate::decoder::Decoder;
use crate::deepseek_v4::DeepseekV4;

/// The rows of a step that get logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Logits {
    All,
    Last,
    /// For the chunks of a prompt before its last, which only fill the caches.
    None,
}

#[derive(Clone, Debug)]
pub struct ModelPlan {
    /// Ends in a [`Pick`] if there are logits.
    pub plan: Plan,
    /// One of the plan's outputs.
    pub logits: Option<Buffer>,
}

/// The layers of a family, between the embedding and the head.
trait Body: Send + Sync {
    /// Embeds the step's tokens and runs every layer. Returns the normed input of the head.
    fn plan(&self, plan: &mut Plan) -> Buffer;
}

#[derive(Clone)]
pub struct Model {
    family: Family,
    context: usize,
    precision: Precision,
    body: Arc<dyn Body>,
    head: Arc<Matrix>,
}

impl Model {
    /// Checks every tensor's name, type and shape, and reads the small ones. Matrices stay
    /// untouched in the mapped files. At [`Precision::Fast`] the caches round their rows.
    pub fn load(checkpoint: &Checkpoint, precision: Precision) -> Result<Self> {
        Self::build(checkpoint, precision, Reading::Values)
    }

    /// Makes the checks of [`Model::load`] from headers alone. The plans have their true sizes,
    /// but are not for running: their vectors are zeros.
    pub fn outline(checkpoint: &Checkpoint, precision: Precision) -> Result<Self> {
        Self::build(checkpoint, precision, Reading::Headers)
    }

    /// The same weights and caches under f32 arithmetic. After a load at [`Precision::Fast`], this
    /// is the yardstick for the tuned kernels: it keeps the rounding that is part of the model.
    #[must_use]
    pub fn with_exact_arithmetic(self) -> Self {
        Self {
            precision: Precision::Exact,
            ..self
        }
    }

    fn build(checkpoint: &Checkpoint, precision: Precision, reading: Reading) -> Result<Self> {
        let settings = checkpoint.settings();
        let model = checkpoint.read(reading, |weights: Weights| {
            let table = |name| weights.matrix(name, settings.vocabulary, settings.hidden);
            let embedding = table("token_embd")?;
            let tied = settings.tied_head && !weights.has("output");
            let head = if tied {
                embedding.clone()
            } else {
                table("output")?
            };
            let loader = parts::Loader {
                weights,
                settings,
                precision,
            };
            let body: Arc<dyn Body> = match &settings.architecture {
                Architecture::DeepseekV4(v4) => Arc::new(DeepseekV4::load(loader, v4, embedding)?),
                Architecture::Decoder(own) => Arc::new(Decoder::load(loader, own, embedding)?),
            };
            Ok(Self {
                family: checkpoint.family(),
                context: settings.context,
                precision,
                body,
                head,
            })
        })?;
        model.check().map_err(|cause| {
            let rounding =
                precision == Precision::Fast && Self::outline(checkpoint, Precision::Exact).is_ok();
            let remedy = if rounding {
                ". Use --precision exact"
            } else {
                ""
            };
            Error::Refused {
                path: checkpoint.path().to_owned(),
                problem: format!("the model has sizes that are not supported ({cause}){remedy}"),
            }
        })?;
        Ok(model)
    }

    fn check(&self) -> rorqual_ops::Result<()> {
        let whole = Shape {
            phase: Phase::Decode,
            rows: 1,
            context: self.context,
        };
        self.plan(whole, Logits::All).plan.check()
    }

    pub fn family(&self) -> Family {
        self.family
    }

    pub fn vocabulary(&self) -> usize {
        self.head.rows
    }

    /// The longest sequence that the model was made for.
    pub fn context(&self) -> usize {
        self.context
    }

    pub fn precision(&self) -> Precision {
        self.precision
    }

    /// One step. All plans of a model share its weights and caches, and one with logits at the
    /// longest context in use names every one that the others need.
    pub fn plan(&self, shape: Shape, logits: Logits) -> ModelPlan {
        let mut plan = Plan::new(shape, self.precision);
        let hidden = self.body.plan(&mut plan);
        let input = match logits {
            Logits::None => return ModelPlan { plan, logits: None },
            Logits::All => hidden,
            Logits::Last => {
                let output = plan.buffer_of(1, hidden.width);
                plan.push(LastRow {
                    input: hidden,
                    output,
                });
                output
            }
        };
        let logits = parts::project(&mut plan, input, &self.head);
        plan.push(Pick { logits });
        plan.outputs.push(logits);
        ModelPlan {
            plan,
            logits: Some(logits),
        }
    }
}

impl std::fmt::Debug for Model {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Model({}, {:?})", self.family, self.precision)
    }
}
