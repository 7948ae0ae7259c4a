//! Text to token ids, and token ids to bytes.

use std::collections::HashSet;
use std::path::Path;

use rorqual_checkpoint::TokenizerSource;
use tokenizers::{
    AddedVocabulary, DecoderWrapper, Model, OffsetReferential, OffsetType, PreTokenizedString,
    PreTokenizer,
};

use crate::byte_level::{self, Words};
use crate::{Error, Result};

/// The regex engine gives up, with a panic, on a few times this much backtracking.
const LONGEST_BLANK: usize = 1 << 21;

/// A model's vocabulary, and its rules for cutting text.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    words: Option<Words>,
    /// Whether text begins with BOS, unless the model's settings say otherwise.
    pub(crate) wants_bos: bool,
}

impl Tokenizer {
    pub(crate) fn new(inner: tokenizers::Tokenizer, wants_bos: bool) -> Self {
        Self {
            words: inner.get_pre_tokenizer().and_then(Words::of),
            inner,
            wants_bos,
        }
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
        let parse = || -> tokenizers::Result<_> {
            let mut inner: tokenizers::Tokenizer = json.parse()?;
            inner.with_padding(None).with_truncation(None)?;
            let wants_bos = !inner.encode_fast("", true)?.is_empty();
            Ok(Self::new(inner, wants_bos))
        };
        let damaged = |cause| format!("it is not a usable tokenizer ({cause})");
        Ok(parse().map_err(|cause| rorqual_checkpoint::Error::damaged(path, damaged(cause)))?)
    }

    /// Encodes text in which the spelling of a special token stands for that token. Adds no BOS.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.finish(self.split(self.inner.get_added_vocabulary(), text)?)
    }

    /// Encodes text in which the spelling of a special token is only text.
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        self.finish(self.split(&AddedVocabulary::new(), text)?)
    }

    /// The id of a token that the tokenizer matches whole, such as `<think>`.
    pub fn special(&self, spelling: &str) -> Option<u32> {
        let added = self.inner.get_added_vocabulary();
        added.get_vocab().get(spelling).copied()
    }

    /// Appends what a token adds to a reply: nothing for a control token or an unknown id.
    pub(crate) fn write_bytes(&self, id: u32, bytes: &mut Vec<u8>) {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        if let Some(token) = added.get(&id) {
            if !token.special {
                bytes.extend(token.content.bytes());
            }
        } else if let Some(spelling) = self.inner.id_to_token(id) {
            if let Some(DecoderWrapper::ByteLevel(_)) = self.inner.get_decoder() {
                bytes.extend(spelling.chars().filter_map(byte_level::byte));
            } else if let Some(byte) = fallback_byte(&spelling) {
                bytes.push(byte);
            } else {
                bytes.extend(spelling.replace('▁', " ").bytes());
            }
        }
    }

    /// A shield whose mark is in none of `texts`.
    pub(crate) fn shield<'a>(&self, texts: impl Iterator<Item = &'a str>) -> Result<Shield<'_>> {
        let mut private_use = '\u{f0000}'..=char::MAX;
        let characters = texts.flat_map(str::chars);
        let taken: HashSet<char> = characters.filter(|c| private_use.contains(c)).collect();
        let mark = private_use.rfind(|c| !taken.contains(c));
        let spellings = self.inner.get_added_vocabulary().get_vocab().keys();
        let openers = spellings.filter_map(|spelling| spelling.chars().next());
        Ok(Shield {
            tokenizer: self,
            mark: mark.ok_or(Error::Encode("it has every private-use character".into()))?,
            // Tokens for runs of spaces are ordinary text.
            openers: openers.filter(|c| !c.is_whitespace()).collect(),
        })
    }

    /// Finds the tokens of `added`, and normalises the text between them.
    fn split(&self, added: &AddedVocabulary, text: &str) -> Result<PreTokenizedString> {
        let mut blanks = text.split(|c: char| !c.is_whitespace());
        if blanks.any(|run| run.chars().count() > LONGEST_BLANK) {
            return Err(Error::LongBlank(LONGEST_BLANK));
        }
        Ok(added.extract_and_normalize(self.inner.get_normalizer(), text))
    }

    /// Encodes the text that [`Self::split`] left.
    fn finish(&self, mut pieces: PreTokenizedString) -> Result<Vec<u32>> {
        if let (None, Some(pre_tokenizer)) = (&self.words, self.inner.get_pre_tokenizer()) {
            pre_tokenizer.pre_tokenize(&mut pieces).map_err(failed)?;
        }
        let (model, mut ids) = (self.inner.get_model(), Vec::new());
        let id = |token: &tokenizers::Token| token.id;
        for (text, _, added) in pieces.get_splits(OffsetReferential::Normalized, OffsetType::None) {
            match (added, &self.words) {
                (Some(tokens), _) => ids.extend(tokens.iter().map(id)),
                (None, Some(words)) => words.encode(model, text, &mut ids).map_err(failed)?,
                (None, None) => ids.extend(model.tokenize(text).map_err(failed)?.iter().map(id)),
            }
        }
        Ok(ids)
    }
}

/// Keeps a user's text from turning into special tokens on its way through a template: a mark
/// breaks each possible spelling until the template's own tokens have been found.
pub(crate) struct Shield<'a> {
    tokenizer: &'a Tokenizer,
    mark: char,
    /// The characters that begin special tokens.
    openers: HashSet<char>,
}

impl Shield<'_> {
    pub fn cover(&self, text: &str) -> String {
        let marked = |c| [Some(c), self.openers.contains(&c).then_some(self.mark)];
        text.chars().flat_map(marked).flatten().collect()
    }

    /// Encodes a prompt that holds covered text.
    pub fn encode(&self, prompt: &str) -> Result<Vec<u32>> {
        let tokenizer = self.tokenizer;
        let mut pieces = tokenizer.split(tokenizer.inner.get_added_vocabulary(), prompt)?;
        let uncovered = pieces.normalize(|piece| {
            piece.filter(|c| c != self.mark);
            Ok(())
        });
        uncovered.map_err(failed)?;
        tokenizer.finish(pieces)
    }
}

fn failed(cause: tokenizers::Error) -> Error {
    Error::Encode(cause.to_string())
}

/// SentencePiece spells a byte as `<0x0A>`.
fn fallback_byte(spelling: &str) -> Option<u8> {
    let digits = spelling.strip_prefix("<0x")?.strip_suffix('>')?;
    u8::from_str_radix(digits, 16).ok()
}
