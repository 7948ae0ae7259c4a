//! Sequences, batches and generation, in token ids.
//!
//! An [`Engine`] joins a model to a back end. It checks that the model fits before anything is
//! loaded, keeps each sequence's slot and pages, and runs steps through plans that it prepares
//! on first use.

mod engine;
mod error;
mod fit;
mod output;
mod plans;
mod sample;
mod sequences;

pub use engine::{Engine, Rows, StepCost};
pub use error::{Error, Result};
pub use fit::{Demand, Fit, Size};
pub use output::Output;
pub use sample::Sampling;
pub use sequences::SequenceId;
