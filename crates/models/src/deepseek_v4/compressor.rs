//! Pools each group of tokens into one cached row.

use std::sync::Arc;

use rorqual_checkpoint::Result;
use rorqual_ops::{
    Buffer, Cache, CacheFormat, Compress, Matrix, Plan, Retention, RmsNorm, Rope, Vector,
};

use crate::parts::Loader;

/// At this ratio groups overlap, and an indexer chooses among the rows.
pub const FINE_RATIO: usize = 4;

pub struct Compressor {
    pub value: Arc<Matrix>,
    pub gate: Arc<Matrix>,
    position_bias: Vector,
    norm: RmsNorm,
    pending: Arc<Cache>,
    pub rows: Arc<Cache>,
}

impl Compressor {
    pub fn plan(&self, plan: &mut Plan, [values, gates]: [Buffer; 2], rope: &Rope) {
        plan.push(Compress {
            values,
            gates,
            position_bias: self.position_bias.clone(),
            norm: self.norm.clone(),
            rope: rope.clone(),
            hadamard: self.hadamard(),
            pending: self.pending.clone(),
            rows: self.rows.clone(),
        });
    }

    /// The Hadamard matrix evens out a row before it is rounded to four bits. It cancels in the
    /// product with a query, so without that rounding it is left out.
    pub fn hadamard(&self) -> bool {
        self.rows.format == CacheFormat::Fp4
    }

    pub fn load(
        loader: Loader,
        owner: &str,
        ratio: usize,
        rounded: CacheFormat,
        width: usize,
    ) -> Result<Self> {
        let name = |part| format!("{owner}_compressor_{part}");
        let groups = if ratio == FINE_RATIO { 2 } else { 1 };
        let channels = groups * width;
        let pending = Retention::Ring {
            history: groups * ratio,
        };
        Ok(Self {
            value: loader.projection(&name("kv"), channels)?,
            gate: loader.projection(&name("gate"), channels)?,
            position_bias: loader.weights.vector(&name("ape"), &[ratio, channels])?,
            norm: loader.norm(&name("norm"), width)?,
            pending: loader.cache(pending, CacheFormat::F32, 2 * channels),
            rows: loader.cache(Retention::Paged { ratio }, rounded, width),
        })
    }
}
