//! Drafted replies equal plain ones, for every family on every back end.

#[path = "../../examples/exact_drafts/check.rs"]
mod check;

use rorqual_checkpoint::Checkpoint;
use rorqual_engine::{Engine, Fit};
use rorqual_gpu::Gpu;
use rorqual_models::Model;
use rorqual_ops::{Backend, MAX_DECODE_ROWS, Precision};
use rorqual_tiny::Tiny;

use self::check::Script;
use crate::fixtures::vulkan;

fn engine(tiny: Tiny, backend: impl Backend + 'static) -> Engine {
    let folder = tempfile::tempdir().unwrap();
    tiny.write_folder(folder.path());
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    let mut model = Model::load(&checkpoint, Precision::Fast).unwrap();
    if let Some(drafter) = checkpoint.drafter(None).unwrap() {
        model = model.with_drafter(&drafter).unwrap();
    }
    let fit = Fit::find(&model, &backend, &check::demand()).unwrap();
    println!("{tiny:?}");
    Engine::new(model, Box::new(backend), fit).without_foresight()
}

#[test]
fn on_the_cpu() {
    let wrong = (0..MAX_DECODE_ROWS - 1).map(Script::WrongAt);
    let scripts: Vec<Script> = wrong.chain([Script::Right]).collect();
    for tiny in Tiny::ALL {
        let mut engine = engine(tiny, rorqual_cpu::Cpu::new(Some(1)).unwrap());
        check::rows(&mut engine, 2..=MAX_DECODE_ROWS);
        check::drafts(engine, &scripts, true);
    }
}

/// A GPU in software is slow, so it runs each kind of script once, in a batch.
fn on_a_gpu(tiny: Tiny, gpu: Option<Gpu>) {
    let Some(gpu) = gpu else { return };
    let mut engine = engine(tiny, gpu);
    check::rows(&mut engine, 2..=MAX_DECODE_ROWS);
    let scripts = [Script::Right, Script::WrongAt(0), Script::WrongInTurn];
    check::drafts(engine, &scripts, false);
}

macro_rules! on_gpus {
    ($($(#[$emulated:meta])? $family:ident: $tiny:ident),*) => {$(
        mod $family {
            #[test]
            fn on_vulkan() {
                super::on_a_gpu(super::Tiny::$tiny, super::vulkan());
            }

            #[test]
            $(#[$emulated])?
            fn on_emulated_metal() {
                super::on_a_gpu(super::Tiny::$tiny, rorqual_emulator::gpu());
            }
        }
    )*};
}

on_gpus!(
    #[ignore = "the emulator takes minutes"] flash: Flash,
    #[ignore = "the emulator takes minutes"] pro: Pro,
    #[ignore = "the emulator takes minutes"] v41: V41,
    #[ignore = "the emulator takes minutes"] v32: V32,
    llama: Llama,
    granite: Granite,
    qwen: Qwen3Moe
);
