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
}

/// Turns the last `2 * frequencies.len()` values of a head, a multiple of 32. Pair `k` turns
/// by the f32 product of the position and `frequencies[k]`.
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

/// Folds the last sublayer into the four streams, then mixes them into the next one's input:
///
/// ```text
/// m       = mixer · rms(X)           over all four streams, with the epsilon of `norm`
/// pre[i]  = sigmoid(m[i] * scale[0] + base[i]) + epsilon
/// post[j] = 2 * sigmoid(m[4 + j] * scale[1] + base[4 + j])
/// C[i][j] = softmax over j of (m[8 + 4i + j] * scale[2] + base[8 + 4i + j]), + epsilon
/// output  = norm(sum over i of pre[i] * X[i])
/// ```
///
/// `C` is then divided by its sums over `i`, and `sinkhorn_rounds - 1` times by its sums over
/// `j` and then over `i`, with `epsilon` added to each sum. All of this is f32 at any precision.
#[derive(Clone, Debug)]
pub struct HyperConnect {
    pub streams: Buffer,
    pub fold: Option<Fold>,
    /// 24 rows, or 4 if there are no `coefficients`. Widened at load, row-major.
    pub mixer: Vector,
    pub base: Vector,
    pub scale: [f32; 3],
    pub epsilon: f32,
    pub sinkhorn_rounds: usize,
    pub norm: RmsNorm,
    /// Receives `post` and then `C`: 20 values. The model's head has none.
    pub coefficients: Option<Buffer>,
    pub output: Buffer,
}

/// Multiplies one input by several matrices, and joins the results in `output`. Every matrix
/// but the last has a multiple of 32 rows.
///
/// With `groups` above 1 there is one matrix: its rows and the input are each cut into that many
/// runs, of multiples of 32, and a run of rows sees only its own run of the input.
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
}

#[derive(Clone, Debug)]
pub enum Choice {
    /// The largest scores, after adding `bias` if there is one. Ties go to the lower id.
    Best { bias: Option<Vector> },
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

/// The weighted sum of the routed experts in the order listed, then plus `shared`.
#[derive(Clone, Debug)]
pub struct Experts {
    pub input: Buffer,
    /// From a [`Route`].
    pub experts: Buffer,
    pub weights: Buffer,
    pub networks: SwiGlu,
    pub shared: Option<Buffer>,
    pub output: Buffer,
}

/// Causal grouped-query attention. Queries and keys are turned by `rope`, which spans the whole
/// head. A token's own key and value count as the cache rounds them.
#[derive(Clone, Debug)]
pub struct Attention {
    pub queries: Buffer,
    pub keys: Buffer,
    pub values: Buffer,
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
    /// u32 values.
    pub output: Buffer,
}

/// The compressed rows that a [`SparseAttention`] sees.
#[derive(Clone, Debug)]
pub struct Compressed {
    /// In the format and width of the window.
    pub rows: Arc<Cache>,
    /// Ids from a [`Select`]; one that is not below `(t + 1) / ratio` selects nothing. Without
    /// a selection, every row below that is seen.
    pub selected: Option<Buffer>,
}

/// DeepSeek-V4's attention, in which one row is the key and the value of all heads.
///
/// `key` is normed, turned and stored in `window`, of which position `t` sees the last `history`
/// rows, its own included, all as the cache rounds them. Each head's query is divided by its root
/// mean square (with the epsilon of `key_norm`) and turned. One softmax of `q · k / sqrt(width)`
/// covers the window, the compressed rows and the head's sink, which has no value. The result is
/// turned back by `t`.
#[derive(Clone, Debug)]
pub struct SparseAttention {
    pub queries: Buffer,
    pub key: Buffer,
    pub key_norm: RmsNorm,
    /// Pairs neighbours, as do those of [`Compress`] and [`Select`].
    pub rope: Rope,
    pub sinks: Vector,
    pub window: Arc<Cache>,
    pub compressed: Option<Compressed>,
    pub output: Buffer,
}

/// Copies the step's last row into a buffer of one row. Only operations that need no position
/// may read it, and they then work on one row.
#[derive(Clone, Debug)]
pub struct LastRow {
    pub input: Buffer,
    pub output: Buffer,
}

/// Puts the index of each row's first maximum in [`crate::Outcome::picks`].
#[derive(Clone, Debug)]
pub struct Pick {
    pub logits: Buffer,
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
    Project,
    FeedForward,
    Route,
    Experts,
    Attention,
    Compress,
    Select,
    SparseAttention,
    LastRow,
    Pick
);
