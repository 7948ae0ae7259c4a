//! Tokenizers, chat formats and streamed replies, on a made-up vocabulary and on real ones.

mod prompts;
mod replies;
mod tokenizers;

use rorqual_chat::Codec;
use rorqual_checkpoint::{Family, GgufVocabulary, Sampling, TextAssets, TokenizerSource};

const TURN: u32 = 256;
const END: u32 = 257;
const THINK: u32 = 258;
const END_THINK: u32 = 259;

/// Each byte is its own id, and the four special tokens follow.
fn byte_vocabulary() -> GgufVocabulary {
    let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
    let special = ["<|turn|>", "<|end|>", "<think>", "</think>"].map(String::from);
    GgufVocabulary {
        model: "llama".into(),
        tokens: bytes.chain(special).collect(),
        types: [[6; 256].as_slice(), &[3, 3, 4, 4]].concat(),
        add_space_prefix: Some(false),
        ..GgufVocabulary::default()
    }
}

fn assets(family: Family, tokenizer: TokenizerSource, template: Option<&str>) -> TextAssets {
    TextAssets {
        family,
        tokenizer,
        chat_template: template.map(String::from),
        bos: None,
        eos: Vec::new(),
        bos_token: None,
        eos_token: None,
        add_bos: None,
        sampling: Sampling::default(),
        dspark: false,
    }
}

fn byte_codec(family: Family, template: Option<&str>) -> Codec {
    let source = TokenizerSource::Gguf(byte_vocabulary());
    Codec::new(assets(family, source, template), None).unwrap()
}

fn bytes(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

fn read_json(path: &std::path::Path) -> serde_json::Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}
