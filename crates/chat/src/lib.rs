//! Text to tokens and back: tokenizers, chat formats and streamed replies.

mod byte_level;
mod codec;
mod deepseek;
mod error;
mod gguf;
mod message;
mod reply;
mod template;
mod tokenizer;

pub use codec::Codec;
pub use error::{Error, Result};
pub use message::{Effort, Message, Release, Role, Thinking};
pub use reply::{Part, ReplyDecoder};
pub use tokenizer::Tokenizer;
