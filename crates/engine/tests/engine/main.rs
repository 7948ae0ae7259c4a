//! The engine, on tiny models and the reference back end.

mod fit;
mod steps;
mod watched;

use rorqual_checkpoint::Checkpoint;
use rorqual_models::Model;
use rorqual_ops::Precision;
use rorqual_tiny::{Tensor, Tiny};

/// A tiny model, with `tensors` for its own.
fn model_of(tiny: Tiny, tensors: &[Tensor]) -> Model {
    let folder = tempfile::tempdir().unwrap();
    rorqual_tiny::safetensors::write_folder(folder.path(), &tiny.config(), tensors, 2);
    Model::load(&Checkpoint::open(folder.path()).unwrap(), Precision::Exact).unwrap()
}

fn model(tiny: Tiny) -> Model {
    model_of(tiny, &tiny.tensors())
}
