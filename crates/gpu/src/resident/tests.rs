//! The cases give each tensor an odd address and an allocation of its own. These lay tensors out
//! as files do.

use rorqual_ops::cases::random;
use rorqual_ops::reference::Reference;
use rorqual_ops::{
    Backend, Buffer, Choice, Embed, Experts, Format, Phase, Precision, Route, Scoring, Shape, Span,
    Stored, SwiGlu, testing,
};

use super::*;
use crate::{Api, Gpu, adapters};

const WIDTH: usize = 256;
const TOKENS: [u32; 2] = [0, 2];

/// A random stack whose entries lie end to end, from `misalignment` bytes past a multiple of 16.
fn in_a_file(seed: u64, format: Format, shape: [usize; 3], misalignment: usize) -> Arc<Matrix> {
    let matrix = random::matrix(&mut fastrand::Rng::with_seed(seed), format, shape);
    let array = |part: fn(&Stored) -> &Bytes| {
        let parts: Vec<&[u8]> = matrix.stack.iter().map(|entry| &**part(entry)).collect();
        let (bytes, each) = (parts.concat(), parts[0].len());
        let mut file = vec![0; bytes.len() + 2 * WIDEST_LOAD];
        let start = file.as_ptr().align_offset(WIDEST_LOAD) + misalignment;
        file[start..][..bytes.len()].copy_from_slice(&bytes);
        let file = Bytes::new(file);
        move |entry: usize| file.slice(start + entry * each..start + (entry + 1) * each)
    };
    let values = array(|entry| &entry.values);
    let scales = array(|entry| &entry.scales);
    let biases = array(|entry| &entry.biases);
    let entry = |entry| Stored {
        values: values(entry).unwrap(),
        scales: scales(entry).unwrap(),
        biases: biases(entry).unwrap(),
    };
    Arc::new(Matrix {
        name: format!("{format} at {misalignment}"),
        stack: (0..shape[0]).map(entry).collect(),
        ..*matrix
    })
}

fn new_plan() -> Plan {
    let shape = Shape {
        phase: Phase::Decode,
        rows: TOKENS.len(),
        context: TOKENS.len(),
    };
    Plan::new(shape, Precision::Exact)
}

/// The first row and the last of a table.
fn embed(plan: &mut Plan, format: Format, misalignment: usize) -> Buffer {
    let output = plan.buffer(WIDTH);
    plan.push(Embed {
        table: in_a_file(0, format, [1, 3, WIDTH], misalignment),
        scale: 16.0,
        output,
    });
    output
}

fn outputs(backend: &mut dyn Backend, plan: &Plan) -> Vec<Vec<f32>> {
    let capacity = Capacity {
        sequences: 1,
        pages: 1,
    };
    backend.load(plan, capacity, &|_| {}).unwrap();
    let prepared = backend.prepare(plan.clone()).unwrap();
    let span = Span {
        slot: 0,
        pages: &[0],
        position: 0,
        tokens: &TOKENS,
    };
    backend.run(prepared, &[span]).unwrap();
    let read = |&output| backend.read(prepared, output, TOKENS.len()).unwrap();
    plan.outputs.iter().map(read).collect()
}

/// On every GPU, with each of the profiles that `adapt` gives it.
fn check(plan: &Plan, adapt: &[fn(Gpu) -> Gpu]) {
    let found = Api::ALL
        .map(|api| adapters(api).unwrap_or_default())
        .concat();
    if found.is_empty() {
        return testing::skip("there is no GPU");
    }
    let expected = outputs(&mut Reference::default(), plan);
    for (adapter, adapt) in found
        .iter()
        .flat_map(|it| adapt.iter().map(move |f| (it, f)))
    {
        let got = outputs(&mut adapt(Gpu::open(adapter).unwrap()), plan);
        for (index, (got, wanted)) in got.iter().zip(&expected).enumerate() {
            let peak = wanted.iter().fold(0.0f32, |peak, x| peak.max(x.abs()));
            let close = |(a, b): (&f32, &f32)| (a - b).abs() < 1e-5 * peak;
            let name = &adapter.name;
            assert!(
                got.iter().zip(wanted).all(close),
                "output {index} on {name}"
            );
        }
    }
}

#[test]
fn stored_tensors_are_read_at_every_alignment() {
    let mut plan = new_plan();
    let aligned = Format::ALL.map(|format| (format, 0));
    let affine = Format::affine(4, 64, rorqual_ops::Number::Bf16);
    let others = [Format::Bf16, Format::FP8_128_F32, Format::Fp4, affine];
    let others = others.map(|format| [2, 3, 4, 8].map(|misalignment| (format, misalignment)));
    for &(format, misalignment) in aligned.iter().chain(others.as_flattened()) {
        let output = embed(&mut plan, format, misalignment);
        plan.outputs.push(output);
    }
    check(&plan, &[Gpu::with_apple_profile]);
}

#[test]
fn a_stack_that_lies_end_to_end_needs_no_directory() {
    let mut plan = new_plan();
    let input = embed(&mut plan, Format::F32, 0);
    let [experts, weights, output] = [2, 2, WIDTH].map(|width| plan.buffer(width));
    plan.push(Route {
        logits: Buffer { width: 3, ..input },
        scoring: Scoring::Softmax,
        choice: Choice::Best { bias: None },
        scale: 1.0,
        experts,
        weights,
    });
    // Each expert's last row of FP8 tiles is cut short.
    let affine = Format::affine(3, 32, rorqual_ops::Number::F16);
    let networks = SwiGlu {
        gate: in_a_file(1, Format::FP8_128, [3, 160, WIDTH], 8),
        up: in_a_file(2, Format::Iq2Xxs, [3, 160, WIDTH], 0),
        down: in_a_file(3, affine, [3, WIDTH, 160], 1),
        limit: 10.0,
    };
    plan.push(Experts {
        input,
        experts,
        weights,
        networks,
        shared: None,
        forecast: None,
        output,
    });
    plan.outputs.push(output);
    let inventory = Inventory::of(&plan, Capacity::default(), Profile::APPLE, None);
    for matrix in plan.matrices() {
        assert!(inventory.matrix(matrix).unwrap().directory.is_none());
    }
    check(&plan, &[Gpu::with_apple_profile]);
}

#[test]
fn a_matrix_may_serve_several_projections_in_any_order() {
    let mut plan = new_plan();
    let input = embed(&mut plan, Format::F32, 0);
    let [a, b, c] = [1, 2, 3].map(|seed| in_a_file(seed, Format::FP8_128, [1, 160, WIDTH], 4));
    for matrices in [&[&a, &a, &b][..], &[&b], &[&b, &c, &a, &b]] {
        let outputs = plan.project(input, matrices);
        plan.outputs.extend(outputs);
    }
    assert_eq!(
        Inventory::of(&plan, Capacity::default(), Profile::APPLE, None).runs[1].len(),
        2
    );
    check(&plan, &[|gpu| gpu, Gpu::with_apple_profile]);
}
