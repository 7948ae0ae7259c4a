//! Finding drafters. Their logits are tested with the models.

use std::assert_matches;
use std::fs;
use std::path::Path;

use rorqual_checkpoint::{Architecture, Checkpoint, Drafter, DrafterKind, DsparkSettings, Result};
use rorqual_tiny::{Dialect, Tiny, safetensors};
use serde_json::json;
use tempfile::tempdir;

use crate::{assert_refused, assert_says, folder_of};

fn drafter(model: &Path, explicit: Option<&Path>) -> Result<Option<Drafter>> {
    Checkpoint::open(model)?.drafter(explicit)
}

fn found(model: &Path) -> Option<Drafter> {
    drafter(model, None).unwrap()
}

#[test]
fn a_drafter_has_the_same_settings_wherever_it_is_found() {
    for tiny in Tiny::DRAFTING {
        let original = found(folder_of(tiny).path()).unwrap();
        for &dialect in tiny.dialects() {
            let folder = tempdir().unwrap();
            let other = found(&tiny.write_as(dialect, folder.path()));
            let kept = dialect.keeps_drafter(tiny).then_some(&original);
            let [other, kept] =
                [other.as_ref(), kept].map(|it| it.map(|it| (it.kind(), it.settings())));
            assert_eq!(other, kept, "{tiny:?} {dialect:?}");
        }
    }
}

#[test]
fn taps_name_the_inputs_of_layers_and_stages_have_their_own_experts() {
    let expected = DsparkSettings {
        block: 5,
        noise_token: 90,
        taps: vec![1, 3, 4],
        markov_rank: 32,
    };
    let v4 = found(folder_of(Tiny::Flash).path()).unwrap();
    assert_eq!(
        (v4.kind(), v4.settings().layers),
        (&DrafterKind::Dspark(expected), 2)
    );

    let v41 = found(folder_of(Tiny::V41).path()).unwrap();
    assert_matches!(v41.kind(), DrafterKind::Dspark(own) if own.taps == [3, 7]);
    let Architecture::DeepseekV4(own) = &v41.settings().architecture else {
        panic!("{:?}", v41.settings());
    };
    assert_eq!((own.experts.total, own.experts.used), (7, 2));
}

#[test]
fn a_drafter_is_no_model() {
    for (tiny, dialect, name) in [
        (Tiny::Flash, Dialect::LlamaCpp, "dspark-tiny.gguf"),
        (Tiny::Pro, Dialect::LlamaCpp, "mtp-tiny.gguf"),
        (Tiny::Pro, Dialect::Ds4, "tiny-MTP-F32.gguf"),
        (Tiny::V32, Dialect::Unsloth, "mtp-tiny.gguf"),
    ] {
        let folder = tempdir().unwrap();
        tiny.write_as(dialect, folder.path());
        assert_refused(&folder.path().join(name), &[name, "a drafter, not a model"]);
    }
}

#[test]
fn a_file_that_does_not_suit_is_passed_over_if_found_and_refused_if_named() {
    let (folder, others) = (tempdir().unwrap(), tempdir().unwrap());
    let model = Tiny::Flash.write_as(Dialect::LlamaCpp, folder.path());
    let (own, unmarked) = (
        model.with_file_name("dspark-tiny.gguf"),
        model.with_file_name("a.gguf"),
    );
    fs::rename(&own, &unmarked).unwrap();
    assert!(drafter(&model, Some(&unmarked)).unwrap().is_some());
    assert_says(
        drafter(&model, Some(&model)),
        &["tiny.gguf", "no whole drafter"],
    );

    Tiny::V41.write_as(Dialect::LlamaCpp, others.path());
    Tiny::Pro.write_as(Dialect::LlamaCpp, others.path());
    for (name, problem) in [
        ("dspark-tiny.gguf", "V4.1 of width"),
        ("mtp-tiny.gguf", "width 128"),
    ] {
        let beside = model.with_file_name(name);
        fs::rename(others.path().join(name), &beside).unwrap();
        assert_says(drafter(&model, Some(&beside)), &[name, problem]);
    }
    fs::write(model.with_file_name("tiny-mtp.gguf"), "GGUF").unwrap();
    assert!(found(&model).is_none());

    let marked = model.with_file_name("Some-DSpark-Q8_0.gguf");
    fs::rename(&unmarked, &marked).unwrap();
    assert_eq!(found(&model).unwrap().path(), marked);
}

#[test]
fn a_shard_that_holds_only_drafter_tensors_may_be_absent() {
    for tiny in [Tiny::Flash, Tiny::V32] {
        let folder = tempdir().unwrap();
        let shard_of =
            |name: &str| match name.starts_with("mtp.") || name.contains("model.layers.3.") {
                true if name.contains("experts") => "experts.safetensors",
                true => "drafter.safetensors",
                false => "trunk.safetensors",
            };
        let tensors = tiny.tensors();
        for shard in ["experts", "drafter", "trunk"].map(|it| format!("{it}.safetensors")) {
            let own = tensors.iter().filter(|it| shard_of(&it.name) == shard);
            safetensors::write(
                &folder.path().join(&shard),
                &own.cloned().collect::<Vec<_>>(),
            );
        }
        let map = tensors
            .iter()
            .map(|it| (it.name.clone(), json!(shard_of(&it.name))));
        let index = json!({"weight_map": serde_json::Map::from_iter(map)});
        for (name, value) in [
            ("model.safetensors.index.json", index),
            ("config.json", tiny.config()),
        ] {
            fs::write(folder.path().join(name), value.to_string()).unwrap();
        }
        assert!(found(folder.path()).is_some());
        for shard in ["experts.safetensors", "drafter.safetensors"] {
            fs::remove_file(folder.path().join(shard)).unwrap();
            assert!(found(folder.path()).is_none());
        }
    }
}
