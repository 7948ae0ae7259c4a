//! The operations. Each is about the size of a sentence in a model's paper.
//!
//! An operation works on each row of the step; `t` is that row's position. A value that is not
//! finite either reaches the output as such or sets the row's fault flag: no clamp, ReLU,
//! rounding or selection may hide it.

use std::sync::Arc;

use crate::{Buffer, Cache, Matrix, Vector};

/// `weight * x / sqrt(mean(x²) + epsilon)`.
#[derive(Clone, Debug)]
pub struct RmsNorm {
    pub weight: Vector,
    pub epsilon: f32,
}

/// Which values of a head turn together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pairing {
    /// Values `2k` and `2k + 1` of the rotary part.
    Neighbours,
    /// Values `k` and `k + half` of the rotary part.
    Halves,
    /// As [`Pairing::Halves`], but the rotary part begins the head.
    LeadingHalves,
}

/// Turns the rotary part of a head: its last `2 * frequencies.len()` values, a multiple of 32.
/// Pair `k` turns by the f32 product of the position and `frequencies[k]`.
#[derive(Clone, Debug)]
pub struct Rope {
    pub frequencies: Vector,
    pub pairing: Pairing,
}

/// `output = scale * table[token]`, repeated as often as fills `output`.
#[derive(Clone, Debug)]
pub struct Embed {
    pub table: Arc<Matrix>,
    pub scale: f32,
    pub output: Buffer,
}

/// A sublayer's result on its way into a single residual stream.
#[derive(Clone, Debug)]
pub struct Addend {
    pub branch: Buffer,
    pub scale: f32,
    /// Receives `input + scale * branch`.
    pub sum: Buffer,
}

/// `output = norm(input)`, or the norm of the sum if there is an addend.
#[derive(Clone, Debug)]
pub struct Norm {
    pub input: Buffer,
    pub addend: Option<Addend>,
    pub norm: RmsNorm,
    pub output: Buffer,
}

/// A sublayer's result on its way into the hyper-connected streams `X`.
#[derive(Clone, Debug)]
pub struct Fold {
    pub branch: Buffer,
    /// From the [`HyperConnect`] before that sublayer.
    pub coefficients: Buffer,
    /// Receives `X'[j] = post[j] * branch + sum over i of C[i][j] * X[i]`.
    pub streams: Buffer,
}

/// Finds the weights of a hyper-connection from the streams `X`:
///
/// ```text
/// m       = matrix · rms(X)          over all four streams, with the epsilon of the norm
/// pre[i]  = sigmoid(m[i] * scale[0] + base[i]) + epsilon
/// post[j] = 2 * sigmoid(m[4 + j] * scale[1] + base[4 + j])
/// C[i][j] = softmax over j of (m[8 + 4i + j] * scale[2] + base[8 + 4i + j]), + epsilon
/// ```
///
/// `C` is then divided by its sums over `i`, and `sinkhorn_rounds - 1` times by its sums over
/// `j` and then over `i`, with `epsilon` added to each sum. All of this is f32 at any precision.
#[derive(Clone, Debug)]
pub struct Mixer {
    /// 24 rows, or 4 if there are no `coefficients`. Widened at load, row-major.
    pub matrix: Vector,
    pub base: Vector,
    pub scale: [f32; 3],
    pub epsilon: f32,
    pub sinkhorn_rounds: usize,
    /// Receives `post`, `C` and then `pre`: [`crate::COEFFICIENTS`] values. A head has none.
    pub coefficients: Option<Buffer>,
}

/// The `pre` by which a [`HyperConnect`] weighs the streams.
#[derive(Clone, Copy, Debug)]
pub enum Weighting {
    /// That of its own mixer.
    Own,
    /// `(1, 0, 0, 0)`.
    First,
    /// That in the coefficients of an earlier mixer.
    Carried(Buffer),
}

/// Folds the last sublayer into the four streams, then mixes them into the next one's input:
/// `output = norm(sum over i of pre[i] * X[i])`.
#[derive(Clone, Debug)]
pub struct HyperConnect {
    pub streams: Buffer,
    pub fold: Option<Fold>,
    /// Absent only before a head that carries its weights.
    pub mixer: Option<Mixer>,
    pub weighting: Weighting,
    pub norm: RmsNorm,
    pub output: Buffer,
}

