//! Checks on a real device that paged experts and hosted layers give the results of a whole model,
//! which the device must be able to hold. It needs no tokenizer:
//! `cargo run --release --example exact_paging -- DEVICE MODEL...`.

mod check;

use rorqual::{Backend, Device, Precision};
use rorqual_models::Model;
use rorqual_ops::MAX_DECODE_ROWS;

use self::check::{Subject, Way};

/// Long enough that a layer's experts are streamed whole.
const PROMPT: usize = 300;

const WAYS: [Way; 4] = [
    Way::FROM_DISK,
    Way::sharing(0),
    Way::sharing(50),
    Way::Hosted {
        percent: 30,
        paged: false,
    },
];

fn main() -> anyhow::Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [device, paths @ ..] = &arguments[..] else {
        anyhow::bail!("give a device and some models");
    };
    let device: Device = device.parse().map_err(anyhow::Error::msg)?;
    let ways = &WAYS[..device.open_gpu()?.map_or(1, |_| WAYS.len())];
    let open = || -> Box<dyn Backend> {
        match device.open_gpu().unwrap() {
            Some(gpu) => Box::new(rorqual::with_fallback(gpu, None)),
            None => rorqual::open_cpu(None).unwrap(),
        }
    };
    for path in paths {
        println!("{path} on {}", open().name());
        let checkpoint = rorqual::open_checkpoint(path)?;
        let subject = |model| Subject {
            model,
            open: &open,
            prompt: PROMPT,
            decode_rows: MAX_DECODE_ROWS,
        };
        let truth = subject(Model::load(&checkpoint, Precision::Exact)?).truth();
        let mut model = Model::load(&checkpoint, Precision::Fast)?;
        if let Some(drafter) = checkpoint.drafter(None)? {
            model = model.with_drafter(&drafter)?;
        }
        let has_experts = model.inventory(PROMPT).expert_bytes() > 0;
        let applies = |way: &&Way| has_experts || matches!(way, Way::Hosted { .. });
        let ways = Vec::from_iter(ways.iter().filter(applies).copied());
        subject(model).check(&ways, &truth, |line| println!("{line}"));
    }
    Ok(())
}
