//! Files of full size, and files that are not what they should be, within 500 MB of memory.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use rorqual_ops::testing;
use rorqual_tiny::{Gguf, Tiny, listed, safetensors};
use serde_json::{Value, json};

use crate::fixtures::{Folder, Ran, rorqual, vulkan};

const SHARD: &str = "model-00002-of-00003.safetensors";

/// Runs the binary with a limit on all memory that is not a view of a file.
fn capped(name: &str, model: &str, flags: &[&str]) -> Ran {
    let mut shell = Command::new("sh");
    shell.args(["-c", "ulimit -d 488000 && exec \"$@\"", "sh"]);
    shell.args([env!("CARGO_BIN_EXE_rorqual"), name, model]);
    shell
        .args(["--device", "cpu", "--threads", "2"])
        .args(flags);
    shell.output().unwrap().into()
}

#[track_caller]
fn assert_refused(model: &str, words: &[&str]) {
    for name in ["inspect", "bench"] {
        capped(name, model, &[]).refused(words);
    }
}

/// A file that goes on with zeros for long enough to hold whatever its start claims.
fn lengthen(path: &str) {
    let file = File::options().write(true).open(path).unwrap();
    file.set_len(1 << 40).unwrap();
}

#[test]
fn inspect_takes_every_release_at_full_size() {
    let Some(data) = testing::data("models/data") else {
        return;
    };
    let lists = data.join("tensors").read_dir().unwrap();
    let lists = lists.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let lists: Vec<_> = lists.filter(|name| name.ends_with(".tsv.gz")).collect();
    assert!(lists.len() >= 6, "{lists:?}");
    for list in lists {
        let name = list.rsplitn(4, '.').last().unwrap();
        let (name, experts) = name.split_once("-reap").unwrap_or((name, ""));
        let config = fs::read(data.join(format!("config/{name}.json"))).unwrap();
        let mut config: Value = serde_json::from_slice(&config).unwrap();
        if !experts.is_empty() {
            config["n_routed_experts"] = experts.parse().unwrap();
        }
        let mut unzip = Command::new("gzip");
        let text = unzip.arg("-dc").arg(data.join("tensors").join(&list));
        let tensors = listed(&Ran::from(text.output().unwrap()).succeeded().out);
        let folder = tempfile::tempdir().unwrap();
        safetensors::write_folder(folder.path(), &config, &tensors, 48);

        let flags = ["--json", "--memory", "48G"];
        let ran = capped("inspect", folder.path().to_str().unwrap(), &flags);
        let report: Value = ran.succeeded().out.parse().unwrap();
        let bytes: usize = tensors.iter().map(|tensor| tensor.length()).sum();
        assert_eq!(report["architecture"], config["model_type"], "{list}");
        assert_eq!(
            [&report["tensors"], &report["bytes"]],
            [tensors.len(), bytes]
        );
        assert!(report["drafter"]["kind"].is_string(), "{report}");
        let fit = &report["fit"];
        assert_eq!(fit["total"], 48u64 << 30, "{report}");
        assert!(fit["context"].as_u64() >= Some(32_768), "{report}");
        assert!(fit["expert_cache"].as_u64() >= Some(12 << 30), "{report}");

        // One layer of these experts is more than some drivers' largest buffer.
        if name == "v4.1-flash" && vulkan().is_some() {
            let flags = "--json --device vulkan --memory 24G";
            let ran = rorqual("inspect", folder.path().to_str().unwrap(), flags, "").succeeded();
            let ends = ["\"fits\":true", "the host can add only"];
            assert!(ends.iter().any(|it| ran.out.contains(it)), "{}", ran.out);
        }
    }
}

