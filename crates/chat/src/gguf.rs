//! Builds, from a GGUF's vocabulary, the tokenizer that the model's `tokenizer.json` describes.

use rorqual_checkpoint::GgufVocabulary;
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::normalizers::{self, NFC, Prepend, Replace};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{AddedToken, NormalizerWrapper, PreTokenizerWrapper, SplitDelimiterBehavior};

use crate::byte_level::GPT2_WORDS;
use crate::{Error, Result, Tokenizer};

const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;

const LLAMA3_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const DEEPSEEK_WORDS: &str = r##"[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"##;
const IDEOGRAPHS_AND_KANA: &str = "[\u{4e00}-\u{9fa5}\u{3040}-\u{30ff}]+";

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
        let inner = build(vocabulary, &rules);
        let inner = inner.map_err(|cause| Error::Vocabulary(cause.to_string()))?;
        Ok(Self::new(inner, rules.wants_bos))
    }
}

fn build(vocabulary: &GgufVocabulary, rules: &Rules) -> tokenizers::Result<tokenizers::Tokenizer> {
    let ids: Vocab = vocabulary.tokens.iter().cloned().zip(0..).collect();
    let merges = match rules.sentence_piece {
        true => merges_by_score(vocabulary, &ids),
        false => listed_merges(vocabulary, &ids)?,
    };
    let model = BPE::builder()
        .vocab_and_merges(ids, merges)
        .byte_fallback(rules.sentence_piece)
        .ignore_merges(rules.whole_words);
    let mut tokenizer = tokenizers::Tokenizer::new(model.build()?);

    if rules.sentence_piece {
        let mut steps: Vec<NormalizerWrapper> = vec![Replace::new(" ", "▁")?.into()];
        if vocabulary.add_space_prefix != Some(false) {
            steps.push(Prepend::new("▁".into()).into());
        }
        tokenizer.with_normalizer(Some(normalizers::Sequence::new(steps)))?;
    } else {
        let mut steps: Vec<PreTokenizerWrapper> = Vec::new();
        for &pattern in rules.patterns {
            let pattern = SplitPattern::Regex(pattern.into());
            steps.push(Split::new(pattern, SplitDelimiterBehavior::Isolated, false)?.into());
        }
        let bytes = ByteLevel::new(false, false, false);
        steps.push(bytes.into());
        tokenizer
            .with_normalizer(rules.composes.then_some(NFC))?
            .with_pre_tokenizer(Some(Sequence::new(steps)))
            .with_decoder(Some(bytes));
    }

    let typed = vocabulary.tokens.iter().zip(&vocabulary.types);
    let added = typed.filter(|(_, kind)| [UNKNOWN, CONTROL, USER_DEFINED, UNUSED].contains(kind));
    tokenizer.add_tokens(
        added.map(|(text, &kind)| AddedToken::from(text, kind != USER_DEFINED).normalized(false)),
    )?;
    Ok(tokenizer)
}

fn listed_merges(vocabulary: &GgufVocabulary, ids: &Vocab) -> tokenizers::Result<Merges> {
    if vocabulary.merges.is_empty() {
        return Err("it has no merges".into());
    }
    let pair = |merge: &String| match merge.split_once(' ') {
        Some((left, right)) if ids.contains_key(&[left, right].concat()) => {
            Ok((left.into(), right.into()))
        }
        _ => Err(format!("the merge {merge:?} makes no token").into()),
    };
    vocabulary.merges.iter().map(pair).collect()
}

/// SentencePiece joins whichever two neighbours make the token with the best score.
fn merges_by_score(vocabulary: &GgufVocabulary, ids: &Vocab) -> Merges {
    let mut scored: Vec<_> = vocabulary.tokens.iter().zip(&vocabulary.scores).collect();
    scored.sort_by(|a, b| b.1.total_cmp(a.1));
    let cuts = (scored.into_iter())
        .flat_map(|(token, _)| token.char_indices().map(|(at, _)| token.split_at(at)));
    cuts.filter(|(left, right)| ids.contains_key(*left) && ids.contains_key(*right))
        .map(|(left, right)| (left.into(), right.into()))
        .collect()
}