/// Adds what a table of n-grams recalls to each of the four streams `X`, after any fold:
///
/// ```text
/// a[i]      = sum of (rms(X[i]) * rms(key[i]) * gate[i]) / sqrt(a stream's width)
/// output[i] = X[i] + sigmoid(sign(a[i]) * sqrt(max(|a[i]|, 1e-6))) * value
/// ```
#[derive(Clone, Debug)]
pub struct Engram {
    pub streams: Buffer,
    pub fold: Option<Fold>,
    /// A key for each stream, and then the value.
    pub recalled: Buffer,
    /// As wide as the streams.
    pub gate: Vector,
    pub epsilon: f32,
    pub output: Buffer,
}

/// Lays `parts` end to end. Each is `scale` times the sum, in order, of one to four buffers of
/// one width, a multiple of 32.
#[derive(Clone, Debug)]
pub struct Join {
    pub parts: Vec<Vec<Buffer>>,
    pub scale: f32,
    pub output: Buffer,
}

/// Multiplies one input by several matrices, and joins the results in `output`. Every matrix
/// but the last has a multiple of 32 rows.
///
/// With `groups` above 1 there is one matrix: its rows and the input are each cut into that many
/// runs, of multiples of 32, and a run of rows sees only its own run of the input: the start of
/// it, if the matrix is narrower.
#[derive(Clone, Debug)]
pub struct Project {
    pub input: Buffer,
    pub matrices: Vec<Arc<Matrix>>,
    pub groups: usize,
    pub output: Buffer,
}

/// `down · (silu(min(gate · x, limit)) * clamp(up · x, -limit, limit))`.
#[derive(Clone, Debug)]
pub struct SwiGlu {
    pub gate: Arc<Matrix>,
    pub up: Arc<Matrix>,
    pub down: Arc<Matrix>,
    /// Infinite for a model without clamps.
    pub limit: f32,
}

/// A dense feed-forward network, or a shared expert.
#[derive(Clone, Debug)]
pub struct FeedForward {
    pub input: Buffer,
    pub network: SwiGlu,
    pub output: Buffer,
}

/// Turns a router's logit `z` into a score.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scoring {
    /// `sqrt(softplus(z))`.
    SqrtSoftplus,
    /// `exp(z - the row's largest z)`.
    Softmax,
    Sigmoid,
}

#[derive(Clone, Debug)]
pub enum Choice {
    /// The largest scores, after adding `bias` if there is one. Ties go to the lower id.
    Best { bias: Option<Vector> },
    /// As [`Choice::Best`], but only within the best `kept` of `groups` equal runs of experts. A
    /// group scores the sum of its two largest biased scores, and ties go to the lower group.
    InGroups {
        bias: Vector,
        groups: usize,
        kept: usize,
    },
    /// A row of expert ids for each token. An id out of range is a fault.
    ByToken { table: Arc<[u32]> },
}

/// Chooses `experts.width` experts, listed in ascending order (an id may repeat), and weighs
/// each by `scale * score / (sum of the chosen scores + 1e-20)`. Even a faulted row gets ids in
/// range.
#[derive(Clone, Debug)]
pub struct Route {
    pub logits: Buffer,
    pub scoring: Scoring,
    pub choice: Choice,
    pub scale: f32,
    /// u32 values.
    pub experts: Buffer,
    pub weights: Buffer,
}

/// The experts that the next layer is likely to choose. It changes no result.
#[derive(Clone, Debug)]
pub struct Forecast {
    /// u32 values, which may be out of range.
    pub experts: Buffer,
    /// The next layer's.
    pub networks: SwiGlu,
}

/// The weighted sum of the routed experts in the order listed, then plus `shared`.
#[derive(Clone, Debug)]
pub struct Experts {
    pub input: Buffer,
    /// From a [`Route`].
    pub experts: Buffer,
    pub weights: Buffer,
    pub networks: SwiGlu,
    pub shared: Option<Buffer>,
    /// Added by [`crate::Plan::placed`].
    pub forecast: Option<Forecast>,
    pub output: Buffer,
}

