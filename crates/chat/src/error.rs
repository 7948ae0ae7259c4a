#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    File(#[from] rorqual_checkpoint::Error),
    #[error("the GGUF's vocabulary is not usable ({0}); download the model again")]
    Vocabulary(String),
    #[error(
        "the GGUF's {0} is not supported; use the model's safetensors release, which has a \
         tokenizer.json"
    )]
    UnsupportedTokenizer(String),
    #[error("the text cannot be tokenized: {0}")]
    Encode(String),
    #[error("{0}, so it cannot chat; use --raw to continue plain text")]
    NoChat(String),
    #[error("the model's chat template failed ({0}); use --raw to write the prompt yourself")]
    Template(#[from] minijinja::Error),
    /// A setting that the model does not have, or that another rules out.
    #[error("{0}")]
    Setting(String),
    #[error("the schema cannot be enforced ({0}); simplify it")]
    Schema(String),
    /// The text is so far past the context that its tokens were not all counted.
    #[error(
        "the text has over {counted} tokens, more than the context of {context}; use a shorter \
         input"
    )]
    FarPastContext { counted: usize, context: usize },
}

pub type Result<T, E = Error> = std::result::Result<T, E>;
