use std::path::Path;

use rorqual_chat::{ReplyDecoder, Tokenizer};
use rorqual_checkpoint::{GgufVocabulary, TokenizerSource};
use rorqual_ops::testing::data;
use serde_json::{Value, json};

use crate::{byte_vocabulary, read_json};

pub fn decode(tokenizer: &Tokenizer, ids: &[u32]) -> String {
    let mut decoder = ReplyDecoder::plain(tokenizer);
    ids.iter().map(|&id| decoder.push(id).1).collect()
}

/// The vocabulary that llama.cpp's converter writes for a `tokenizer.json`.
fn converted(path: &Path, pre: &str) -> GgufVocabulary {
    let json = read_json(path);
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let plain = json["model"]["vocab"].as_object().unwrap().iter();
    let plain = plain.map(|(token, id)| (id.as_u64(), (token.clone(), 1)));
    let added = json["added_tokens"]
        .as_array()
        .unwrap()
        .iter()
        .map(|token| {
            let kind = if token["special"] == true { 3 } else { 4 };
            (token["id"].as_u64(), (text(&token["content"]), kind))
        });
    let by_id: std::collections::BTreeMap<_, _> = plain.chain(added).collect();
    let (tokens, types) = by_id.into_values().unzip();
    let merge = |merge: &Value| match merge {
        Value::Array(pair) => format!("{} {}", text(&pair[0]), text(&pair[1])),
        joined => text(joined),
    };
    let merges = json["model"]["merges"].as_array().unwrap();
    GgufVocabulary {
        model: "gpt2".into(),
        pre: Some(pre.into()),
        merges: merges.iter().map(merge).collect(),
        tokens,
        types,
        ..GgufVocabulary::default()
    }
}

/// Random joins of awkward pieces, and long runs, which must take about linear time to end at all.
fn awkward_texts() -> Vec<String> {
    let pieces: Vec<&str> =
        "the| whale|'s|'LL| |   |\n|\r\n|\t|7|2027|½|٣|.|...|$x|_a|鲸鱼|くじら|クジラ\
        |고래|é|e\u{301}|😀|\u{a0}|\u{0}|\u{ad}|\u{10ffff}|\u{10fffe}0|<think>|<｜User｜>|<fim"
            .split('|')
            .collect();
    let mut rng = fastrand::Rng::with_seed(1);
    let random = |_| (0..30).map(|_| *rng.choice(&pieces).unwrap()).collect();
    let runs = ["Z", " ", "."].map(|piece| piece.repeat(131_072));
    (0..300).map(random).chain(runs).collect()
}

#[test]
fn json_and_gguf_give_the_reference_ids() {
    for (name, pre) in [
        ("v4", "joyai-llm"),
        ("granite", "refact"),
        ("smollm2", "smollm"),
    ] {
        let Some(path) = data(&format!("tokenizers/{name}/tokenizer.json")) else {
            continue;
        };
        let reference = tokenizers_reference::Tokenizer::from_file(&path).unwrap();
        let json = Tokenizer::from_file(&path).unwrap();
        let gguf = Tokenizer::from_gguf(&converted(&path, pre)).unwrap();
        for text in awkward_texts() {
            let expected = reference.encode_fast(&*text, false).unwrap();
            for tokenizer in [&json, &gguf] {
                let ids = tokenizer.encode(&text).unwrap();
                assert!(ids == expected.get_ids(), "{name}: {text:.200}");
                assert!(decode(tokenizer, &ids) == text, "{name}: {text:.200}");
            }
        }
    }
}

#[test]
fn gguf_vocabularies_pass_llama_cpps_cases() {
    for name in ["llama-bpe", "qwen2", "llama-spm"] {
        let Some(path) = data(&format!("tokenizers/gguf/ggml-vocab-{name}.gguf")) else {
            continue;
        };
        let tokenizer = Tokenizer::load(&TokenizerSource::open(&path).unwrap()).unwrap();
        let read = |ending| std::fs::read_to_string(path.with_added_extension(ending)).unwrap();
        let (texts, lines) = (read("inp"), read("out"));
        let texts: Vec<&str> = texts.split_terminator("\n__ggml_vocab_test__\n").collect();
        assert!(texts.len() > 40 && texts.len() == lines.lines().count());
        for (text, line) in texts.into_iter().zip(lines.lines()) {
            let ids = line.split_whitespace().map(|id| id.parse().unwrap());
            let ids: Vec<u32> = ids.collect();
            assert_eq!(tokenizer.encode(text).unwrap(), ids, "{name}: {text:?}");
        }
    }
}

