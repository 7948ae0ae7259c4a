//! Models that are larger than their device's memory.

#[path = "../../examples/exact_paging/check.rs"]
mod check;

use rorqual::{Device, Options, Residence};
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

/// Rounding hides nothing here, and the placements are those that the options lead to.
#[test]
fn at_exact_precision_the_cpu_takes_its_part_with_no_error() {
    if vulkan().is_none() {
        return;
    }
    for tiny in [Tiny::Flash, Tiny::V41] {
        let (folder, tokens) = (Folder::new(tiny), &tiny.tokens()[..4]);
        let checkpoint = Checkpoint::open(folder.model().as_ref()).unwrap();
        let model = Model::load(&checkpoint, Precision::Exact).unwrap();
        let engine = |memory| {
            let options = Options {
                device: Device::Vulkan(None),
                threads: Some(1),
                context: Some(tokens.len()),
                cpu_experts: Some(50),
                memory,
                ..Options::default()
            };
            let engine = rorqual::choose_engine(model.clone(), &options, &options.demand());
            engine.unwrap().without_foresight()
        };
        let whole = engine(None).fit().clone();
        for (short, expected) in [
            (whole.experts / 2, (Residence::Paged, 50)),
            (
                whole.experts.midpoint(whole.weights),
                (Residence::Hosted, 0),
            ),
        ] {
            let mut engine = engine(Some(whole.total() - short));
            let sequence = engine.open().unwrap();
            let mut output = engine.decode(&[(sequence, tokens)]).unwrap();
            tiny.assert_start_matches(output.logits(0).unwrap());
            assert_eq!((engine.fit().residence(), engine.cpu_percent()), expected);
        }
    }
}

#[test]
fn on_emulated_metal() {
    let ways = [Way::FROM_DISK, Way::sharing(50), hosted(40, false)];
    check(Tiny::Flash, Some(rorqual_emulator::gpu), &ways);
}
