//! Settings of DeepSeek-V4.

use rorqual_ops::{Pairing, STREAMS};

use super::keys::{Keys, OneOrMany};
use super::{ExpertCounts, RopeScaling, RopeSettings, rope};
use crate::Result;

#[derive(Clone, Debug, PartialEq)]
pub struct V4Settings {
    pub layers: Vec<V4Layer>,
    pub head_width: usize,
    pub query_rank: usize,
    pub output_groups: usize,
    pub output_rank: usize,
    pub window: usize,
    /// For layers that only have a window.
    pub window_rope: RopeSettings,
    /// For layers that also compress.
    pub compressed_rope: RopeSettings,
    pub indexer: IndexerSettings,
    pub experts: ExpertCounts,
    pub expert_width: usize,
    pub routed_scale: f32,
    pub hyper_epsilon: f32,
    pub sinkhorn_rounds: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct V4Layer {
    /// Tokens in a compressed row: 4, 128, or 0 for no compression.
    pub ratio: usize,
    /// Whether the token's id chooses the experts.
    pub hash_routed: bool,
    /// The SwiGLU clamps. Infinite where there is none.
    pub expert_limit: f32,
    pub shared_limit: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IndexerSettings {
    pub heads: usize,
    pub head_width: usize,
    pub top_k: usize,
}

impl V4Settings {
    pub(super) fn read(keys: &Keys, layers: usize, heads: usize) -> Result<Self> {
        keys.only(("hc_mult", "hyper_connection.count"), STREAMS)?;
        keys.only(("num_key_value_heads", "attention.head_count_kv"), 1)?;
        keys.only(("n_shared_experts", "expert_shared_count"), 1)?;
        keys.only(("scoring_func", ""), "sqrtsoftplus")?;
        keys.only(("", "expert_gating_func"), 4)?;
        keys.only(("topk_method", ""), "noaux_tc")?;
        let layers = V4Layer::read_all(keys, layers)?;

        let head_width = keys.width(("head_dim", "attention.key_length"))?;
        keys.only(("", "attention.value_length"), head_width)?;
        let indexer = IndexerSettings {
            heads: keys.size(("index_n_heads", "attention.indexer.head_count"))?,
            head_width: keys.width(("index_head_dim", "attention.indexer.key_length"))?,
            top_k: keys.size(("index_topk", "attention.indexer.top_k"))?,
        };
        let key = ("o_groups", "attention.output_group_count");
        let output_groups = keys.size(key)?;
        if !heads.is_multiple_of(output_groups) {
            return Err(keys.reject(key, format!("must divide the {heads} heads")));
        }
        let key = ("qk_rope_head_dim", "rope.dimension_count");
        let window_rope = RopeSettings {
            width: keys.width(key)?,
            theta: rope::theta(keys)?,
            pairing: Pairing::Neighbours,
            scaling: RopeScaling::None,
        };
        if window_rope.width > head_width.min(indexer.head_width) {
            return Err(keys.reject(key, "may not be wider than a head"));
        }
        let compressed_theta = ("compress_rope_theta", "attention.compress_rope_freq_base");
        let rounds = ("hc_sinkhorn_iters", "hyper_connection.sinkhorn_iterations");
        Ok(Self {
            layers,
            head_width,
            query_rank: keys.width(("q_lora_rank", "attention.q_lora_rank"))?,
            output_groups,
            output_rank: keys.width(("o_lora_rank", "attention.output_lora_rank"))?,
            window: keys.size(("sliding_window", "attention.sliding_window"))?,
            window_rope,
            compressed_rope: RopeSettings {
                theta: keys.positive(compressed_theta)?,
                scaling: RopeScaling::read(keys, &["yarn"])?,
                ..window_rope
            },
            indexer,
            experts: ExpertCounts::read(keys, ("n_routed_experts", "expert_count"))?,
            expert_width: keys.width(("moe_intermediate_size", "expert_feed_forward_length"))?,
            routed_scale: keys.positive(("routed_scaling_factor", "expert_weights_scale"))?,
            hyper_epsilon: keys.positive(("hc_eps", "hyper_connection.epsilon"))?,
            sinkhorn_rounds: keys.size(rounds)?,
        })
    }
}

impl V4Layer {
    fn read_all(keys: &Keys, count: usize) -> Result<Vec<Self>> {
        let key = ("compress_ratios", "attention.compress_ratios");
        if keys.has("rope_parameters.compress") || !keys.has(key) && keys.has("layer_types") {
            let problem = "this is the layout that transformers saves, which is not supported. \
                Use DeepSeek's own layout or a GGUF";
            return Err(keys.refuse(problem));
        }
        // Entries past the last layer are the drafter's.
        let ratios: Vec<usize> = keys.require(key)?;
        let known = |ratios: &&[usize]| ratios.iter().all(|ratio| [0, 4, 128].contains(ratio));
        let Some(ratios) = ratios.get(..count).filter(known) else {
            let rule = format!("must give 0, 4 or 128 for each of the {count} layers");
            return Err(keys.reject(key, rule));
        };
        let hashed: usize = keys.require(("num_hash_layers", "hash_layer_count"))?;
        let expert_limits = limits(keys, ("swiglu_limit", "swiglu_clamp_exp"), count)?;
        let shared_limits = match ("", "swiglu_clamp_shexp") {
            key if keys.has(key) => limits(keys, key, count)?,
            _ => expert_limits.clone(),
        };
        let layer = |index: usize| Self {
            ratio: ratios[index],
            hash_routed: index < hashed,
            expert_limit: expert_limits[index],
            shared_limit: shared_limits[index],
        };
        Ok((0..count).map(layer).collect())
    }
}

/// A clamp for each layer. In the files, zero means none.
fn limits(keys: &Keys, key: (&str, &str), layers: usize) -> Result<Vec<f32>> {
    let limits: Vec<f32> = match keys.require(key)? {
        OneOrMany::One(limit) => vec![limit; layers],
        OneOrMany::Many(limits) if limits.len() >= layers => limits,
        OneOrMany::Many(_) => return Err(keys.reject(key, format!("there are {layers} layers"))),
    };
    let or_none = |limit| if limit > 0.0 { limit } else { f32::INFINITY };
    Ok(limits.into_iter().map(or_none).collect())
}
