//! The sizes that each operation's buffers, weights and caches must share.

use super::{Verdict, equal, multiple};
use crate::scalar::COEFFICIENTS;
use crate::{
    Attention, Buffer, Cache, CacheFormat, Choice, Compress, Embed, Experts, HyperConnect, Matrix,
    Norm, Op, Pairing, Project, Retention, RmsNorm, Rope, Route, STREAMS, Select, SparseAttention,
    SwiGlu, WIDTH_UNIT,
};

pub(super) fn check(op: &Op) -> Verdict {
    match op {
        Op::Embed(op) => embed(op),
        Op::Norm(op) => norm(op),
        Op::HyperConnect(op) => hyper_connect(op),
        Op::Project(op) => project(op),
        Op::FeedForward(op) => swiglu(&op.network, 1, op.input, op.output),
        Op::Route(op) => route(op),
        Op::Experts(op) => experts(op),
        Op::Attention(op) => attention(op),
        Op::Compress(op) => compress(op),
        Op::Select(op) => select(op),
        Op::SparseAttention(op) => sparse_attention(op),
        Op::LastRow(op) => wide("output", op.output, op.input.width),
        Op::Pick(_) => Ok(()),
    }
}

fn wide(name: &str, buffer: Buffer, width: usize) -> Verdict {
    equal(&format!("the width of `{name}`"), buffer.width, width)
}

fn shaped(matrix: &Matrix, expected: [usize; 3]) -> Verdict {
    let shape = [matrix.stack.len(), matrix.rows, matrix.columns];
    require!(
        shape == expected,
        "{} is {shape:?} instead of {expected:?}",
        matrix.name
    );
    Ok(())
}

fn rms_norm(norm: &RmsNorm, width: usize) -> Verdict {
    multiple("a norm's width", width, WIDTH_UNIT)?;
    equal("the length of a norm's weights", norm.weight.len(), width)
}

fn neighbour_rope(rope: &Rope, head_width: usize) -> Verdict {
    let rotary = 2 * rope.frequencies.len();
    multiple("the rotary width", rotary, WIDTH_UNIT)?;
    require!(
        rotary <= head_width,
        "the rotary width is {rotary}, in a head of {head_width}"
    );
    require!(
        rope.pairing == Pairing::Neighbours,
        "its rope must pair neighbours"
    );
    Ok(())
}

fn compressed_rows(cache: &Cache, hadamard: bool) -> Verdict {
    require!(
        matches!(cache.retention, Retention::Paged { .. }),
        "{cache:?} is not paged"
    );
    require!(
        !hadamard || cache.width.is_power_of_two(),
        "no Hadamard matrix is {} wide",
        cache.width
    );
    Ok(())
}

fn embed(op: &Embed) -> Verdict {
    shaped(&op.table, [1, op.table.rows, op.table.columns])?;
    multiple("the width of `output`", op.output.width, op.table.columns)
}

fn norm(op: &Norm) -> Verdict {
    let width = op.input.width;
    if let Some(addend) = &op.addend {
        wide("branch", addend.branch, width)?;
        wide("sum", addend.sum, width)?;
    }
    rms_norm(&op.norm, width)?;
    wide("output", op.output, width)
}

fn hyper_connect(op: &HyperConnect) -> Verdict {
    let width = op.output.width;
    rms_norm(&op.norm, width)?;
    wide("streams", op.streams, STREAMS * width)?;
    if let Some(fold) = &op.fold {
        wide("fold.branch", fold.branch, width)?;
        wide("fold.coefficients", fold.coefficients, COEFFICIENTS)?;
        wide("fold.streams", fold.streams, STREAMS * width)?;
    }
    let mut mixes = STREAMS;
    if let Some(coefficients) = op.coefficients {
        wide("coefficients", coefficients, COEFFICIENTS)?;
        require!(op.sinkhorn_rounds > 0, "it has no Sinkhorn rounds");
        mixes += COEFFICIENTS;
    }
    equal("the length of `base`", op.base.len(), mixes)?;
    let weights = mixes * op.streams.width;
    equal("the length of `mixer`", op.mixer.len(), weights)
}

