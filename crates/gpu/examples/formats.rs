//! Times each format's decode products: `formats metal|cuda|vulkan[:apple] [PART_OF_A_NAME...]`.
//!
//! Each product waits for the one before it, as in a model, so launches count too. `small` is a
//! matrix of 8192x4096 and its transpose in turn, as V4's attention ends with, and `large` is V3.2's
//! of 7168x16384. `experts` is layers of 6 experts of 2048x4096, each with its route.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rorqual_gpu::Gpu;
use rorqual_ops::cases::random;
use rorqual_ops::{
    Backend, Buffer, Bytes, Capacity, Choice, Experts, Format, Matrix, Phase, Plan, Precision,
    Route, Scoring, Shape, Span, Stored, SwiGlu,
};

mod arguments;

/// Far more than any cache holds.
const BYTES: u64 = 600 << 20;
const WIDTH: usize = 4096;
const EXPERTS: usize = 6;

/// Lies as in a GGUF file: aligned, and with the entries end to end.
fn matrix(format: Format, [entries, rows, columns]: [usize; 3]) -> Arc<Matrix> {
    const SAMPLE_ROWS: usize = 128;
    let mut rng = fastrand::Rng::with_seed(1);
    let sample = random::matrix(&mut rng, format, [1, SAMPLE_ROWS, columns]);
    let Stored {
        values,
        scales,
        biases,
    } = &sample.stack[0];
    let arrays =
        [values, scales, biases].map(|part| Bytes::new(part.repeat(entries * rows / SAMPLE_ROWS)));
    let entry = |index| {
        let [values, scales, biases] = arrays.each_ref().map(|array| {
            let each = array.len() / entries;
            let part = array.slice(index * each..(index + 1) * each);
            part.expect("it is inside")
        });
        Stored {
            values,
            scales,
            biases,
        }
    };
    Arc::new(Matrix {
        name: format.to_string(),
        format,
        rows,
        columns,
        stack: (0..entries).map(entry).collect(),
    })
}

/// The device takes this for another matrix, and gives it memory of its own.
fn twin(matrix: &Matrix) -> Arc<Matrix> {
    Arc::new(Matrix {
        name: matrix.name.clone(),
        stack: matrix.stack.clone(),
        ..*matrix
    })
}

/// Gigabytes of weights a second, over as many layers as it takes to fill [`BYTES`].
fn rate(
    gpu: &mut Gpu,
    width: usize,
    layer: impl Fn(&mut Plan, Buffer) -> Buffer,
) -> rorqual_ops::Result<f64> {
    let shape = Shape {
        phase: Phase::Decode,
        rows: 1,
        context: 1,
    };
    let mut plan = Plan::new(shape, Precision::Fast);
    let input = plan.buffer(width);
    let mut last = input;
    while plan.weight_bytes_read(1) < BYTES {
        last = layer(&mut plan, last);
    }
    (plan.inputs, plan.outputs) = (vec![input], vec![last]);
    let bytes = plan.weight_bytes_read(1);
    let capacity = Capacity {
        sequences: 1,
        pages: 1,
    };
    gpu.load(&plan, capacity, &|_| {})?;
    let prepared = gpu.prepare(plan)?;
    let values = random::vector(&mut fastrand::Rng::with_seed(2), width, 0.0, 1.0);
    let span = Span {
        slot: 0,
        pages: &[0],
        position: 0,
        tokens: &[0],
    };
    // An idle card lowers its clock, and takes a while to raise it.
    let (began, mut shortest) = (Instant::now(), Duration::MAX);
    while began.elapsed() < Duration::from_millis(150) {
        gpu.write(prepared, input, &values)?;
        let step = Instant::now();
        gpu.run(prepared, &[span])?;
        shortest = shortest.min(step.elapsed());
    }
    Ok(bytes as f64 / shortest.as_secs_f64() / 1e9)
}

fn dense(gpu: &mut Gpu, format: Format, [short, long]: [usize; 2]) -> rorqual_ops::Result<f64> {
    let widening = matrix(format, [1, long, short]);
    let narrowing = matrix(format, [1, short, long]);
    rate(gpu, short, |plan, input| {
        let wide = plan.project(input, &[&twin(&widening)])[0];
        plan.project(wide, &[&twin(&narrowing)])[0]
    })
}

fn experts(gpu: &mut Gpu, format: Format) -> rorqual_ops::Result<f64> {
    let first = matrix(format, [EXPERTS, WIDTH / 2, WIDTH]);
    let down = matrix(format, [EXPERTS, WIDTH, WIDTH / 2]);
    rate(gpu, WIDTH, |plan, input| {
        let [experts, weights, output] = [EXPERTS, EXPERTS, WIDTH].map(|width| plan.buffer(width));
        plan.push(Route {
            logits: Buffer {
                width: EXPERTS,
                ..input
            },
            scoring: Scoring::Softmax,
            choice: Choice::Best { bias: None },
            scale: 1.0,
            experts,
            weights,
        });
        let networks = SwiGlu {
            gate: twin(&first),
            up: twin(&first),
            down: twin(&down),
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
        output
    })
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (mut gpu, wanted) = arguments::read()?;
    let copy_rate = gpu.bandwidth()? / 1e9;
    println!("{}: copies {copy_rate:.0} GB/s", gpu.name());
    println!(
        "{:<18} {:>7} {:>7} {:>7}",
        "GB/s", "small", "large", "experts"
    );
    for format in Format::ALL {
        let name = format.to_string();
        if wanted(&name.to_lowercase()) {
            let small = dense(&mut gpu, format, [WIDTH, 2 * WIDTH])?;
            let large = dense(&mut gpu, format, [7168, 16384])?;
            let experts = experts(&mut gpu, format)?;
            println!("{name:<18} {small:>7.0} {large:>7.0} {experts:>7.0}");
        }
    }
    Ok(())
}
