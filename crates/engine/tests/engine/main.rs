//! The engine, on tiny models and the CPU.

mod batching;
mod disk;
mod fit;
mod picking;
mod placement;
mod prefixes;
mod rig;
mod steps;
mod watched;

use rorqual_checkpoint::Checkpoint;
use rorqual_models::Model;
use rorqual_ops::Precision;
use rorqual_tiny::{Tensor, Tiny};

/// A tiny model and its drafter, with `tensors` for their own.
fn model_of(tiny: Tiny, tensors: &[Tensor], precision: Precision) -> Model {
    let folder = tempfile::tempdir().unwrap();
    rorqual_tiny::safetensors::write_folder(folder.path(), &tiny.config(), tensors, 2);
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    let model = Model::load(&checkpoint, precision).unwrap();
    match checkpoint.drafter(None).unwrap() {
        Some(drafter) => model.with_drafter(&drafter).unwrap(),
        None => model,
    }
}

fn model(tiny: Tiny) -> Model {
    model_of(tiny, &tiny.tensors(), Precision::Exact)
}

/// A tiny V4 whose token 0 has an embedding that is not finite.
fn model_with_a_bad_token() -> Model {
    let mut tensors = Tiny::Flash.tensors();
    let table = tensors.iter_mut().find(|t| t.name == "embed.weight");
    table.unwrap().data[..4].fill(0xff);
    model_of(Tiny::Flash, &tensors, Precision::Exact)
}
