use std::path::PathBuf;

use crate::{Fit, Size};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "the model does not fit on {device}: it needs {needs}, but the budget is {}{}; {remedy}",
        Size(*budget),
        host.map_or(String::new(), |host| format!(", and the host can add only {}", Size(host)))
    )]
    DoesNotFit {
        device: String,
        needs: Box<Fit>,
        budget: u64,
        /// What the CPU could have taken beside the device.
        host: Option<u64>,
        remedy: String,
    },
    #[error(
        "{tokens} tokens are more than this model's context of {context}; use a shorter input, \
         and a --context of {context} at most"
    )]
    PastModelContext { tokens: usize, context: usize },
    #[error(
        "{tokens} tokens are more than the context of {context}; use a shorter input or a larger \
         --context (this model takes up to {most})"
    )]
    PastContext {
        tokens: usize,
        context: usize,
        most: usize,
    },
    #[error(
        "token id {token} is outside this model's vocabulary of {vocabulary}; use ids from its \
         own tokenizer"
    )]
    UnknownToken { token: u32, vocabulary: usize },
    #[error(
        "the model met a value that is not finite, or an expert that does not exist, at position \
         {position}; its weights may be damaged, so download them again or try --precision exact"
    )]
    Fault { position: usize },
    #[error("no {0} is free; close a sequence first")]
    Full(&'static str),
    #[error("{0} requests are already running or waiting; try again shortly")]
    Busy(usize),
    #[error("the engine has stopped; send the request again once it is back")]
    Stopped,
    #[error("the reply cannot follow its grammar: {0}; simplify the schema or the tools")]
    Constraint(String),
    #[error("cannot use {}: {cause}; give another --cache-dir", path.display())]
    CacheDir {
        path: PathBuf,
        cause: std::io::Error,
    },
    /// The model's files failed while it ran.
    #[error(transparent)]
    Files(#[from] rorqual_models::Error),
    /// The caller asked for something that has no meaning.
    #[error("{0}")]
    Invalid(String),
    #[error(transparent)]
    Backend(#[from] rorqual_ops::Error),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;
