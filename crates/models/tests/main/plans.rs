//! What plans hold, and what the reference operations make of them.

use std::collections::HashSet;
use std::sync::Arc;

use rorqual_models::{Logits, Model};
use rorqual_ops::reference::Reference;
use rorqual_ops::{Backend, CacheFormat, Capacity, Op, Phase, Plan, Precision, Shape, Span};
use rorqual_tiny::Tiny;
use serde_json::json;

use crate::{load, load_changed};

fn tiny_model(tiny: Tiny, precision: Precision) -> Model {
    load_changed(tiny, precision, |_, _| {}).unwrap()
}

fn prompt(rows: usize, context: usize) -> Shape {
    Shape {
        phase: Phase::Prompt,
        rows,
        context,
    }
}

/// Runs `chunks` of a prompt, each with a plan whose context just holds it.
fn run(model: &Model, chunks: &[(&[u32], Logits)]) -> Vec<f32> {
    let mut backend = Reference::default();
    let whole = model.plan(prompt(1, model.context()), Logits::All).plan;
    let capacity = Capacity {
        sequences: 1,
        pages: 2,
    };
    backend.load(&whole, capacity, &|_| {}).unwrap();
    let (mut position, mut all) = (0, Vec::new());
    for &(tokens, wanted) in chunks {
        let end = position + tokens.len();
        let built = model.plan(prompt(tokens.len(), end), wanted);
        let output = built.logits.map(|it| (it, built.plan.rows(it)));
        let plan = backend.prepare(built.plan).unwrap();
        let span = Span {
            slot: 0,
            pages: &[1, 0][..end.div_ceil(rorqual_ops::PAGE_TOKENS)],
            position,
            tokens,
        };
        assert!(!backend.run(plan, &[span]).unwrap().faults.contains(&true));
        if let Some((logits, rows)) = output {
            all.extend(backend.read(plan, logits, rows).unwrap());
        }
        position = end;
    }
    all
}

fn count(plan: &Plan, name: &str) -> usize {
    plan.ops.iter().filter(|op| op.name() == name).count()
}

#[test]
fn a_gguf_gives_the_logits_of_its_safetensors() {
    for tiny in Tiny::ALL {
        let (folder, tokens) = (tempfile::tempdir().unwrap(), tiny.tokens());
        let shards = tiny.gguf().write_split(&folder.path().join("tiny"), 3);
        let chunks = [(&*tokens, Logits::All)];
        let logits = run(&load(&shards[1], Precision::Exact).unwrap(), &chunks);
        tiny.assert_matches(&logits);
        // The decoder's rows are reordered, and so are its sums.
        if matches!(tiny, Tiny::Flash | Tiny::Pro) {
            assert!(logits == run(&tiny_model(tiny, Precision::Exact), &chunks));
        }
    }
}

#[test]
fn selection_starts_when_a_row_must_be_dropped() {
    let (model, tokens) = (tiny_model(Tiny::Pro, Precision::Exact), Tiny::Pro.tokens());
    // The 20th row of four tokens is one more than the model's `index_topk`.
    for (context, selections) in [(79, 0), (80, 1)] {
        let plan = model.plan(prompt(1, context), Logits::All).plan;
        assert_eq!(
            (count(&plan, "Select"), count(&plan, "Compress")),
            (selections, 5)
        );
    }
    let chunks = [&tokens[..79], &tokens[79..80], &tokens[80..]];
    Tiny::Pro.assert_matches(&run(&model, &chunks.map(|it| (it, Logits::All))));
}

#[test]
fn fewer_logits_change_no_result() {
    for tiny in [Tiny::Pro, Tiny::Granite] {
        let (model, tokens) = (tiny_model(tiny, Precision::Fast), tiny.tokens());
        let all = run(&model, &[(&tokens[..40], Logits::All)]);
        let chunks = [
            (&tokens[..23], Logits::None),
            (&tokens[23..40], Logits::Last),
        ];
        assert_eq!(run(&model, &chunks), all[39 * model.vocabulary()..]);
    }
}

#[test]
fn the_recorded_logits_depend_on_each_setting() {
    let changes = [
        ("/sliding_window", json!(28)),
        ("/index_topk", json!(20)),
        ("/swiglu_limit", json!(0)),
        ("/hc_sinkhorn_iters", json!(4)),
        ("/hc_eps", json!(1e-2)),
        ("/rope_scaling/beta_fast", json!(8)),
    ];
    for (key, value) in changes {
        let model = load_changed(Tiny::Pro, Precision::Exact, |config, _| {
            *config.pointer_mut(key).unwrap() = value;
        });
        let logits = run(&model.unwrap(), &[(&Tiny::Pro.tokens()[..90], Logits::All)]);
        let worst = Tiny::Pro.errors(&logits).into_iter().fold(0.0, f32::max);
        assert!(worst > 1e-3, "{key} moves them by only {worst}");
    }
}

#[test]
fn every_plan_is_valid_and_shares_the_weights_and_caches() {
    let addresses = |plan: &Plan| -> HashSet<usize> {
        let matrices = plan.matrices().into_iter().map(|it| Arc::as_ptr(it).addr());
        let caches = plan.caches().into_iter().map(|it| Arc::as_ptr(it).addr());
        let vectors = plan.vectors().into_iter().map(|it| Arc::as_ptr(it).addr());
        matrices.chain(caches).chain(vectors).collect()
    };
    for tiny in Tiny::ALL {
        let model = tiny_model(tiny, Precision::Fast);
        let whole = addresses(&model.plan(prompt(1, model.context()), Logits::All).plan);
        for logits in [Logits::All, Logits::Last, Logits::None] {
            let plan = model.plan(prompt(33, 40), logits).plan;
            plan.check().unwrap();
            assert!(addresses(&plan).is_subset(&whole));
            assert_eq!(count(&plan, "Pick"), usize::from(logits != Logits::None));
        }
    }
}

#[test]
fn only_the_fast_precision_rounds_caches() {
    let facts = |model: Model| {
        let plan = model.plan(prompt(1, model.context()), Logits::All).plan;
        let formats: HashSet<_> = plan.caches().iter().map(|cache| cache.format).collect();
        let hadamards = plan.ops.iter().filter(|op| match op {
            Op::Compress(op) => op.hadamard,
            Op::Select(op) => op.hadamard,
            _ => false,
        });
        (plan.precision, formats, hadamards.count())
    };
    use CacheFormat::{F16, F32, Fp4, Fp8};
    use Precision::{Exact, Fast};
    let rounded = HashSet::from([F32, Fp8 { tail: 32 }, Fp4]);
    let fast = tiny_model(Tiny::Pro, Fast);
    assert_eq!(facts(fast.clone()), (Fast, rounded.clone(), 2));
    assert_eq!(facts(fast.with_exact_arithmetic()), (Exact, rounded, 2));
    assert_eq!(
        facts(tiny_model(Tiny::Pro, Exact)),
        (Exact, [F32].into(), 0)
    );
    assert_eq!(
        facts(tiny_model(Tiny::Llama, Fast)),
        (Fast, [F16].into(), 0)
    );
}
