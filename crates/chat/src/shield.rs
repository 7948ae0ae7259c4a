//! Keeps a user's text from turning into special tokens on its way through a template.

use serde_json::{Value, json};

use crate::Tokenizer;

/// Breaks each possible spelling until the template's own tokens have been found.
const MARK: char = '\u{10ffff}';
const ESCAPE: char = '\u{10fffe}';
/// How those two travel when the text itself has them. They are restored in this order.
const ESCAPED: [(char, &str); 2] = [(MARK, "\u{10fffe}0"), (ESCAPE, "\u{10fffe}1")];

/// The default has no openers, and so only escapes the two reserved characters.
#[derive(Default)]
pub(crate) struct Shield {
    /// The characters that begin special tokens.
    openers: Vec<char>,
}

impl Shield {
    pub fn new(tokenizer: &Tokenizer) -> Self {
        let openers = tokenizer.spellings().filter_map(|text| text.chars().next());
        // Tokens for runs of spaces are ordinary text.
        let mut openers: Vec<char> = openers.filter(|c| !c.is_whitespace()).collect();
        openers.sort_unstable();
        openers.dedup();
        Self { openers }
    }

    pub fn cover(&self, text: &str) -> String {
        let mut covered = String::with_capacity(text.len());
        for c in text.chars() {
            match ESCAPED.iter().find(|(reserved, _)| c == *reserved) {
                Some((_, escaped)) => covered.push_str(escaped),
                None if self.openers.contains(&c) => covered.extend([c, MARK]),
                None => covered.push(c),
            }
        }
        covered
    }

    /// Covers every string and key.
    pub fn cover_json(&self, value: &Value) -> Value {
        let member = |(key, value): (&String, _)| (self.cover(key), self.cover_json(value));
        match value {
            Value::String(text) => self.cover(text).into(),
            Value::Array(items) => items.iter().map(|item| self.cover_json(item)).collect(),
            Value::Object(members) => members.iter().map(member).collect(),
            other => other.clone(),
        }
    }
}

/// A prompt that holds covered text, as the model reads it.
pub(crate) fn uncover(prompt: &str) -> String {
    let restore = |text: String, (c, escaped): (char, &str)| text.replace(escaped, &c.to_string());
    ESCAPED.into_iter().fold(prompt.replace(MARK, ""), restore)
}

/// [`uncover`] as a tokenizer's normalizers, which run once it has found the special tokens.
pub(crate) fn normalizers() -> impl Iterator<Item = Value> {
    let restored = ESCAPED.map(|(c, escaped)| (escaped.to_owned(), c.to_string()));
    let steps = [(MARK.to_string(), String::new())]
        .into_iter()
        .chain(restored);
    steps.map(|(from, to)| json!({"type": "Replace", "pattern": {"String": from}, "content": to}))
}
