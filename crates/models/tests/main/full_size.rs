//! The released models, as sparse files with their real headers.

use std::path::Path;

use rorqual_checkpoint::Checkpoint;
use rorqual_models::{Logits, Model};
use rorqual_ops::{Phase, Precision, Shape, testing};
use rorqual_tiny::{listed, safetensors};
use serde_json::Value;

fn unzip(path: &Path) -> String {
    let file = std::fs::File::open(path).unwrap();
    std::io::read_to_string(flate2::read::GzDecoder::new(file)).unwrap()
}

fn check(config: &str, list: &str, experts: usize, totals: Option<(usize, u64)>) {
    let Some(data) = testing::data("models/data") else {
        return;
    };
    let config = std::fs::read(data.join(format!("config/{config}.json"))).unwrap();
    let mut config: Value = serde_json::from_slice(&config).unwrap();
    config["n_routed_experts"] = experts.into();
    let tensors = listed(&unzip(&data.join(format!("tensors/{list}.tsv.gz"))));
    let folder = tempfile::tempdir().unwrap();
    safetensors::write_folder(folder.path(), &config, &tensors, 48);

    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    let summary = checkpoint.summary();
    assert_eq!(summary.tensors, tensors.len());
    assert!(totals.is_none_or(|totals| totals == (summary.tensors, summary.bytes)));

    let model = Model::outline(&checkpoint, Precision::Fast).unwrap();
    assert_eq!((model.vocabulary(), model.context()), (129_280, 1 << 20));
    let shape = Shape {
        phase: Phase::Prompt,
        rows: 4096,
        context: model.context(),
    };
    let plan = model.plan(shape, Logits::Last).plan;
    plan.check().unwrap();
    // All but the drafter and the vectors is in the plan.
    let bytes: usize = plan.matrices().iter().map(|matrix| matrix.bytes()).sum();
    let share = bytes as f64 / summary.bytes as f64;
    assert!((0.92..1.0).contains(&share), "{share}");
}

#[test]
fn flash() {
    let totals = Some((69_187, 159_609_485_896));
    check("v4-flash", "v4-flash.derived", 256, totals);
}

#[test]
fn flash_0731() {
    let totals = Some((72_317, 166_878_536_440));
    check("v4-flash-0731", "v4-flash-0731.derived", 256, totals);
}

#[test]
fn flash_0731_pruned_to_160_experts() {
    check("v4-flash-0731", "v4-flash-0731-reap160.real", 160, None);
}

#[test]
fn pro() {
    let totals = Some((145_116, 864_704_792_696));
    check("v4-pro", "v4-pro.derived", 384, totals);
}