/// Causal grouped-query attention. Queries and keys get their bias, are normed head by head, and
/// are turned by `rope`, which spans the whole head. A token's own key and value count as the cache rounds them.
#[derive(Clone, Debug)]
pub struct Attention {
    pub queries: Buffer,
    pub keys: Buffer,
    pub values: Buffer,
    /// For the queries, keys and values.
    pub biases: Option<[Vector; 3]>,
    /// For a head of the queries, and of the keys.
    pub norms: Option<[RmsNorm; 2]>,
    pub head_width: usize,
    pub rope: Rope,
    /// Multiplies each product of a query and a key.
    pub scale: f32,
    /// Paged with ratio 1, F32 or F16. A row holds a token's keys and then its values.
    pub cache: Arc<Cache>,
    pub output: Buffer,
}

/// Pools every `ratio` tokens into one row of `rows`, whose ratio and width `e` it takes.
///
/// The token that ends a group makes its row. For each channel, the tokens' `values` are averaged
/// under a softmax of `gates + position_bias[t % ratio]`. If `values` is `2e` wide, groups
/// overlap: the softmax covers channels `0..e` of the previous group, where there is one, and
/// channels `e..2e` of this one. The result is normed, turned to the group's first position,
/// optionally multiplied by the orthonormal Hadamard matrix, and stored.
#[derive(Clone, Debug)]
pub struct Compress {
    pub values: Buffer,
    pub gates: Buffer,
    /// `[ratio, values.width]`.
    pub position_bias: Vector,
    pub norm: RmsNorm,
    pub rope: Rope,
    /// Needs `e` to be a power of two.
    pub hadamard: bool,
    /// An F32 ring of `values` then `gates`, with the history of one softmax.
    pub pending: Arc<Cache>,
    pub rows: Arc<Cache>,
    /// Receives the normed row before it is turned, or zeros for a token that ends no group.
    pub latent: Option<Buffer>,
}

/// The norm of a [`Store`]. It covers as many values at the start of the row as it has weights.
#[derive(Clone, Debug)]
pub struct RowNorm {
    pub norm: RmsNorm,
    /// Makes it a layer norm: the mean is removed first, and this is added last.
    pub bias: Option<Vector>,
}

/// Norms a row, turns it, multiplies it by the Hadamard matrix, each if asked, and stores it.
///
/// In a paged cache only the token that ends a group stores, and the row is turned to the group's
/// first position. A ring gets the last rows of each span that it has room for.
#[derive(Clone, Debug)]
pub struct Store {
    pub input: Buffer,
    pub norm: Option<RowNorm>,
    pub rope: Option<Rope>,
    pub hadamard: bool,
    pub cache: Arc<Cache>,
}

/// Fetches the row of position `t - back`, or zeros if there is no such position.
#[derive(Clone, Debug)]
pub struct Recall {
    /// An F32 ring with a history of at least `back`.
    pub ring: Arc<Cache>,
    /// 0 or 1.
    pub back: usize,
    /// Stands in for the ring at the positions that the step itself holds.
    pub fresh: Option<Buffer>,
    pub output: Buffer,
}

/// The first of two levels of selection: blocks of `size` consecutive rows.
#[derive(Clone, Copy, Debug)]
pub struct Blocks {
    /// A power of two, at most 32.
    pub size: usize,
    /// u32 values, in ascending order and padded with [`crate::NO_KEY`].
    pub ids: Buffer,
}

/// Finds the `output.width` best of the rows `j < (t + 1) / ratio` of `keys`.
///
/// Each head's query is turned, optionally multiplied by the Hadamard matrix, and rounded as
/// `keys` rounds its rows. A row scores the sum over heads of `head_weights[h] * relu(q[h] · key)`.
/// Ties go to the lower id. The ids come in ascending order, padded with [`crate::NO_KEY`].
#[derive(Clone, Debug)]
pub struct Select {
    pub queries: Buffer,
    pub head_weights: Buffer,
    pub rope: Rope,
    pub hadamard: bool,
    pub keys: Arc<Cache>,
    /// Limits the choice to the rows of these blocks.
    pub within: Option<Blocks>,
    /// Receives the block of the last visible row and the best of the others, each scored by its
    /// best visible row. Ties go to the lower id. Never together with `within`.
    pub best_blocks: Option<Blocks>,
    /// u32 values.
    pub output: Buffer,
}

