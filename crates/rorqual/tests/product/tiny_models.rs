//! At exact precision, every back end gives transformers' logits for the tiny models.

use rorqual_checkpoint::Checkpoint;
use rorqual_cpu::Cpu;
use rorqual_engine::{Demand, Engine, Error, Fit};
use rorqual_gpu::{Api, Gpu};
use rorqual_models::Model;
use rorqual_ops::reference::Reference;
use rorqual_ops::{Backend, MAX_DECODE_ROWS, Precision, testing};
use rorqual_tiny::Tiny;

/// Groups of 4 and 128 and a page of 256 end inside these chunks. The long ones take the prompt
/// kernels and the short ones the decode kernels; single tokens follow.
const CHUNKINGS: [&[usize]; 2] = [
    &[121, 9, 121, 1, 16, 27],
    &[3, 1, 1, 17, 13, 157, 7, 82, 15],
];

fn logits(engine: &mut Engine, mut tokens: &[u32], chunks: &[usize]) -> Result<Vec<f32>, Error> {
    let (sequence, mut logits) = (engine.open()?, Vec::new());
    let mut sizes = chunks.iter().copied();
    while let Some(chunk) = tokens.split_off(..sizes.next().unwrap_or(1)) {
        if chunk.len() <= MAX_DECODE_ROWS {
            logits.extend(engine.decode(&[(sequence, chunk)])?.logits(0)?);
        } else {
            engine.score(sequence, chunk, |rows| {
                logits.extend(rows);
                Ok::<_, Error>(())
            })?;
        }
    }
    engine.close(sequence);
    Ok(logits)
}

fn check<B: Backend + 'static>(backend: impl Fn() -> B) {
    for tiny in Tiny::ALL {
        let folder = tempfile::tempdir().unwrap();
        tiny.write_folder(folder.path());
        let checkpoint = Checkpoint::open(folder.path()).unwrap();
        let model = Model::load(&checkpoint, Precision::Exact).unwrap();
        let backend = Box::new(backend());
        let fit = Fit::find(&model, &*backend, &Demand::default()).unwrap();
        let mut engine = Engine::new(model, backend, fit);
        // The second sequence finds the rings and pages as the first left them.
        for chunks in CHUNKINGS {
            tiny.assert_matches(&logits(&mut engine, &tiny.tokens(), chunks).unwrap());
        }
    }
}

#[test]
fn on_the_reference() {
    check(Reference::default);
}

#[test]
fn on_the_cpu() {
    check(|| Cpu::new(None).unwrap());
}

#[test]
fn on_vulkan() {
    match rorqual_gpu::adapters(Api::Vulkan).as_deref() {
        Ok([adapter, ..]) => check(|| Gpu::open(adapter).unwrap()),
        Ok([]) => testing::skip("there is no Vulkan device"),
        Err(cause) => testing::skip(cause),
    }
}
