use std::assert_matches;
use std::fs;
use std::path::Path;

use rorqual_checkpoint::{Checkpoint, Family, Sampling, TokenizerSource};
use rorqual_tiny::Tiny;
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::{assert_refused, folder_of};

const SECOND: &str = "model-00002-of-00003.safetensors";
const INDEX: &str = "model.safetensors.index.json";

fn save(folder: &Path, name: &str, value: &Value) {
    fs::write(folder.join(name), format!("{value:#}")).unwrap();
}

#[test]
fn the_summary_counts_scales_with_their_matrices() {
    let (folder, tensors) = (folder_of(Tiny::Flash), Tiny::Flash.tensors());
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    let summary = checkpoint.summary();
    let bytes = |part: &str| -> u64 {
        let named = tensors.iter().filter(|tensor| tensor.name.contains(part));
        named.map(|tensor| tensor.data.len() as u64).sum()
    };
    assert_eq!(checkpoint.family(), Family::DeepseekV4);
    assert_eq!(summary.architecture, "deepseek_v4");
    assert_eq!((summary.tensors, summary.bytes), (tensors.len(), bytes("")));
    assert_eq!(summary.bytes_by_format["FP4"], bytes(".experts."));
    let formats: Vec<_> = summary.bytes_by_format.keys().collect();
    assert_eq!(formats, ["BF16", "F32", "FP4", "FP8", "I64"]);
}

#[test]
fn json_from_a_windows_editor_reads_the_same() {
    let folder = folder_of(Tiny::Llama);
    let clean = Checkpoint::open(folder.path()).unwrap().settings().clone();
    for name in ["config.json", INDEX] {
        let path = folder.path().join(name);
        let text = fs::read_to_string(&path).unwrap().replace('\n', "\r\n");
        fs::write(path, format!("\u{feff}{text}\r\n")).unwrap();
    }
    assert_eq!(Checkpoint::open(folder.path()).unwrap().settings(), &clean);
}

#[test]
fn a_bad_shard_is_named() {
    let folder = folder_of(Tiny::Llama);
    let shard = folder.path().join(SECOND);
    let whole = fs::read(&shard).unwrap();
    let pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 269060552\n";
    let huge_header = [&u64::MAX.to_le_bytes(), &whole[8..]].concat();
    let cases: [(&[u8], &str); 7] = [
        (&whole[..whole.len() - 1], "not the length"),
        (&whole[..100], "not the length"),
        (&whole[..5], "no safetensors header"),
        (&huge_header, "damaged"),
        (b"\n<!DOCTYPE html><title>Sign in</title>", "web page"),
        (b"", "empty"),
        (pointer, "git lfs pull"),
    ];
    for (bytes, problem) in cases {
        fs::write(&shard, bytes).unwrap();
        assert_refused(folder.path(), &[SECOND, problem]);
    }
    fs::remove_file(&shard).unwrap();
    assert_refused(folder.path(), &[SECOND, "missing", "2 of 3"]);
    fs::remove_file(folder.path().join(INDEX)).unwrap();
    assert_refused(folder.path(), &[SECOND, "missing"]);
    fs::write(&shard, whole).unwrap();
    Checkpoint::open(folder.path()).expect("whole shards need no index");
}

#[test]
fn what_is_no_model_says_what_a_model_is() {
    let folder = tempdir().unwrap();
    let path = folder.path();
    assert_refused(
        &path.join("absent"),
        &["absent", "no such file", "a model is"],
    );
    assert_refused(path, &["no config.json", "a model is"]);
    Tiny::Llama.gguf().write(&path.join("llama.gguf"));
    assert_refused(path, &["llama.gguf"]);
    fs::write(path.join("config.json"), "{\"model_type\": ").unwrap();
    assert_refused(path, &["config.json", "line 1"]);
    save(path, "config.json", &Tiny::Llama.config());
    assert_refused(path, &["no .safetensors"]);
    assert_refused(&path.join("config.json"), &["not a GGUF", "folder"]);
}

