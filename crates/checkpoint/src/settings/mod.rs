//! One typed struct of settings for each family, from either kind of file. A setting that
//! cannot be honoured is refused here.

mod decoder;
mod deepseek_v4;
pub(crate) mod keys;
mod rope;

pub use decoder::{DecoderSettings, Multipliers};
pub use deepseek_v4::{IndexerSettings, V4Layer, V4Settings};
pub use rope::{RopeScaling, RopeSettings};

use self::keys::Keys;
use crate::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    DeepseekV4,
    Llama,
    /// Dense or with experts.
    Granite,
}

impl std::fmt::Display for Family {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::DeepseekV4 => "DeepSeek-V4",
            Self::Llama => "Llama",
            Self::Granite => "Granite",
        })
    }
}

/// The settings that every family has, and those of its own.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub vocabulary: usize,
    /// The longest sequence that the model was made for.
    pub context: usize,
    pub hidden: usize,
    pub layers: usize,
    pub heads: usize,
    pub norm_epsilon: f32,
    /// Whether the embedding may stand in for a head that the files lack.
    pub tied_head: bool,
    pub architecture: Architecture,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Architecture {
    DeepseekV4(V4Settings),
    /// Llama and Granite.
    Decoder(DecoderSettings),
}

/// A layer's routed experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertCounts {
    pub total: usize,
    /// By each token.
    pub used: usize,
}

impl Settings {
    pub(crate) fn read(keys: &Keys) -> Result<Self> {
        let family = keys.family()?;
        refuse_variants(keys)?;
        let context = keys.size(("max_position_embeddings", "context_length"))?;
        let hidden = keys.width(("hidden_size", "embedding_length"))?;
        let layers = keys.size(("num_hidden_layers", "block_count"))?;
        let heads = keys.size(("num_attention_heads", "attention.head_count"))?;
        let epsilon = ("rms_norm_eps", "attention.layer_norm_rms_epsilon");
        let tied_head = keys.get(("tie_word_embeddings", ""))?;
        Ok(Self {
            vocabulary: keys.size("vocab_size")?,
            context,
            hidden,
            layers,
            heads,
            norm_epsilon: keys.positive_or(epsilon, 1e-6)?,
            tied_head: tied_head.unwrap_or(keys.pick(false, family != Family::DeepseekV4)),
            architecture: match family {
                Family::DeepseekV4 => {
                    Architecture::DeepseekV4(V4Settings::read(keys, layers, heads)?)
                }
                Family::Llama | Family::Granite => {
                    Architecture::Decoder(DecoderSettings::read(keys, hidden, heads, context)?)
                }
            },
        })
    }
}

/// Settings for which every family here has just one value.
fn refuse_variants(keys: &Keys) -> Result<()> {
    if keys.has(("quantization", "")) {
        let problem = "MLX quantisations are not supported. Use the original files or a GGUF";
        return Err(keys.refuse(problem));
    }
    keys.only(("quantization_config.quant_method", ""), "fp8")?;
    keys.only(("quantization_config.weight_block_size", ""), [128, 128])?;
    keys.only(("hidden_act", ""), "silu")?;
    keys.only(("attention_bias", ""), false)?;
    keys.only(("mlp_bias", ""), false)?;
    keys.only(("", "attention.causal"), true)?;
    keys.only(("norm_topk_prob", "expert_weights_norm"), true)?;
    let groups = ("n_group", "expert_group_count");
    if keys.get::<usize>(groups)? > Some(1) {
        return Err(keys.reject(groups, "groups of experts are not supported"));
    }
    Ok(())
}

impl ExpertCounts {
    fn read(keys: &Keys, total: (&str, &str)) -> Result<Self> {
        let key = ("num_experts_per_tok", "expert_used_count");
        let (total, used) = (keys.size(total)?, keys.size(key)?);
        if used > total {
            return Err(keys.reject(key, format!("there are only {total} experts")));
        }
        Ok(Self { total, used })
    }
}
