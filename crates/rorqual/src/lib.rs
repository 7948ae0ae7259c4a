//! Runs DeepSeek's sparse-attention models, and small Llama, Granite and Qwen models, on your
//! own machine.
//!
//! ```no_run
//! use std::ops::ControlFlow;
//!
//! use rorqual::{Event, Generation, Message, Model, Options, Thinking};
//!
//! let mut model = Model::open("HuggingFaceTB/SmolLM2-135M-Instruct", &Options::default())?;
//! let prompt = model.chat_prompt(&[Message::user("Name a whale.")], Thinking::Auto)?;
//! model.generate(&prompt, &Generation::default(), |event| {
//!     if let Event::Answer(text) = event {
//!         print!("{text}");
//!     }
//!     ControlFlow::Continue(())
//! })?;
//! # Ok::<(), rorqual::Error>(())
//! ```

#![warn(missing_docs)]

mod device;
mod generate;
mod model;
mod options;

pub use device::{Device, beside_host, choose_engine, open_cpu, with_fallback};
pub use generate::{Event, Generation, Prompt, Reply};
pub use model::{Model, open_checkpoint};
pub use options::{Options, Serving};
pub use rorqual_chat::{Effort, Message, Release, Role, Thinking, Tokenizer};
pub use rorqual_engine::{Draft, Finish, Fit, Residence, Sampling, Speed, Summary};
pub use rorqual_ops::{Backend, Precision};

/// A failure, whose message names the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model's files are missing, damaged or of a kind that cannot be run.
    #[error(transparent)]
    Checkpoint(#[from] rorqual_checkpoint::Error),
    /// The tokenizer or the chat template failed.
    #[error(transparent)]
    Text(#[from] rorqual_chat::Error),
    /// The model or its input does not fit, or a step failed.
    #[error(transparent)]
    Engine(#[from] rorqual_engine::Error),
    /// The device that was named cannot be used.
    #[error("cannot use {device}: {cause}; --device auto takes the best device that works")]
    Device {
        /// The device asked for.
        device: Device,
        /// What is wrong with it.
        cause: String,
    },
}

/// A result whose error is, by default, Rorqual's.
pub type Result<T, E = Error> = std::result::Result<T, E>;