#[test]
fn a_setting_that_cannot_be_honoured_is_refused_by_name() {
    use Tiny::*;
    #[rustfmt::skip]
    let cases = [
        (Llama, "model_type", json!("mamba"), "\"mamba\" is not supported"),
        (Llama, "hidden_act", json!("gelu"), "hidden_act"),
        (Llama, "attention_bias", json!(true), "attention_bias"),
        (Llama, "sliding_window", json!(512), "sliding_window"),
        (Llama, "rope_scaling", json!({"rope_type": "yarn"}), "rope_scaling.rope_type"),
        (Llama, "partial_rotary_factor", json!(0.5), "partial_rotary_factor"),
        (Llama, "head_dim", json!(80), "multiple of 32"),
        (Llama, "num_key_value_heads", json!(4), "must divide"),
        (Llama, "num_attention_heads", json!(0), "num_attention_heads is 0"),
        (Llama, "hidden_size", json!(1_u64 << 62), "hidden_size"),
        (Llama, "hidden_size", json!("96"), "hidden_size"),
        (Llama, "vocab_size", json!(null), "vocab_size is missing"),
        (Llama, "rms_norm_eps", json!(-1.0), "rms_norm_eps"),
        (Llama, "quantization_config", json!({"quant_method": "awq"}), "awq"),
        (Granite, "num_experts_per_tok", json!(10), "only 9 experts"),
        (Qwen2, "use_sliding_window", json!(true), "sliding_window"),
        (Qwen3Moe, "norm_topk_prob", json!(null), "norm_topk_prob is missing"),
        (Qwen3Moe, "mlp_only_layers", json!([0]), "mlp_only_layers"),
        (Flash, "mlp_layer_types", json!(["moe", "hash_moe"]), "mlp_layer_types"),
        (Flash, "hc_mult", json!(2), "hc_mult is 2"),
        (Flash, "scoring_func", json!("sigmoid"), "scoring_func"),
        (Flash, "norm_topk_prob", json!(false), "norm_topk_prob"),
        (Flash, "n_shared_experts", json!(2), "n_shared_experts"),
        (Flash, "n_group", json!(8), "n_group"),
        (Flash, "compress_ratios", json!([0, 4, 128]), "each of the 4 layers"),
        (Flash, "compress_ratios", json!([0, 4, 2, 4]), "compress_ratios"),
        (Flash, "qk_rope_head_dim", json!(160), "wider than a head"),
        (V41, "kv_source_layer_ids", json!([1, 3]), "layer 4 has no source"),
        (V41, "index_source_layer_ids", json!([1, 4]), "layer 3 makes rows"),
        (V41, "candidate_source_layer_id", json!(5), "must select"),
        (V41, "engram_layer_ids", json!([3, 1]), "ascending"),
        (V41, "engram_n_heads", json!(1 << 24), "rows of a table"),
        (V32, "n_group", json!(3), "must divide the 20 experts"),
        (V32, "topk_group", json!(6), "6 groups"),
    ];
    let folder = tempdir().unwrap();
    for (tiny, key, value, problem) in cases {
        let mut config = tiny.config();
        match config.get_mut("text_config") {
            Some(text) => text[key] = value,
            None => config[key] = value,
        }
        save(folder.path(), "config.json", &config);
        assert_refused(folder.path(), &["config.json", problem]);
    }
}

#[test]
fn text_assets_come_from_the_files_beside_the_weights() {
    let folder = folder_of(Tiny::Llama);
    let path = folder.path();
    let mut config = Tiny::Llama.config();
    config["bos_token_id"] = json!(1);
    config["eos_token_id"] = json!(7);
    save(path, "config.json", &config);
    let text = || Checkpoint::open(path).unwrap().text();
    assert!(
        text()
            .unwrap_err()
            .to_string()
            .contains("no tokenizer.json")
    );

    save(path, "tokenizer.json", &json!({}));
    let named = json!([{"name": "tools", "template": "T"}, {"name": "default", "template": "D"}]);
    let tokens = json!({"bos_token": {"content": "<s>"}, "eos_token": "</s>",
        "add_bos_token": true, "chat_template": named});
    save(path, "tokenizer_config.json", &tokens);
    let generation = json!({"eos_token_id": [2, 7], "temperature": 0.5, "top_k": -1});
    save(path, "generation_config.json", &generation);
    let assets = text().unwrap();
    assert_matches!(assets.tokenizer, TokenizerSource::Json(file) if file.is_file());
    assert_eq!((assets.bos, assets.eos), (Some(1), vec![7, 2]));
    assert_eq!(assets.bos_token.as_deref(), Some("<s>"));
    assert_eq!(assets.eos_token.as_deref(), Some("</s>"));
    assert_eq!(assets.add_bos, Some(true));
    assert_eq!(assets.chat_template.as_deref(), Some("D"));
    let warm = Sampling {
        temperature: Some(0.5),
        ..Sampling::default()
    };
    assert_eq!(assets.sampling, warm);
    for (sampled, temperature) in [(false, 0.0), (true, 1.0)] {
        let generation = json!({"do_sample": sampled, "top_p": 0.9});
        save(path, "generation_config.json", &generation);
        assert_eq!(text().unwrap().sampling.temperature, Some(temperature));
    }

    fs::write(path.join("chat_template.jinja"), "\u{feff}a\r\nb").unwrap();
    assert_eq!(text().unwrap().chat_template.as_deref(), Some("a\nb"));
}
