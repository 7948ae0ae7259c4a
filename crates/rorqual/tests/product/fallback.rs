//! With any one kernel broken, a model gives the right logits and one warning.

use std::collections::BTreeSet;

use rorqual_checkpoint::Checkpoint;
use rorqual_engine::{Demand, Engine, Fit, Residence};
use rorqual_gpu::{Fallback, Fault, Gpu};
use rorqual_models::{DraftStep, Drafting, Logits, Model, ModelPlan, Picking};
use rorqual_ops::{
    Backend, CacheRun, Capacity, PAGE_TOKENS, Phase, Precision, Prepared, Shape, Span,
};
use rorqual_tiny::Tiny;

use crate::fixtures::{Folder, vulkan};

const TINY: Tiny = Tiny::Flash;
const CAPACITY: Capacity = Capacity {
    sequences: 1,
    pages: 2,
};

/// The prompt ends just before a group of 128 does, and decoding crosses it.
const PROMPT: usize = 126;
const DECODED: usize = 4;

struct Subject {
    model: Model,
    /// For the prompt, and for decoding.
    plans: [ModelPlan; 2],
    _folder: Folder,
}

fn span(tokens: &[u32], position: usize) -> [Span<'_>; 1] {
    [Span {
        slot: 0,
        pages: &[0],
        position,
        tokens,
    }]
}

impl Subject {
    fn new(precision: Precision) -> Self {
        let folder = Folder::new(TINY);
        let checkpoint = Checkpoint::open(folder.model().as_ref()).unwrap();
        let model = Model::load(&checkpoint, precision).unwrap();
        let plans = [(Phase::Prompt, 128), (Phase::Decode, 1)].map(|(phase, rows)| {
            let shape = Shape {
                phase,
                rows,
                context: PAGE_TOKENS,
            };
            model.plan(shape, Logits::All, Picking::Greedy)
        });
        Self {
            model,
            plans,
            _folder: folder,
        }
    }

    fn load(&self, backend: &mut dyn Backend) {
        let inventory = self.model.inventory(PAGE_TOKENS);
        backend.load(&inventory, CAPACITY, &|_| {}).unwrap();
    }

    fn start(&self, backend: &mut dyn Backend) -> [Prepared; 2] {
        self.load(backend);
        let plans = self.plans.each_ref().map(|it| it.plan.clone());
        backend.foresee(&mut plans.clone().into_iter()).unwrap();
        plans.map(|plan| backend.prepare(plan).unwrap())
    }

    /// Between the prompt and the rest, the sequence is saved, spoilt and restored.
    fn logits(&self, backend: &mut dyn Backend) -> Vec<f32> {
        let (prepared, tokens) = (self.start(backend), TINY.tokens());
        let step = |backend: &mut dyn Backend, which: usize, tokens: &[u32], position| {
            let outcome = backend.run(prepared[which], &span(tokens, position));
            let (outcome, logits) = (outcome.unwrap(), self.plans[which].logits.unwrap());
            let logits = backend.read(prepared[which], logits, tokens.len()).unwrap();
            let rows = logits.chunks(self.model.vocabulary());
            let best = rows.map(|row| rorqual_ops::scalar::first_maximum(row) as u32);
            assert!(best.eq(outcome.picks) && !outcome.faults.contains(&true));
            logits
        };
        let mut logits = step(backend, 0, &tokens[..PROMPT], 0);
        let caches = self.plans[0].plan.caches().into_iter().cloned();
        let runs = caches.map(|cache| CacheRun {
            rows: 0..cache.rows_each(),
            cache,
        });
        let (runs, mut saved) = (Vec::from_iter(runs), Vec::new());
        backend.save(&runs, &mut saved).unwrap();
        step(backend, 0, &tokens[1..=16], PROMPT - 16);
        backend.restore(&runs, &saved).unwrap();
        for position in PROMPT..PROMPT + DECODED {
            logits.extend(step(backend, 1, &tokens[position..=position], position));
        }
        logits
    }