#[test]
fn what_stands_in_for_a_file_is_named() {
    let folder = Folder::new(Tiny::Qwen2);
    let page = "\n<!DOCTYPE html>\n<html><body>Sign in</body></html>";
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 86720111200\n";
    for (contents, cause) in [(page, "web page"), (pointer, "Git LFS"), ("", "empty")] {
        assert_refused(&folder.write("m.gguf", contents), &["m.gguf", cause]);
        for name in [SHARD, "config.json"] {
            let original = fs::read(folder.path(name)).unwrap();
            folder.write(name, contents);
            assert_refused(folder.model(), &[name, cause]);
            folder.write(name, original);
        }
    }
}

#[test]
fn a_damaged_gguf_is_refused_with_its_cause() {
    let (folder, whole) = (Folder::new(Tiny::Qwen2), Tiny::V41.gguf());
    let bytes = whole.to_bytes();
    for length in [100, bytes.len() / 2, bytes.len() - 1] {
        assert_refused(
            &folder.write("m.gguf", &bytes[..length]),
            &["m.gguf", "cut short"],
        );
    }
    // The counts of tensors and of keys, and the length of the first key.
    for (at, cause) in [(8, "claims"), (16, "claims"), (24, "cut short")] {
        let mut bytes = bytes.clone();
        bytes[at + 4] = 9;
        let model = folder.write("m.gguf", bytes);
        lengthen(&model);
        assert_refused(&model, &["m.gguf", cause]);
    }
    const TENSOR: &str = "blk.5.attn_q_a.weight";
    type Change = fn(&mut Gguf);
    let changes: [(Change, &str); 6] = [
        (
            |it| it.tensor(TENSOR).type_code = 105,
            "attn_q_a.weight has type 105",
        ),
        (
            |it| it.tensor(TENSOR).shape = vec![1 << 40; 2],
            "attn_q_a.weight cannot be",
        ),
        (
            |it| it.tensors.retain(|it| it.name != TENSOR),
            "attn_q_a.weight is missing",
        ),
        (
            |it| it.set("deepseek41.block_count", 1 << 24),
            "each of the 16777216 layers",
        ),
        (
            |it| it.set("deepseek41.expert_count", 1 << 24),
            "call for [16777216",
        ),
        (
            |it| it.set("deepseek41.embedding_length", 1_u64 << 40),
            "embedding_length is",
        ),
    ];
    for (change, cause) in changes {
        let mut gguf = whole.clone();
        change(&mut gguf);
        assert_refused(&folder.write("m.gguf", gguf.to_bytes()), &["m.gguf", cause]);
    }
    let shards = whole.write_split(Path::new(&folder.path("m")), 3);
    fs::remove_file(&shards[1]).unwrap();
    assert_refused(
        shards[0].to_str().unwrap(),
        &["m-00002-of-00003.gguf", "missing"],
    );
}

#[test]
fn a_damaged_folder_is_refused_with_its_cause() {
    let folder = Folder::new(Tiny::V32);
    let (model, shard) = (folder.model(), fs::read(folder.path(SHARD)).unwrap());
    folder.write(SHARD, &shard[..shard.len() - 1]);
    assert_refused(model, &[SHARD, "not the length"]);
    for length in [90_000_000_u64, 1 << 39] {
        lengthen(&folder.write(SHARD, [&length.to_le_bytes(), &shard[8..]].concat()));
        assert_refused(model, &[SHARD, "damaged"]);
    }
    fs::remove_file(folder.path(SHARD)).unwrap();
    assert_refused(model, &[SHARD, "missing"]);
    folder.write(SHARD, shard);

    for key in [
        "num_hidden_layers",
        "n_routed_experts",
        "num_attention_heads",
        "vocab_size",
    ] {
        let mut config = Tiny::V32.config();
        config[key] = json!(10_000_000);
        folder.write("config.json", config.to_string());
        assert_refused(model, &[model, "tensor model."]);
    }
    lengthen(&folder.path("config.json"));
    assert_refused(model, &["config.json", "too large"]);

    let saved = format!("\u{feff}{:#}\n", Tiny::V32.config()).replace('\n', "\r\n");
    folder.write("config.json", saved);
    capped("inspect", model, &[]).succeeded();
}
