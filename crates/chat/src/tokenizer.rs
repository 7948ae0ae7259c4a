//! Text to token ids, and token ids to bytes.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;

use rorqual_checkpoint::TokenizerSource;
use serde::Deserialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};
use tokenizers::EncodeOptions;
use tokenizers::pipeline::Model;

use crate::decoder::{THINK_END, THINK_START};
use crate::shield::{self, Shield};
use crate::{Error, Result};

/// A token that is matched whole.
#[derive(Deserialize)]
pub(crate) struct AddedToken {
    pub content: String,
    /// Whether it is a control token, which adds nothing to a reply.
    special: bool,
    pub lstrip: bool,
    pub single_word: bool,
}

/// A model's vocabulary, and its rules for cutting text. Clones share them.
#[derive(Clone)]
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    added: Arc<HashMap<u32, AddedToken>>,
    added_ids: Arc<HashMap<String, u32>>,
    /// Whether text begins with BOS, unless the model's settings say otherwise.
    pub(crate) wants_bos: bool,
}

impl Tokenizer {
    /// From a `tokenizer.json` of version 2.0.
    ///
    /// The library gets it with two changes. Every added token is special, so that plain text can
    /// pass them all by. And all are found before normalising, which begins by lifting the shield.
    pub(crate) fn parse(json: &str) -> tokenizers::Result<Self> {
        let mut parts: BTreeMap<&str, &RawValue> = serde_json::from_str(json)?;
        let part = |name| parts.get(name).map_or("null", |part| part.get());
        let tokens: Option<Vec<Value>> = serde_json::from_str(part("added_tokens"))?;
        let own_normalizer: Option<Value> = serde_json::from_str(part("normalizer"))?;

        let (mut tokens, mut declared) = (tokens.unwrap_or_default(), Vec::new());
        for token in &mut tokens {
            declared.push(AddedToken::deserialize(&*token)?);
            token["special"] = true.into();
            token["normalized"] = false.into();
        }
        let steps = Vec::from_iter(shield::normalizers().chain(own_normalizer));
        let normalizer = to_raw_value(&json!({"type": "Sequence", "normalizers": steps}))?;
        let tokens = to_raw_value(&tokens)?;
        parts.extend([("added_tokens", &*tokens), ("normalizer", &*normalizer)]);
        let inner = tokenizers::from_json(&serde_json::to_string(&parts)?)?;

        let numbered = |token: AddedToken| Some((inner.token_to_id(&token.content)?, token));
        let added = HashMap::from_iter(declared.into_iter().filter_map(numbered));
        let ids = added.iter().map(|(&id, token)| (token.content.clone(), id));
        Ok(Self {
            added_ids: Arc::new(ids.collect()),
            added: Arc::new(added),
            wants_bos: inner.get_post_processor().single().n_special() > 0,
            inner,
        })
    }

    pub fn load(source: &TokenizerSource) -> Result<Self> {
        match source {
            TokenizerSource::Json(path) => Self::from_file(path),
            TokenizerSource::Gguf(vocabulary) => Self::from_gguf(vocabulary),
        }
    }

    /// Reads a `tokenizer.json`.
    pub fn from_file(path: &Path) -> Result<Self> {
        let json = rorqual_checkpoint::read_text(path)?;
        let parse = || Self::parse(&tokenizers::canonicalize_str(&json)?);
        let damaged = |cause| format!("it is not a usable tokenizer ({cause})");
        Ok(parse().map_err(|cause| rorqual_checkpoint::Error::damaged(path, damaged(cause)))?)
    }

    /// Encodes text in which the spelling of a special token stands for that token. Adds no BOS.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_covered(&Shield::default().cover(text))
    }

    /// Encodes text in which the spelling of a special token is only text.
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(&Shield::default().cover(text), true)
    }

    /// As [`Self::encode`], for text of which a [`Shield`] has covered parts.
    pub(crate) fn encode_covered(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, false)
    }

    fn encode_with(&self, covered: &str, plain: bool) -> Result<Vec<u32>> {
        let options = EncodeOptions::no_specials().with_encode_special_tokens(plain);
        let (options, mut tokens) = (options.without_padding().without_truncation(), Vec::new());
        let encoded = self.inner.encode_into(covered, &options, &mut tokens);
        encoded.map_err(|cause| Error::Encode(cause.to_string()))?;
        Ok(tokens.into_iter().map(u32::from).collect())
    }

    /// The id of a token that the tokenizer matches whole, such as `<think>`.
    pub fn special(&self, spelling: &str) -> Option<u32> {
        self.added_ids.get(spelling).copied()
    }

    /// Appends what a token adds to a reply: nothing for a control token or an unknown id.
    pub(crate) fn write_bytes(&self, id: u32, bytes: &mut Vec<u8>) {
        if let Some(token) = self.added(id) {
            if !token.special {
                bytes.extend(token.content.bytes());
            }
        } else if let Some(spelling) = self.inner.id_to_token(id) {
            if matches!(self.inner.get_model(), Model::BPE(model) if model.is_byte_level()) {
                bytes.extend(spelling.chars().filter_map(spelt_byte));
            } else if let Some(byte) = fallback_byte(&spelling) {
                bytes.push(byte);
            } else {
                bytes.extend(spelling.replace('▁', " ").bytes());
            }
        }
    }

    /// A token's own bytes, which may be part of a character. A control token has its spelling.
    pub fn bytes(&self, id: u32) -> Vec<u8> {
        let mut bytes = Vec::new();
        match self.added(id) {
            Some(token) => bytes.extend(token.content.bytes()),
            None => self.write_bytes(id, &mut bytes),
        }
        bytes
    }

    /// One more than the highest id.
    pub(crate) fn size(&self) -> u32 {
        (self.inner.get_vocab(true)).fold(0, |end, (_, id)| end.max(id + 1))
    }

    pub(crate) fn added(&self, id: u32) -> Option<&AddedToken> {
        self.added.get(&id)
    }

    /// The spellings of the tokens that are matched whole.
    pub(crate) fn spellings(&self) -> impl Iterator<Item = &String> {
        self.added_ids.keys()
    }

    /// The tokens that open and close reasoning.
    pub(crate) fn think_markers(&self) -> Option<[u32; 2]> {
        Some([self.special(THINK_START)?, self.special(THINK_END)?])
    }
}

/// A byte-level vocabulary spells a printable byte as itself, and the others in turn from U+0100.
fn spelt_byte(c: char) -> Option<u8> {
    let mut unprintable = (0..=0x20).chain(0x7f..=0xa0).chain([0xad]);
    (u8::try_from(c).ok()).or_else(|| unprintable.nth(c as usize - 0x100))
}

/// SentencePiece spells a byte as `<0x0A>`.
fn fallback_byte(spelling: &str) -> Option<u8> {
    u8::from_str_radix(spelling.strip_circumfix("<0x", '>')?, 16).ok()
}