    /// The name of each kernel, without its formats and sizes.
    fn kernels(&self, mut gpu: Gpu) -> BTreeSet<String> {
        let mut kernels = BTreeSet::new();
        for plan in self.start(&mut gpu) {
            for time in gpu.profile(plan, &span(&[1], 0)).unwrap() {
                let plain =
                    |word: &&str| !word.contains(|c: char| c.is_uppercase() || c.is_numeric());
                let words =
                    |name: &str| Vec::from_iter(name.split(' ').take_while(plain)).join(" ");
                kernels.extend(time.name.split(" + ").map(words));
            }
        }
        kernels
    }

    /// Gives the logits and the back end's name, having checked the warning.
    fn with_fault(&self, gpu: Gpu, fault: Fault) -> (Vec<f32>, String) {
        let mut backend = rorqual::with_fallback(gpu, Some(1)).with_fault(fault.clone());
        let logits = self.logits(&mut backend);
        let (Fault::Refused(kernel) | Fault::Idle(kernel)) = &fault;
        match backend.warnings() {
            [warning] => assert!(warning.contains(kernel), "{warning}"),
            warnings => panic!("{fault:?} gave {warnings:?}"),
        }
        println!("{}", backend.warnings()[0]);
        (logits, backend.name())
    }
}

#[track_caller]
fn assert_exact(logits: &[f32]) {
    let errors = TINY.errors(logits);
    assert_eq!(errors.len(), PROMPT + DECODED);
    assert!(errors.iter().all(|&error| error < 1e-4), "{errors:?}");
}

#[test]
fn any_one_kernel_may_fail_to_compile() {
    let (subject, Some(gpu)) = (Subject::new(Precision::Exact), vulkan()) else {
        return;
    };
    let kernels = subject.kernels(gpu);
    assert!(kernels.len() > 12, "{kernels:?}");
    for kernel in kernels {
        let (logits, name) = subject.with_fault(vulkan().unwrap(), Fault::Refused(kernel));
        assert_exact(&logits);
        assert!(name.contains(", with "), "{name}");
    }
}

#[test]
fn a_kernel_that_compiles_and_is_wrong_is_found_and_replaced() {
    let subject = Subject::new(Precision::Exact);
    let faults = [
        ("embed", "Embed"),
        ("hyper collapse", "HyperConnect"),
        ("compress 4:1 x128", "Compress"),
        ("attention join", "SparseAttention"),
        ("pick", "Pick"),
    ];
    for (kernel, operation) in faults {
        let Some(gpu) = vulkan() else { return };
        let (logits, name) = subject.with_fault(gpu, Fault::Idle(kernel.into()));
        assert_exact(&logits);
        assert!(
            name.contains(operation) && name.contains("on the CPU"),
            "{name}"
        );
    }
}

#[test]
fn sound_kernels_pass_at_the_default_precision_and_are_then_trusted() {
    let subject = Subject::new(Precision::Fast);
    for open in [vulkan, rorqual_emulator::gpu] {
        let Some(mut gpu) = open() else { continue };
        let unchecked = subject.logits(&mut gpu);
        let mut anew = rorqual::with_fallback(gpu, Some(1)).checking_anew();
        assert!(subject.logits(&mut anew) == unchecked && anew.warnings().is_empty());

        subject.start(&mut rorqual::with_fallback(open().unwrap(), Some(1)));
        subject.start(&mut Fallback::new(open().unwrap(), |_| {
            panic!("it checks again")
        }));
    }
}