fn project(op: &Project) -> Verdict {
    let Some((last, others)) = op.matrices.split_last() else {
        return Err("it has no matrices".into());
    };
    multiple("the width of `input`", op.input.width, op.groups)?;
    if op.groups > 1 {
        equal("the number of grouped matrices", op.matrices.len(), 1)?;
        multiple("the number of rows", last.rows, op.groups * WIDTH_UNIT)?;
    }
    for matrix in others {
        let what = format!("the number of rows of {}", matrix.name);
        multiple(&what, matrix.rows, WIDTH_UNIT)?;
    }
    for matrix in &op.matrices {
        shaped(matrix, [1, matrix.rows, op.input.width / op.groups])?;
    }
    let rows = op.matrices.iter().map(|matrix| matrix.rows).sum();
    wide("output", op.output, rows)
}

fn swiglu(network: &SwiGlu, stack: usize, input: Buffer, output: Buffer) -> Verdict {
    let hidden = network.down.columns;
    shaped(&network.gate, [stack, hidden, input.width])?;
    shaped(&network.up, [stack, hidden, input.width])?;
    shaped(&network.down, [stack, output.width, hidden])?;
    let limit = network.limit;
    require!(
        limit.is_sign_positive() && !limit.is_nan(),
        "its limit is {limit}"
    );
    Ok(())
}

fn route(op: &Route) -> Verdict {
    let (experts, chosen) = (op.logits.width, op.experts.width);
    require!(
        chosen <= experts,
        "it chooses {chosen} of {experts} experts"
    );
    wide("weights", op.weights, chosen)?;
    match &op.choice {
        Choice::Best { bias: None } => Ok(()),
        Choice::Best { bias: Some(bias) } => equal("the length of `bias`", bias.len(), experts),
        Choice::ByToken { table } => multiple("the length of `table`", table.len(), chosen),
    }
}

fn experts(op: &Experts) -> Verdict {
    wide("weights", op.weights, op.experts.width)?;
    if let Some(shared) = op.shared {
        wide("shared", shared, op.output.width)?;
    }
    let stack = op.networks.gate.stack.len();
    swiglu(&op.networks, stack, op.input, op.output)
}

fn attention(op: &Attention) -> Verdict {
    multiple("the width of a head", op.head_width, WIDTH_UNIT)?;
    let rotary = 2 * op.rope.frequencies.len();
    equal("the rotary width", rotary, op.head_width)?;
    multiple("the width of `keys`", op.keys.width, op.head_width)?;
    multiple("the width of `queries`", op.queries.width, op.keys.width)?;
    wide("values", op.values, op.keys.width)?;
    wide("output", op.output, op.queries.width)?;
    let cache = &*op.cache;
    require!(
        cache.retention == Retention::Paged { ratio: 1 }
            && matches!(cache.format, CacheFormat::F32 | CacheFormat::F16),
        "{cache:?} is not paged with ratio 1 in F32 or F16"
    );
    equal("the width of `cache`", cache.width, 2 * op.keys.width)
}

fn compress(op: &Compress) -> Verdict {
    let (width, ratio, channels) = (op.rows.width, op.rows.ratio(), op.values.width);
    compressed_rows(&op.rows, op.hadamard)?;
    require!(
        [width, 2 * width].contains(&channels),
        "it pools {channels} channels into {width}"
    );
    wide("gates", op.gates, channels)?;
    let biases = op.position_bias.len();
    equal("the length of `position_bias`", biases, ratio * channels)?;
    rms_norm(&op.norm, width)?;
    neighbour_rope(&op.rope, width)?;
    let pending = Cache {
        retention: Retention::Ring {
            history: ratio * channels / width,
        },
        format: CacheFormat::F32,
        width: 2 * channels,
    };
    require!(
        *op.pending == pending,
        "`pending` is {:?} instead of {pending:?}",
        op.pending
    );
    Ok(())
}

fn select(op: &Select) -> Verdict {
    compressed_rows(&op.keys, op.hadamard)?;
    neighbour_rope(&op.rope, op.keys.width)?;
    wide("queries", op.queries, op.head_weights.width * op.keys.width)
}

fn sparse_attention(op: &SparseAttention) -> Verdict {
    let (window, width) = (&*op.window, op.window.width);
    require!(
        matches!(window.retention, Retention::Ring { .. }),
        "{window:?} is not a ring"
    );
    wide("key", op.key, width)?;
    wide("queries", op.queries, op.sinks.len() * width)?;
    wide("output", op.output, op.queries.width)?;
    rms_norm(&op.key_norm, width)?;
    neighbour_rope(&op.rope, width)?;
    if let Some(compressed) = &op.compressed {
        let rows = &*compressed.rows;
        compressed_rows(rows, false)?;
        require!(
            (rows.format, rows.width) == (window.format, width),
            "{rows:?} lacks the format and width of {window:?}"
        );
    }
    Ok(())
}
