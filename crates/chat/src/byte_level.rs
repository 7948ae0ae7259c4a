//! Byte-level vocabularies: how they cut text into words, and how they spell bytes.

use std::collections::HashMap;
use std::ops::Range;

use tokenizers::SplitDelimiterBehavior::Isolated;
use tokenizers::pre_tokenizers::split::SplitPattern;
use tokenizers::utils::SysRegex;
use tokenizers::{Model, ModelWrapper, PreTokenizerWrapper, Result};

pub const GPT2_WORDS: &str =
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";

/// The usual pre-tokenizer: patterns that each cut the pieces of the one before, and then bytes.
///
/// The `tokenizers` crate copies every piece with a map of its offsets, which nothing here needs.
/// Cutting in place is several times faster, and takes a fraction of the memory.
pub struct Words {
    patterns: Vec<SysRegex>,
}

impl Words {
    /// `None` if `pre_tokenizer` does anything else.
    pub fn of(pre_tokenizer: &PreTokenizerWrapper) -> Option<Self> {
        use PreTokenizerWrapper::{ByteLevel, Digits, Sequence, Split};
        let steps = match pre_tokenizer {
            Sequence(steps) => steps.as_ref(),
            step => std::slice::from_ref(step),
        };
        let (ByteLevel(bytes), cuts) = steps.split_last()? else {
            return None;
        };
        let cuts = cuts.iter().map(|step| match step {
            Digits(digits) if digits.individual_digits => Some(r"\p{N}"),
            Split(split) if split.behavior == Isolated && !split.invert => match &split.pattern {
                SplitPattern::Regex(pattern) => Some(&**pattern),
                SplitPattern::String(_) => None,
            },
            _ => None,
        });
        let patterns = cuts.chain(bytes.use_regex.then_some(Some(GPT2_WORDS)));
        let patterns = patterns.map(|pattern| SysRegex::new(pattern?).ok());
        let patterns = patterns.collect::<Option<_>>()?;
        (!bytes.add_prefix_space).then_some(Self { patterns })
    }

    /// Appends the ids of `text`. Each distinct word is merged once.
    pub fn encode(&self, model: &ModelWrapper, text: &str, ids: &mut Vec<u32>) -> Result<()> {
        let mut seen: HashMap<&str, Range<usize>> = HashMap::new();
        cut(&self.patterns, text, &mut |word| {
            if let Some(earlier) = seen.get(word) {
                ids.extend_from_within(earlier.clone());
            } else {
                let (start, spelling) = (ids.len(), String::from_iter(word.bytes().map(spell)));
                ids.extend(model.tokenize(&spelling)?.iter().map(|token| token.id));
                seen.insert(word, start..ids.len());
            }
            Ok(())
        })
    }
}

/// Hands `receive` the matches of the patterns, and the text between them.
fn cut<'a>(
    patterns: &[SysRegex],
    text: &'a str,
    receive: &mut impl FnMut(&'a str) -> Result<()>,
) -> Result<()> {
    let Some((pattern, later)) = patterns.split_first() else {
        return receive(text);
    };
    let edges = pattern.find_iter(text).flat_map(<[usize; 2]>::from);
    let mut done = 0;
    for edge in edges.chain([text.len()]) {
        if edge > done {
            cut(later, &text[done..edge], receive)?;
            done = edge;
        }
    }
    Ok(())
}

/// A printable byte is spelt as itself, and these in turn from U+0100.
fn unprintable() -> impl Iterator<Item = u8> {
    (0..=0x20).chain(0x7f..=0xa0).chain([0xad])
}

fn spell(byte: u8) -> char {
    let moved = unprintable().zip('\u{100}'..).find(|pair| pair.0 == byte);
    moved.map_or(byte.into(), |pair| pair.1)
}

/// The byte that `c` spells.
pub fn byte(c: char) -> Option<u8> {
    (u8::try_from(c).ok()).or_else(|| unprintable().nth(c as usize - 0x100))
}
