//! The recorded logits are for exact precision, where index keys are neither turned by the Hadamard
//! matrix nor rounded. Tiny models are too chaotic to compare the two precisions by their logits.

use rorqual_models::Logits;
use rorqual_ops::reference::Reference;
use rorqual_ops::{Backend, Capacity, Op, PAGE_TOKENS, Precision, Span};
use rorqual_tiny::Tiny;

use crate::{prompt_plan, tiny_model};

const TOKENS: usize = 200;

/// What the first layer that selects keeps for each of the last tokens, and its count of keys.
fn first_selection(tiny: Tiny, precision: Precision) -> (Vec<Vec<u32>>, usize) {
    let model = tiny_model(tiny, precision);
    let mut plan = prompt_plan(&model, TOKENS, Logits::None);
    let selects = |(index, op): (usize, &Op)| match op {
        Op::Select(op) => Some((index, op.output, TOKENS * op.keys.rows_each() / PAGE_TOKENS)),
        _ => None,
    };
    let (index, ids, keys) = plan.ops.iter().enumerate().find_map(selects).unwrap();
    plan.ops.truncate(index + 1);
    plan.outputs = vec![ids];

    let (mut backend, tokens) = (Reference::default(), &tiny.tokens()[..TOKENS]);
    let capacity = Capacity {
        sequences: 1,
        pages: 1,
    };
    backend.load(&plan, capacity, &|_| {}).unwrap();
    let prepared = backend.prepare(plan.clone()).unwrap();
    let engram = model.engram_rows(&[(&[], tokens)]).unwrap();
    for (&input, rows) in plan.inputs.iter().zip(engram) {
        backend.write(prepared, input, &rows).unwrap();
    }
    let span = Span {
        slot: 0,
        pages: &[0],
        position: 0,
        tokens,
    };
    backend.run(prepared, &[span]).unwrap();
    let all = backend.read(prepared, ids, TOKENS).unwrap();
    let last = all.chunks(ids.width).skip(TOKENS - 32);
    let bits = |row: &[f32]| row.iter().map(|id| id.to_bits()).collect();
    (last.map(bits).collect(), keys)
}

#[test]
fn rounded_index_keys_select_mostly_the_same_rows() {
    for tiny in [Tiny::Flash, Tiny::V41, Tiny::V32] {
        let (exact, keys) = first_selection(tiny, Precision::Exact);
        let (fast, _) = first_selection(tiny, Precision::Fast);
        let shared = (exact.iter().zip(&fast))
            .map(|(exact, fast)| fast.iter().filter(|id| exact.contains(id)).count());
        let share = shared.sum::<usize>() as f32 / exact.concat().len() as f32;
        let by_chance = exact[0].len() as f32 / keys as f32;
        assert!(share > 0.75 && by_chance < 0.3, "{tiny:?}: {share}");
    }
}