#[test]
fn unusual_pre_tokenizers_give_the_reference_ids_too() {
    let Some(path) = data("tokenizers/smollm2/tokenizer.json") else {
        return;
    };
    fn split(pattern: Value, behavior: &str, invert: bool) -> Value {
        json!({"type": "Split", "pattern": pattern, "behavior": behavior, "invert": invert})
    }
    let mut file = read_json(&path);
    let edited = tempfile::NamedTempFile::new().unwrap();
    for first in [
        split(json!({"Regex": "e*"}), "Isolated", false),
        split(json!({"Regex": "e"}), "Removed", true),
        split(json!({"String": "."}), "Isolated", false),
    ] {
        file["pre_tokenizer"]["pretokenizers"][0] = first;
        std::fs::write(&edited, file.to_string()).unwrap();
        let reference = tokenizers_reference::Tokenizer::from_file(&edited).unwrap();
        let text = "Sleeper sharks keep... 12 teeth.<|im_end|>See?";
        let ids = Tokenizer::from_file(edited.path()).unwrap().encode(text);
        let expected = reference.encode_fast(text, false).unwrap();
        assert_eq!(ids.unwrap(), expected.get_ids());
    }

    // A space before each word is one thing that the library cannot do.
    file["pre_tokenizer"]["pretokenizers"][1]["add_prefix_space"] = true.into();
    std::fs::write(&edited, file.to_string()).unwrap();
    let message = Tokenizer::from_file(edited.path())
        .err()
        .unwrap()
        .to_string();
    assert!(message.contains("add_prefix_space"), "{message}");
}

#[test]
fn sentence_piece_files_put_their_spaces_where_the_reference_does() {
    let added = json!({"id": 5, "content": "<s>", "special": true, "normalized": false, "lstrip": false, "rstrip": false, "single_word": false});
    let model = json!({"type": "BPE", "vocab": {"▁": 0, "a": 1, "▁a": 2, "b": 3, "\u{10ffff}": 4}, "merges": ["▁ a"]});
    let prepend = json!({"type": "Prepend", "prepend": "▁"});
    let replace = json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"});
    let metaspace = |scheme| json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
    let file = tempfile::NamedTempFile::new().unwrap();
    for (key, step) in [
        (
            "normalizer",
            json!({"type": "Sequence", "normalizers": [prepend, replace]}),
        ),
        ("pre_tokenizer", metaspace("first")),
        ("pre_tokenizer", metaspace("always")),
    ] {
        let json = json!({"version": "1.0", "added_tokens": [added], "model": model, key: step});
        std::fs::write(&file, json.to_string()).unwrap();
        let reference = tokenizers_reference::Tokenizer::from_file(&file).unwrap();
        let tokenizer = Tokenizer::from_file(file.path()).unwrap();
        for text in ["a<s>a b", "<s>ab<s> a", "\u{10ffff}a<s>\u{10ffff}"] {
            let expected = reference.encode_fast(text, false).unwrap();
            assert_eq!(
                tokenizer.encode(text).unwrap(),
                expected.get_ids(),
                "{step}: {text}"
            );
        }
    }
}

#[test]
fn unknown_or_damaged_vocabularies_are_refused_by_name() {
    for (model, pre, merge, named) in [
        ("bert", "default", "a b", "\"bert\""),
        ("gpt2", "tekken", "a b", "\"tekken\""),
        ("gpt2", "smollm", "<|turn|> <|end|>", "<|turn|> <|end|>"),
    ] {
        let vocabulary = GgufVocabulary {
            model: model.into(),
            pre: Some(pre.into()),
            merges: vec![merge.into()],
            ..byte_vocabulary()
        };
        let message = Tokenizer::from_gguf(&vocabulary).err().unwrap().to_string();
        assert!(message.contains(named), "{message}");
    }
}

#[test]
fn a_run_of_millions_of_blanks_is_encoded() {
    let Some(path) = data("tokenizers/v4/tokenizer.json") else {
        return;
    };
    let text = " ".repeat(8 << 20) + "a";
    let gguf = Tokenizer::from_gguf(&converted(&path, "joyai-llm"));
    for tokenizer in [Tokenizer::from_file(&path).unwrap(), gguf.unwrap()] {
        assert!(decode(&tokenizer, &tokenizer.encode(&text).unwrap()) == text);
    }
}
