//! The vocabulary that models and back ends share.
//!
//! A model describes one step as a [`Plan`]: a list of [`Op`]s over buffers, weights and
//! caches. A [`Backend`] prepares a plan once and runs it for many [`Step`]s.

/// Returns the formatted message unless the rule holds.
macro_rules! require {
    ($rule:expr, $($message:tt)+) => {
        if !$rule {
            return Err(format!($($message)+));
        }
    };
}

mod backend;
mod cache;
pub mod cases;
mod check;
pub mod decode;
mod footprint;
mod format;
mod hosting;
mod op;
mod operands;
mod placement;
mod plan;
pub mod reference;
pub mod rounding;
pub mod sampling;
pub mod scalar;
pub mod scratch;
pub mod testing;
mod weights;

pub use backend::*;
pub use cache::*;
pub use format::*;
pub use hosting::dense_groups;
pub use op::*;
pub use operands::identity;
pub use placement::*;
pub use plan::*;
pub use weights::*;

/// Every matrix input, head and cache row is a multiple of this many values wide.
pub const WIDTH_UNIT: usize = 32;

/// The most rows that one sequence may have in a decode step.
pub const MAX_DECODE_ROWS: usize = 16;

/// Residual streams under hyper-connections.
pub const STREAMS: usize = 4;

/// What a hyper-connection finds for a row: a weight for the sublayer's result in each stream,
/// one for each stream in each other, and one for each stream in a sublayer's input.
pub const COEFFICIENTS: usize = STREAMS + STREAMS * STREAMS + STREAMS;

/// The most groups that a router may put its experts in.
pub const MAX_EXPERT_GROUPS: usize = 32;

/// Pads a list of selected keys. Like any id out of range, it selects nothing.
pub const NO_KEY: u32 = u32::MAX;
