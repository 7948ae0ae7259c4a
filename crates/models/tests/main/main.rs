mod devices;
mod dialects;
mod drafters;
mod driver;
mod full_size;
mod loading;
mod logits;
mod plans;
mod selections;
mod shortcut;

use std::path::Path;

use rorqual_checkpoint::Checkpoint;
use rorqual_models::{Logits, Model, Picking, Result};
use rorqual_ops::{Phase, Plan, Precision, Shape};
use rorqual_tiny::{Tensor, Tiny, safetensors};
use serde_json::Value;

fn load(path: &Path, precision: Precision) -> Result<Model> {
    Model::load(&Checkpoint::open(path)?, precision)
}

/// Opens a tiny model's safetensors, after `change` has had its config and tensors.
fn open_changed<T>(
    tiny: Tiny,
    change: impl FnOnce(&mut Value, &mut Vec<Tensor>),
    load: impl FnOnce(&Checkpoint) -> Result<T>,
) -> Result<T> {
    let (mut config, mut tensors) = (tiny.config(), tiny.tensors());
    change(&mut config, &mut tensors);
    let folder = tempfile::tempdir().unwrap();
    safetensors::write_folder(folder.path(), &config, &tensors, 2);
    load(&Checkpoint::open(folder.path())?)
}

fn load_changed(
    tiny: Tiny,
    precision: Precision,
    change: impl FnOnce(&mut Value, &mut Vec<Tensor>),
) -> Result<Model> {
    open_changed(tiny, change, |files| Model::load(files, precision))
}

fn tiny_model(tiny: Tiny, precision: Precision) -> Model {
    load_changed(tiny, precision, |_, _| {}).unwrap()
}

fn load_with_any_drafter(files: &Checkpoint, precision: Precision) -> Result<Model> {
    let model = Model::load(files, precision)?;
    match files.drafter(None)? {
        Some(drafter) => model.with_drafter(&drafter),
        None => Ok(model),
    }
}

fn drafting_model(tiny: Tiny, precision: Precision) -> Model {
    let load = |files: &_| load_with_any_drafter(files, precision);
    open_changed(tiny, |_, _| {}, load).unwrap()
}

fn prompt_plan(model: &Model, context: usize, logits: Logits) -> Plan {
    let shape = Shape {
        phase: Phase::Prompt,
        rows: context.min(4096),
        context,
    };
    model.plan(shape, logits, Picking::Greedy).plan
}
