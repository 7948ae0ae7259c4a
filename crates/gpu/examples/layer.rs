//! Uploads quantised weights, and runs an expert layer and sparse attention on whichever GPU is
//! here. It prints how far the result is from that of the f32 reference.

use std::sync::Arc;

use fastrand::Rng;
use rorqual_gpu::{Api, Fallback, Gpu, adapters};
use rorqual_ops::reference::Reference;
use rorqual_ops::{
    Backend, Bytes, Cache, CacheFormat, Capacity, Choice, Compressed, Experts, Format, Matrix,
    Pairing, Phase, Plan, Precision, Result, Retention, RmsNorm, Rope, Route, Scoring, Select,
    Shape, Span, SparseAttention, Store, Stored, SwiGlu,
};

const TOKENS: usize = 200;
const WIDTH: usize = 256;
const HEADS: usize = 4;
const HEAD: usize = 128;
const EXPERTS: usize = 8;

/// `count` matrices in GGUF's Q8_0: each block of 32 weights is an f16 scale and then 32 bytes.
/// For real weights, give [`Bytes::new`] a mapped file and slice that; a Mac then copies nothing.
fn q8_0(rng: &mut Rng, count: usize, rows: usize, columns: usize) -> Arc<Matrix> {
    const SCALE: u16 = 0x1400;
    let entry = |_| {
        let mut bytes = vec![0; rows * Format::Q8_0.row_bytes(columns)];
        for block in bytes.chunks_mut(34) {
            block[..2].copy_from_slice(&SCALE.to_le_bytes());
            rng.fill(&mut block[2..]);
        }
        Stored {
            values: Bytes::new(bytes),
            ..Stored::default()
        }
    };
    Arc::new(Matrix {
        name: "example".into(),
        format: Format::Q8_0,
        rows,
        columns,
        stack: (0..count).map(entry).collect(),
    })
}

fn plan(rng: &mut Rng) -> Plan {
    let shape = Shape {
        phase: Phase::Prompt,
        rows: TOKENS,
        context: TOKENS,
    };
    let mut plan = Plan::new(shape, Precision::Exact);
    let [input, experts, weights, mixed, selected, output] =
        [WIDTH, 2, 2, WIDTH, 16, HEADS * HEAD].map(|width| plan.buffer(width));
    (plan.inputs, plan.outputs) = (vec![input], vec![output]);

    // Each token goes to two of the experts.
    let logits = plan.project(input, &[&q8_0(rng, 1, EXPERTS, WIDTH)])[0];
    plan.push(Route {
        logits,
        scoring: Scoring::Softmax,
        choice: Choice::Best { bias: None },
        scale: 1.0,
        experts,
        weights,
    });
    let [gate, up, down] = [(); 3].map(|()| q8_0(rng, EXPERTS, WIDTH, WIDTH));
    let limit = f32::INFINITY;
    plan.push(Experts {
        input,
        experts,
        weights,
        networks: SwiGlu {
            gate,
            up,
            down,
            limit,
        },
        shared: None,
        forecast: None,
        output: mixed,
    });

    // It then attends to its last 32 tokens, and to the 16 of all tokens that score best.
    let matrices = [HEADS * HEAD, HEAD, HEADS].map(|rows| q8_0(rng, 1, rows, WIDTH));
    let projected = plan.project(mixed, &matrices.each_ref());
    let (queries, key, head_weights) = (projected[0], projected[1], projected[2]);
    let retentions = [
        Retention::Ring { history: 32 },
        Retention::Paged { ratio: 1 },
    ];
    let [window, rows] = retentions.map(|retention| {
        Arc::new(Cache {
            retention,
            format: CacheFormat::F32,
            width: HEAD,
        })
    });
    let rope = Rope {
        frequencies: (0..16).map(|pair| 0.5f32.powi(pair)).collect(),
        pairing: Pairing::Neighbours,
    };
    plan.push(Store {
        input: key,
        norm: None,
        rope: Some(rope.clone()),
        hadamard: false,
        cache: rows.clone(),
    });
    plan.push(Select {
        queries,
        head_weights,
        rope: rope.clone(),
        hadamard: false,
        keys: rows.clone(),
        within: None,
        best_blocks: None,
        output: selected,
    });
    let selected = Some(selected);
    plan.push(SparseAttention {
        queries,
        key,
        key_norm: RmsNorm {
            weight: [1.0; HEAD].into(),
            epsilon: 1e-6,
        },
        norm_queries: true,
        whole_span: false,
        rope,
        sinks: [0.0; HEADS].into(),
        window,
        compressed: Some(Compressed { rows, selected }),
        output,
    });
    plan
}

fn run(backend: &mut dyn Backend, plan: &Plan, input: &[f32]) -> Result<Vec<f32>> {
    let (sequences, pages) = (1, 1);
    backend.load(plan, Capacity { sequences, pages }, &|_| {})?;
    let prepared = backend.prepare(plan.clone())?;
    backend.write(prepared, plan.inputs[0], input)?;
    let prompt = Span {
        slot: 0,
        pages: &[0],
        position: 0,
        tokens: &[0; TOKENS],
    };
    backend.run(prepared, &[prompt])?;
    backend.read(prepared, plan.outputs[0], TOKENS)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut found = Api::ALL.into_iter().flat_map(adapters).flatten();
    let gpu = Gpu::open(&found.next().ok_or("there is no GPU")?)?;
    let mut backend = Fallback::new(gpu, |_| Ok(Box::new(Reference::default())));

    let mut rng = Rng::with_seed(1);
    let plan = plan(&mut rng);
    let input: Vec<f32> = (0..TOKENS * WIDTH).map(|_| 4.0 * rng.f32() - 2.0).collect();
    let got = run(&mut backend, &plan, &input)?;
    let wanted = run(&mut Reference::default(), &plan, &input)?;
    let gaps = got.iter().zip(wanted).map(|(a, b)| (a - b).abs());
    let gap = gaps.max_by(f32::total_cmp).unwrap_or_default();
    println!("{}: at most {gap:.1e} from the reference", backend.name());
    Ok(())
}
