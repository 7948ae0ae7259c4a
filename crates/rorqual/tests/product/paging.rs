//! Models that are larger than their device's memory.

#[path = "../../examples/exact_paging/check.rs"]
mod check;

use rorqual_checkpoint::Checkpoint;
use rorqual_gpu::Gpu;
use rorqual_models::Model;
use rorqual_ops::{Backend, MAX_DECODE_ROWS, Precision};
use rorqual_tiny::Tiny;

use self::check::{Subject, Way};
use crate::fixtures::{Folder, vulkan};

const fn hosted(percent: usize, paged: bool) -> Way {
    Way::Hosted { percent, paged }
}

fn cpu() -> Box<dyn Backend> {
    rorqual::open_cpu(Some(1)).unwrap()
}

/// A GPU in software gets the fewest shapes of step, and no drafter.
fn check(tiny: Tiny, gpu: Option<fn() -> Option<Gpu>>, ways: &[Way]) {
    if gpu.is_some_and(|open| open().is_none()) {
        return;
    }
    let folder = Folder::new(tiny);
    let checkpoint = Checkpoint::open(folder.model().as_ref()).unwrap();
    let (prompt, decode_rows) = gpu.map_or((150, MAX_DECODE_ROWS), |_| (12, 4));
    let exact = Subject {
        model: Model::load(&checkpoint, Precision::Exact).unwrap(),
        open: &cpu,
        prompt,
        decode_rows,
    };
    let mut model = Model::load(&checkpoint, Precision::Fast).unwrap();
    if let (Some(drafter), None) = (checkpoint.drafter(None).unwrap(), gpu) {
        model = model.with_drafter(&drafter).unwrap();
    }
    let open = || match gpu {
        Some(open) => Box::new(rorqual::with_fallback(open().unwrap(), Some(1))) as _,
        None => cpu(),
    };
    let subject = Subject {
        model,
        open: &open,
        ..exact
    };
    subject.check(ways, &exact.truth(), |line| println!("{tiny:?}, {line}"));
}

#[test]
fn on_the_cpu() {
    use Tiny::*;
    for tiny in [Flash, Pro, V41, V32, Granite, Qwen3Moe] {
        check(tiny, None, &[Way::FROM_DISK]);
    }
}

#[test]
fn on_vulkan() {
    let ways = [
        Way::FROM_DISK,
        Way::sharing(0),
        Way::sharing(50),
        hosted(40, true),
    ];
    check(Tiny::Flash, Some(vulkan), &ways);
}

#[test]
fn on_emulated_metal() {
    let ways = [Way::FROM_DISK, Way::sharing(50), hosted(40, false)];
    check(Tiny::Flash, Some(rorqual_emulator::gpu), &ways);
}
