//! Sequences, batches and generation, in token ids.
//!
//! | Level | Its job |
//! |---|---|
//! | [`Engine`] | Joins a model to a back end that it [`Fit`]s, and runs single steps of sequences |
//! | [`Generator`] | Turns requests into steps: batching, drafting, picking and the prefix cache |
//! | [`Scheduler`] | Runs a generator on a thread of its own, for callers on any other |

mod cache;
mod draft;
mod draws;
mod engine;
mod engram;
mod error;
mod fit;
mod generator;
mod limits;
mod output;
mod pages;
mod picker;
mod plans;
mod request;
mod scheduler;
mod sequences;
mod size;
mod state;
mod step;

pub use cache::CacheDir;
pub use draft::{Draft, Guess, Guesser};
pub use engine::{Engine, Rows, StepCost};
pub use error::{Error, Result};
pub use fit::{Demand, Fit, Residence};
pub use generator::{Generator, MakeGuesser, Settings, Ticket};
pub use limits::Limits;
pub use output::Output;
pub use request::*;
pub use scheduler::Scheduler;
pub use sequences::SequenceId;
pub use size::Size;
