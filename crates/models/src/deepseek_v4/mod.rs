//! DeepSeek-V4, of any size.
//!
//! The residual is four streams, which all start as the token's embedding. Each layer has two
//! sublayers, sparse attention and then a mixture of experts. Around each is a hyper-connection,
//! which mixes the streams into the sublayer's input and spreads its result back over them.

mod attention;
mod compressor;
mod streams;

use std::sync::Arc;

use rorqual_checkpoint::{Result, V4Layer, V4Settings};
use rorqual_ops::{Buffer, Choice, Matrix, Plan, Rope, Scoring};

use self::attention::Attention;
use self::streams::{HyperConnection, Streams};
use crate::Body;
use crate::parts::{Loader, Mixture};
use crate::rope::rope;

pub struct DeepseekV4 {
    embedding: Arc<Matrix>,
    layers: Vec<Layer>,
    into_head: HyperConnection,
}

struct Layer {
    into_attention: HyperConnection,
    attention: Attention,
    into_mixture: HyperConnection,
    mixture: Mixture,
}

impl Body for DeepseekV4 {
    fn plan(&self, plan: &mut Plan) -> Buffer {
        let mut streams = Streams::embed(plan, &self.embedding);
        for layer in &self.layers {
            streams.around(plan, &layer.into_attention, |plan, x| {
                layer.attention.plan(plan, x)
            });
            streams.around(plan, &layer.into_mixture, |plan, x| {
                layer.mixture.plan(plan, x)
            });
        }
        streams.collapse(plan, &self.into_head)
    }
}

impl DeepseekV4 {
    pub fn load(loader: Loader, v4: &V4Settings, embedding: Arc<Matrix>) -> Result<Self> {
        let (window_rope, compressed_rope) = (rope(&v4.window_rope), rope(&v4.compressed_rope));
        let layers = v4.layers.iter().enumerate().map(|(index, own)| {
            let rope = if own.ratio == 0 {
                &window_rope
            } else {
                &compressed_rope
            };
            Layer::load(loader.layer(index), v4, own, rope)
        });
        Ok(Self {
            embedding,
            layers: layers.collect::<Result<_>>()?,
            into_head: HyperConnection::of_head(loader, v4)?,
        })
    }
}

impl Layer {
    fn load(loader: Loader, v4: &V4Settings, own: &V4Layer, rope: &Rope) -> Result<Self> {
        let (weights, counts) = (loader.weights, v4.experts);
        let choice = if own.hash_routed {
            let shape = [loader.settings.vocabulary, counts.used];
            let table = weights.ids("ffn_gate_tid2eid", shape, counts.total)?;
            Choice::ByToken { table }
        } else {
            let bias = Some(weights.vector("exp_probs_b.bias", &[counts.total])?);
            Choice::Best { bias }
        };
        Ok(Self {
            into_attention: HyperConnection::of_sublayer(loader, v4, "attn")?,
            attention: Attention::load(loader, v4, own.ratio, rope)?,
            into_mixture: HyperConnection::of_sublayer(loader, v4, "ffn")?,
            mixture: Mixture {
                router: loader.projection("ffn_gate_inp", counts.total)?,
                scoring: Scoring::SqrtSoftplus,
                choice,
                used: counts.used,
                scale: v4.routed_scale,
                experts: loader.experts(counts, v4.expert_width, own.expert_limit)?,
                shared: Some(loader.network("_shexp", v4.expert_width, own.shared_limit)?),
            },
        })
    }
}