/// The paged rows that a [`SparseAttention`] or a [`LatentAttention`] sees.
#[derive(Clone, Debug)]
pub struct Compressed {
    /// As wide as any window's.
    pub rows: Arc<Cache>,
    /// Ids from a [`Select`]; one that is not below `(t + 1) / ratio` selects nothing. Without
    /// a selection, every row below that is seen.
    pub selected: Option<Buffer>,
}

/// DeepSeek-V4's attention, in which one row is the key and the value of all heads.
///
/// `key` is normed, turned and stored in `window`, of which position `t` sees the last `history`
/// rows, its own included, all as the cache rounds them. Each head's query is
/// turned. One softmax of `q · k / sqrt(width)`
/// covers the window, the compressed rows and the head's sink, which has no value. The result is
/// turned back by `t`.
#[derive(Clone, Debug)]
pub struct SparseAttention {
    pub queries: Buffer,
    pub key: Buffer,
    pub key_norm: RmsNorm,
    /// Whether a query is first divided by its root mean square, with the epsilon of `key_norm`.
    pub norm_queries: bool,
    /// For a drafter's block, in decode: each row of a span sees the `history` rows before the
    /// span and all of the span's own. There are then no compressed rows.
    pub whole_span: bool,
    /// Pairs neighbours, as does that of [`Compress`].
    pub rope: Rope,
    pub sinks: Vector,
    pub window: Arc<Cache>,
    pub compressed: Option<Compressed>,
    pub output: Buffer,
}

/// DeepSeek-V3.2's attention with its key and value matrices absorbed, over rows that a [`Store`]
/// has made of a latent and a rotary part.
///
/// A head's query is its run of `queries`, as wide as the latent, and then the turned rotary part
/// of its run of `rotary`. The values are the rows' latents. With nothing to see it gives zeros.
#[derive(Clone, Debug)]
pub struct LatentAttention {
    pub queries: Buffer,
    pub rotary: Buffer,
    pub heads: usize,
    /// Pairs neighbours.
    pub rope: Rope,
    /// Multiplies each product of a query and a row.
    pub scale: f32,
    /// Paged with ratio 1.
    pub rows: Compressed,
    pub output: Buffer,
}

/// Copies the step's last row into a buffer of one row. Only operations that need no position
/// may read it, and they then work on one row.
#[derive(Clone, Debug)]
pub struct LastRow {
    pub input: Buffer,
    pub output: Buffer,
}

/// How a [`Pick`] draws. All but `report` are written by the host, as [`crate::sampling`] lays
/// them out, with a row for each row of the logits.
#[derive(Clone, Copy, Debug)]
pub struct Draw {
    /// Each row's [`crate::sampling::Rule`].
    pub rules: Buffer,
    /// A bit for each token, set if it may be picked.
    pub allowed: Option<Buffer>,
    /// A word for each token: what is added to its logit, and whether it counts as repeated.
    pub adjustments: Option<Buffer>,
    /// Receives the log-probabilities of the pick and of the likeliest tokens.
    pub report: Option<Buffer>,
}

/// Puts a token for each row in [`crate::Outcome::picks`]: the first maximum, or a draw.
#[derive(Clone, Debug)]
pub struct Pick {
    pub logits: Buffer,
    pub draw: Option<Draw>,
}

macro_rules! operations {
    ($($name:ident),*) => {
        #[derive(Clone, Debug)]
        pub enum Op {
            $($name($name),)*
        }

        $(impl From<$name> for Op {
            fn from(op: $name) -> Self {
                Self::$name(op)
            }
        })*

        impl Op {
            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$name(_) => stringify!($name),)*
                }
            }
        }
    };
}

operations!(
    Embed,
    Norm,
    HyperConnect,
    Engram,
    Join,
    Project,
    FeedForward,
    Route,
    Experts,
    Attention,
    Compress,
    Store,
    Recall,
    Select,
    SparseAttention,
    LatentAttention,
    LastRow,
    Pick
);
