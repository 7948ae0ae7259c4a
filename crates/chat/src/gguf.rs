//! Builds, from a GGUF's vocabulary, the tokenizer that the model's `tokenizer.json` describes.

use std::collections::HashMap;

use rorqual_checkpoint::GgufVocabulary;
use serde::Serialize;
use serde_json::{Value, json};

use crate::{Error, Result, Tokenizer};

const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;

// The library has fast code for these, which it chooses by their exact spelling.
const GPT2_WORDS: &str =
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const DEEPSEEK_WORDS: &str = "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+";
const IDEOGRAPHS_AND_KANA: &str = "[\u{4e00}-\u{9fa5}\u{3040}-\u{309f}\u{30a0}-\u{30ff}]+";

type Ids<'a> = HashMap<&'a str, u32>;
type Merges<'a> = Vec<(&'a str, &'a str)>;

/// What a GGUF says only by naming a kind of tokenizer.
#[derive(Default)]
struct Rules {
    sentence_piece: bool,
    /// Each cuts, in turn, the pieces that those before it left.
    patterns: &'static [&'static str],
    /// Whether text is put in Unicode's composed form first.
    composes: bool,
    /// Whether a piece that is a token is taken whole, whatever the merges would make of it.
    whole_words: bool,
    wants_bos: bool,
}

impl Rules {
    fn of(vocabulary: &GgufVocabulary) -> Result<Self> {
        let cut_by = |patterns| Self {
            patterns,
            ..Self::default()
        };
        let refuse = |what| Err(Error::UnsupportedTokenizer(what));
        let pre = vocabulary.pre.as_deref().unwrap_or("default");
        Ok(match (&*vocabulary.model, pre) {
            ("llama", _) => Self {
                sentence_piece: true,
                wants_bos: true,
                ..Self::default()
            },
            ("gpt2", "deepseek-v3" | "joyai-llm") => {
                cut_by(&[r"\p{N}{1,3}", IDEOGRAPHS_AND_KANA, DEEPSEEK_WORDS])
            }
            ("gpt2", "smollm") => cut_by(&[r"\p{N}", GPT2_WORDS]),
            // Granite 3.1 is converted as `refact`, though unlike Refact it does not cut at digits.
            ("gpt2", "gpt-2" | "refact") => cut_by(&[GPT2_WORDS]),
            ("gpt2", "llama3" | "llama-v3" | "llama-bpe") => Self {
                whole_words: true,
                wants_bos: true,
                ..cut_by(&[LLAMA3_WORDS])
            },
            ("gpt2", "qwen2") => Self {
                composes: true,
                ..cut_by(&[QWEN2_WORDS])
            },
            ("gpt2", pre) => return refuse(format!("pre-tokenizer {pre:?}")),
            (model, _) => return refuse(format!("tokenizer model {model:?}")),
        })
    }
}

impl Tokenizer {
    pub fn from_gguf(vocabulary: &GgufVocabulary) -> Result<Self> {
        let rules = Rules::of(vocabulary)?;
        let built = describe(vocabulary, &rules).and_then(|json| Self::parse(&json));
        let mut tokenizer = built.map_err(|cause| Error::Vocabulary(cause.to_string()))?;
        tokenizer.wants_bos = rules.wants_bos;
        Ok(tokenizer)
    }
}

/// The parts of a `tokenizer.json` that encoding needs.
#[derive(Serialize)]
struct Description<'a> {
    version: &'a str,
    added_tokens: Vec<Value>,
    normalizer: Value,
    pre_tokenizer: Option<Value>,
    model: Bpe<'a>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "BPE")]
struct Bpe<'a> {
    byte_level: bool,
    byte_fallback: bool,
    ignore_merges: bool,
    vocab: Ids<'a>,
    merges: Merges<'a>,
}

fn describe(vocabulary: &GgufVocabulary, rules: &Rules) -> tokenizers::Result<String> {
    let ids: Ids = vocabulary
        .tokens
        .iter()
        .map(String::as_str)
        .zip(0..)
        .collect();
    let mut normalizers = Vec::from_iter(rules.composes.then(|| json!({"type": "NFC"})));
    if rules.sentence_piece {
        normalizers.push(json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"}));
        if vocabulary.add_space_prefix != Some(false) {
            normalizers.push(json!({"type": "Prepend", "prepend": "▁"}));
        }
    }
    let split = |pattern| {
        let pattern = json!({"Regex": {"pattern": pattern, "syntax": "oniguruma"}});
        json!({"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": false})
    };
    let splits = Vec::from_iter(rules.patterns.iter().map(split));
    let added = |(id, (text, kind)): (usize, (&String, &i32))| {
        [UNKNOWN, CONTROL, USER_DEFINED, UNUSED]
            .contains(kind)
            .then(|| {
                json!({
                    "id": id, "content": text, "special": *kind != USER_DEFINED,
                    "control": false, "lstrip": false, "rstrip": false, "single_word": false,
                })
            })
    };
    let typed = vocabulary.tokens.iter().zip(&vocabulary.types);
    Ok(serde_json::to_string(&Description {
        version: "2.0",
        added_tokens: typed.enumerate().filter_map(added).collect(),
        normalizer: json!({"type": "Sequence", "normalizers": normalizers}),
        pre_tokenizer: (!splits.is_empty())
            .then(|| json!({"type": "Sequence", "pretokenizers": splits})),
        model: Bpe {
            byte_level: !rules.sentence_piece,
            byte_fallback: rules.sentence_piece,
            ignore_merges: rules.whole_words,
            merges: match rules.sentence_piece {
                true => merges_by_score(vocabulary, &ids),
                false => listed_merges(vocabulary, &ids)?,
            },
            vocab: ids,
        },
    })?)
}

fn listed_merges<'a>(vocabulary: &'a GgufVocabulary, ids: &Ids) -> tokenizers::Result<Merges<'a>> {
    if vocabulary.merges.is_empty() {
        return Err("it has no merges".into());
    }
    let pair = |merge: &'a String| match merge.split_once(' ') {
        Some((left, right)) if ids.contains_key(&*[left, right].concat()) => Ok((left, right)),
        _ => Err(format!("the merge {merge:?} makes no token").into()),
    };
    vocabulary.merges.iter().map(pair).collect()
}

/// SentencePiece joins whichever two neighbours make the token with the best score.
fn merges_by_score<'a>(vocabulary: &'a GgufVocabulary, ids: &Ids) -> Merges<'a> {
    let mut scored: Vec<_> = vocabulary.tokens.iter().zip(&vocabulary.scores).collect();
    scored.sort_by(|a, b| b.1.total_cmp(a.1));
    let cuts = (scored.into_iter())
        .flat_map(|(token, _)| token.char_indices().map(|(at, _)| token.split_at(at)));
    cuts.filter(|(left, right)| ids.contains_key(*left) && ids.contains_key(*right))
        .collect()
}