#[test]
fn other_families_drafters_and_draws_raise_no_false_alarm() {
    let shape = Shape {
        phase: Phase::Decode,
        rows: 2,
        context: 2 * PAGE_TOKENS,
    };
    let drawing = Picking::Draw {
        allowed: true,
        adjustments: true,
        report: true,
    };
    for tiny in [Tiny::V41, Tiny::V32, Tiny::Qwen3Moe] {
        let (folder, Some(gpu)) = (Folder::new(tiny), rorqual_emulator::gpu()) else {
            return;
        };
        let checkpoint = Checkpoint::open(folder.model().as_ref()).unwrap();
        let mut model = Model::load(&checkpoint, Precision::Fast).unwrap();
        if let Some(drafter) = checkpoint.drafter(None).unwrap() {
            model = model.with_drafter(&drafter).unwrap();
        }
        let steps = match model.drafting() {
            Some(Drafting::Block { .. }) => &[DraftStep::Block, DraftStep::Next][..],
            Some(Drafting::Chain) => &[DraftStep::Next],
            None => &[],
        };
        let drafts = steps
            .iter()
            .map(|&step| model.draft_plan(shape, step, drawing));
        let plans = drafts.chain([model.plan(shape, Logits::All, drawing)]);

        let mut backend = rorqual::with_fallback(gpu, Some(1)).checking_anew();
        let inventory = model.inventory(shape.context);
        backend.load(&inventory, CAPACITY, &|_| {}).unwrap();
        backend.foresee(&mut plans.map(|it| it.plan)).unwrap();
        assert_eq!(backend.warnings(), [""; 0], "{tiny:?}");
    }
}

#[test]
fn a_kernel_may_fail_on_a_card_that_holds_only_a_part() {
    if vulkan().is_none() {
        return;
    }
    let Subject { model, _folder, .. } = Subject::new(Precision::Exact);
    let tokens = &TINY.tokens()[..DECODED];
    for (kernel, residence) in [("expert", Residence::Paged), ("route", Residence::Hosted)] {
        let backend = rorqual::with_fallback(vulkan().unwrap(), Some(1));
        let backend = backend.with_fault(Fault::Refused(kernel.into()));
        let mut demand = Demand {
            context: Some(tokens.len()),
            ..Demand::default()
        };
        let whole = Fit::find(&model, &backend, &demand).unwrap();
        demand.memory = Some(match residence {
            Residence::Paged => whole.total() - whole.experts / 2,
            _ => whole.total() - whole.weights / 2,
        });
        // With no host to count on, experts come from disk.
        demand.host_memory = (residence == Residence::Hosted).then_some(1 << 30);
        let fit = Fit::find(&model, &backend, &demand).unwrap();
        assert_eq!(fit.residence(), residence);

        let mut engine = Engine::new(model.clone(), Box::new(backend), fit).without_foresight();
        let sequence = engine.open().unwrap();
        let mut output = engine.decode(&[(sequence, tokens)]).unwrap();
        TINY.assert_start_matches(output.logits(0).unwrap());
        assert!(
            engine.device().contains("on the CPU"),
            "{}",
            engine.device()
        );
    }
}

#[test]
fn a_plan_that_was_not_foreseen_leaves_a_sequence_as_it_was() {
    let (subject, Some(gpu)) = (Subject::new(Precision::Exact), vulkan()) else {
        return;
    };
    let fault = Fault::Refused("expert".into());
    let backend = rorqual::with_fallback(gpu, Some(1)).checking_anew();
    let (mut backend, tokens, mut logits) = (backend.with_fault(fault), TINY.tokens(), Vec::new());
    subject.load(&mut backend);
    for (plan, rows) in subject.plans.iter().zip([0..40, 40..41]) {
        let prepared = backend.prepare(plan.plan.clone()).unwrap();
        let step = span(&tokens[rows.clone()], rows.start);
        backend.run(prepared, &step).unwrap();
        logits.extend(
            backend
                .read(prepared, plan.logits.unwrap(), rows.len())
                .unwrap(),
        );
    }
    assert!(TINY.errors(&logits).iter().all(|&error| error < 1e-4));
    assert!(backend.name().contains("Experts"));
}
