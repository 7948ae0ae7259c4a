mod full_size;
mod loading;
mod plans;

use std::path::Path;

use rorqual_checkpoint::Checkpoint;
use rorqual_models::{Model, Result};
use rorqual_ops::Precision;
use rorqual_tiny::{Tensor, Tiny, safetensors};
use serde_json::Value;

fn load(path: &Path, precision: Precision) -> Result<Model> {
    Model::load(&Checkpoint::open(path)?, precision)
}

/// Loads a tiny model from safetensors, after `change` has had its config and tensors.
fn load_changed(
    tiny: Tiny,
    precision: Precision,
    change: impl FnOnce(&mut Value, &mut Vec<Tensor>),
) -> Result<Model> {
    let (mut config, mut tensors) = (tiny.config(), tiny.tensors());
    change(&mut config, &mut tensors);
    let folder = tempfile::tempdir().unwrap();
    safetensors::write_folder(folder.path(), &config, &tensors, 2);
    load(folder.path(), precision)
}
