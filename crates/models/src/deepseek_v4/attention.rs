//! Attention over a window of recent tokens and, in most layers, over compressed rows: all of
//! them at ratio 128, and those that the indexer scores best at ratio 4.

use std::sync::Arc;

use rorqual_checkpoint::{Result, V4Settings};
use rorqual_ops::{
    Buffer, Cache, CacheFormat, Compressed, Matrix, Plan, Project, Retention, RmsNorm, Rope,
    Select, SparseAttention, Vector,
};

use super::compressor::{Compressor, FINE_RATIO};
use crate::parts::{self, Loader};

pub struct Attention {
    query_down: Arc<Matrix>,
    query_norm: RmsNorm,
    query_up: Arc<Matrix>,
    key: Arc<Matrix>,
    key_norm: RmsNorm,
    sinks: Vector,
    rope: Rope,
    window: Arc<Cache>,
    compressor: Option<Compressor>,
    indexer: Option<Indexer>,
    output_groups: usize,
    output_down: Arc<Matrix>,
    output_up: Arc<Matrix>,
}

struct Indexer {
    /// Makes the keys that the indexer scores.
    compressor: Compressor,
    query_up: Arc<Matrix>,
    /// Their constant factor is left out, as it does not change the order of the scores.
    head_weights: Arc<Matrix>,
    top_k: usize,
}

impl Attention {
    pub fn plan(&self, plan: &mut Plan, x: Buffer) -> Buffer {
        let index_keys = self.indexer.iter().map(|indexer| &indexer.compressor);
        let compressors: Vec<_> = self.compressor.iter().chain(index_keys).collect();
        // While every row would be chosen there is nothing to score, but keys are still made.
        let visible = plan.shape.context / FINE_RATIO;
        let indexer = self.indexer.as_ref().filter(|it| visible > it.top_k);

        // All that reads `x` is one product, and so is all that reads the latent query.
        let mut matrices = vec![&self.query_down, &self.key];
        matrices.extend(compressors.iter().flat_map(|it| [&it.value, &it.gate]));
        matrices.extend(indexer.map(|indexer| &indexer.head_weights));
        let from_x = plan.project(x, &matrices);
        let (latent, key) = (from_x[0], from_x[1]);
        let (pooled, head_weights) = from_x[2..].as_chunks();

        for (compressor, &inputs) in compressors.iter().zip(pooled) {
            compressor.plan(plan, inputs, &self.rope);
        }

        let latent = parts::norm(plan, latent, None, &self.query_norm);
        let mut matrices = vec![&self.query_up];
        matrices.extend(indexer.map(|indexer| &indexer.query_up));
        let queries = plan.project(latent, &matrices);
        let selected = indexer.map(|it| it.select(plan, queries[1], head_weights[0], &self.rope));

        let heads = plan.buffer(self.query_up.rows);
        plan.push(SparseAttention {
            queries: queries[0],
            key,
            key_norm: self.key_norm.clone(),
            rope: self.rope.clone(),
            sinks: self.sinks.clone(),
            window: self.window.clone(),
            compressed: self.compressor.as_ref().map(|compressor| Compressed {
                rows: compressor.rows.clone(),
                selected,
            }),
            output: heads,
        });

        let groups = plan.buffer(self.output_down.rows);
        plan.push(Project {
            input: heads,
            matrices: vec![self.output_down.clone()],
            groups: self.output_groups,
            output: groups,
        });
        parts::project(plan, groups, &self.output_up)
    }

    pub fn load(loader: Loader, v4: &V4Settings, ratio: usize, rope: &Rope) -> Result<Self> {
        let (weights, heads, width) = (loader.weights, loader.settings.heads, v4.head_width);
        let group_width = heads / v4.output_groups * width;
        let group_outputs = v4.output_groups * v4.output_rank;
        let rounded = CacheFormat::Fp8 {
            tail: v4.window_rope.width,
        };
        let compressor = || Compressor::load(loader, "attn", ratio, rounded, width);
        let indexer = || Indexer::load(loader, v4);
        Ok(Self {
            query_down: loader.projection("attn_q_a", v4.query_rank)?,
            query_norm: loader.norm("attn_q_a_norm", v4.query_rank)?,
            query_up: weights.matrix("attn_q_b", heads * width, v4.query_rank)?,
            key: loader.projection("attn_kv", width)?,
            key_norm: loader.norm("attn_kv_a_norm", width)?,
            sinks: weights.vector("attn_sinks", &[heads])?,
            rope: rope.clone(),
            window: loader.cache(Retention::Ring { history: v4.window }, rounded, width),
            compressor: (ratio > 0).then(compressor).transpose()?,
            indexer: (ratio == FINE_RATIO).then(indexer).transpose()?,
            output_groups: v4.output_groups,
            output_down: weights.matrix("attn_output_a", group_outputs, group_width)?,
            output_up: weights.matrix("attn_output_b", loader.settings.hidden, group_outputs)?,
        })
    }
}

impl Indexer {
    fn select(
        &self,
        plan: &mut Plan,
        queries: Buffer,
        head_weights: Buffer,
        rope: &Rope,
    ) -> Buffer {
        let output = plan.buffer(self.top_k);
        plan.push(Select {
            queries,
            head_weights,
            rope: rope.clone(),
            hadamard: self.compressor.hadamard(),
            keys: self.compressor.rows.clone(),
            output,
        });
        output
    }

    fn load(loader: Loader, v4: &V4Settings) -> Result<Self> {
        let (heads, width) = (v4.indexer.heads, v4.indexer.head_width);
        let weights = loader.weights;
        Ok(Self {
            compressor: Compressor::load(loader, "indexer", FINE_RATIO, CacheFormat::Fp4, width)?,
            query_up: weights.matrix("indexer.attn_q_b", heads * width, v4.query_rank)?,
            head_weights: loader.projection("indexer.proj", heads)?,
            top_k: v4.indexer.top_k,
        })
    }
}
