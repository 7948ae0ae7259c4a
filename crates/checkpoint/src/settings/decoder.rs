//! Settings of the ordinary decoder: Llama, Granite and Granite MoE.

use rorqual_ops::{Pairing, WIDTH_UNIT};

use super::keys::{Dialect, Keys};
use super::{ExpertCounts, Family, RopeScaling, RopeSettings, rope};
use crate::Result;

#[derive(Clone, Debug, PartialEq)]
pub struct DecoderSettings {
    pub key_heads: usize,
    pub head_width: usize,
    pub rope: RopeSettings,
    /// Of the dense network, or of one expert.
    pub feed_forward_width: usize,
    pub experts: Option<ExpertCounts>,
    pub multipliers: Multipliers,
}

/// Granite's constant factors. Llama's are one, but for the usual scale of attention.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Multipliers {
    pub embedding: f32,
    pub attention: f32,
    pub residual: f32,
    pub logits: f32,
}

impl DecoderSettings {
    pub(super) fn read(keys: &Keys, hidden: usize, heads: usize, context: usize) -> Result<Self> {
        let key = ("num_key_value_heads", "attention.head_count_kv");
        let key_heads = keys.size_or(key, heads)?;
        if !heads.is_multiple_of(key_heads) {
            return Err(keys.reject(key, format!("must divide the {heads} query heads")));
        }
        let head_width = keys.size_or(("head_dim", "attention.key_length"), hidden / heads)?;
        if head_width == 0 || head_width % WIDTH_UNIT != 0 {
            return Err(keys.refuse(format!(
                "attention heads are {head_width} wide, but must be a multiple of {WIDTH_UNIT}"
            )));
        }
        keys.only(("", "attention.value_length"), head_width)?;
        keys.only(("", "rope.dimension_count"), head_width)?;
        keys.only(("partial_rotary_factor", ""), 1.0)?;
        keys.only(("rope_parameters.partial_rotary_factor", ""), 1.0)?;
        keys.only(("rope_interleaved", ""), false)?;
        keys.only(("", "expert_gating_func"), 1)?; // Softmax.
        let key = ("sliding_window", "attention.sliding_window");
        if keys.get(key)?.is_some_and(|w| (1..context).contains(&w)) {
            return Err(keys.reject(key, "sliding windows are not supported in this family"));
        }

        let total = ("num_local_experts", "expert_count");
        let has_experts = match keys.dialect() {
            Dialect::Config => keys.architecture() == "granitemoe",
            Dialect::Gguf => keys.get::<usize>(total)? > Some(0),
        };
        let experts = has_experts.then(|| ExpertCounts::read(keys, total));
        Ok(Self {
            key_heads,
            head_width,
            rope: RopeSettings {
                width: head_width,
                theta: rope::theta(keys)?,
                // llama.cpp's converter reorders the rows of the query and key matrices.
                pairing: keys.pick(Pairing::Halves, Pairing::Neighbours),
                scaling: RopeScaling::read(keys, &["linear", "llama3"])?,
            },
            feed_forward_width: keys.width(("intermediate_size", "feed_forward_length"))?,
            experts: experts.transpose()?,
            multipliers: Multipliers::read(keys, head_width)?,
        })
    }
}

impl Multipliers {
    fn read(keys: &Keys, head_width: usize) -> Result<Self> {
        let usual = (head_width as f32).sqrt().recip();
        if keys.family()? == Family::Llama {
            return Ok(Self {
                embedding: 1.0,
                attention: usual,
                residual: 1.0,
                logits: 1.0,
            });
        }
        // In a Granite GGUF this key, when false, turns rope off.
        keys.only(("", "rope.scaling.finetuned"), true)?;
        let attention = ("attention_multiplier", "attention.scale");
        Ok(Self {
            embedding: keys.positive_or(("embedding_multiplier", "embedding_scale"), 1.0)?,
            attention: keys.positive_or(attention, keys.pick(1.0, usual))?,
            residual: keys.positive_or(("residual_multiplier", "residual_scale"), 1.0)?,
            logits: 1.0 / keys.positive_or(("logits_scaling", "logit_scale"), 1.0)?,
        })
    }
}
