//! Text to tokens and back: tokenizers, chat formats, streamed replies and grammars.

mod calls;
mod codec;
mod decoder;
mod deepseek;
mod error;
mod gguf;
mod grammar;
mod memo;
mod message;
mod reader;
mod release;
mod shield;
mod template;
mod tokenizer;
mod tool;

pub use codec::{Codec, Prompt};
pub use decoder::{Part, ReplyDecoder};
pub use error::{Error, Result};
pub use grammar::Grammar;
pub use message::{AnswerFormat, Chat, Effort, Message, Role, Thinking};
pub use reader::{Piece, ReplyReader};
pub use release::Release;
pub use tokenizer::Tokenizer;
pub use tool::{Tool, ToolCall, ToolChoice};
