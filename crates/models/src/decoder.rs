//! The ordinary decoder: Llama, and Granite, which adds constant multipliers and may have experts.
//!
//! ```text
//! x = embedding(token)
//! x += Attention(Norm(x));  x += FeedForward(Norm(x))      in each layer
//! logits = head · Norm(x)
//! ```

use std::sync::Arc;

use rorqual_checkpoint::{DecoderSettings, Multipliers, Result};
use rorqual_ops::{
    Addend, Attention, Buffer, Cache, CacheFormat, Choice, Embed, Matrix, Plan, Retention, RmsNorm,
    Rope, Scoring, SwiGlu,
};

use crate::Body;
use crate::parts::{self, Loader, Mixture};

pub struct Decoder {
    embedding: Arc<Matrix>,
    layers: Vec<Layer>,
    final_norm: RmsNorm,
    rope: Rope,
    head_width: usize,
    multipliers: Multipliers,
}

struct Layer {
    attention_norm: RmsNorm,
    query: Arc<Matrix>,
    key: Arc<Matrix>,
    value: Arc<Matrix>,
    output: Arc<Matrix>,
    cache: Arc<Cache>,
    feed_forward_norm: RmsNorm,
    feed_forward: FeedForward,
}

enum FeedForward {
    Dense(SwiGlu),
    Mixture(Mixture),
}

impl Body for Decoder {
    fn plan(&self, plan: &mut Plan) -> Buffer {
        let mut residual = Residual {
            stream: plan.buffer(self.embedding.columns),
            branch: None,
            scale: self.multipliers.residual,
        };
        plan.push(Embed {
            table: self.embedding.clone(),
            scale: self.multipliers.embedding,
            output: residual.stream,
        });
        for layer in &self.layers {
            let x = residual.norm(plan, &layer.attention_norm);
            residual.branch = Some(self.attend(plan, layer, x));
            let x = residual.norm(plan, &layer.feed_forward_norm);
            residual.branch = Some(match &layer.feed_forward {
                FeedForward::Dense(network) => parts::feed_forward(plan, x, network),
                FeedForward::Mixture(mixture) => mixture.plan(plan, x),
            });
        }
        residual.norm(plan, &self.final_norm)
    }
}

/// The residual stream, and a sublayer's result that the next norm will add to it.
struct Residual {
    stream: Buffer,
    branch: Option<Buffer>,
    scale: f32,
}

impl Residual {
    fn norm(&mut self, plan: &mut Plan, norm: &RmsNorm) -> Buffer {
        let input = self.stream;
        let addend = self.branch.take().map(|branch| {
            self.stream = plan.buffer(input.width);
            Addend {
                branch,
                scale: self.scale,
                sum: self.stream,
            }
        });
        parts::norm(plan, input, addend, norm)
    }
}

impl Decoder {
    fn attend(&self, plan: &mut Plan, layer: &Layer, x: Buffer) -> Buffer {
        let projected = plan.project(x, &[&layer.query, &layer.key, &layer.value]);
        let output = plan.buffer(layer.query.rows);
        plan.push(Attention {
            queries: projected[0],
            keys: projected[1],
            values: projected[2],
            head_width: self.head_width,
            rope: self.rope.clone(),
            scale: self.multipliers.attention,
            cache: layer.cache.clone(),
            output,
        });
        parts::project(plan, output, &layer.output)
    }

    pub fn load(loader: Loader, own: &DecoderSettings, embedding: Arc<Matrix>) -> Result<Self> {
        let layers = (0..loader.settings.layers).map(|index| Layer::load(loader.layer(index), own));
        let layers = layers.collect::<Result<_>>()?;

        // The head is linear, so the norm before it can carry the factor of the logits.
        let mut final_norm = loader.norm("output_norm", loader.settings.hidden)?;
        let scaled = final_norm.weight.iter().map(|w| w * own.multipliers.logits);
        final_norm.weight = scaled.collect();

        // Llama 3's scaling may come as a tensor of divisors instead of as settings.
        let mut rope = crate::rope::rope(&own.rope);
        if loader.weights.has("rope_freqs") {
            let divisors = loader.weights.vector("rope_freqs", &[own.rope.width / 2])?;
            let pairs = rope.frequencies.iter().zip(&*divisors);
            rope.frequencies = pairs.map(|(plain, divisor)| plain / divisor).collect();
        }
        Ok(Self {
            embedding,
            layers,
            final_norm,
            rope,
            head_width: own.head_width,
            multipliers: own.multipliers,
        })
    }
}

impl Layer {
    fn load(loader: Loader, own: &DecoderSettings) -> Result<Self> {
        let hidden = loader.settings.hidden;
        let queries = loader.settings.heads * own.head_width;
        let keys = own.key_heads * own.head_width;
        let width = own.feed_forward_width;
        Ok(Self {
            attention_norm: loader.norm("attn_norm", hidden)?,
            query: loader.projection("attn_q", queries)?,
            key: loader.projection("attn_k", keys)?,
            value: loader.projection("attn_v", keys)?,
            output: loader.weights.matrix("attn_output", hidden, queries)?,
            cache: loader.cache(Retention::Paged { ratio: 1 }, CacheFormat::F16, 2 * keys),
            feed_forward_norm: loader.norm("ffn_norm", hidden)?,
            feed_forward: match own.experts {
                None => FeedForward::Dense(loader.network("", width, f32::INFINITY)?),
                Some(counts) => FeedForward::Mixture(Mixture {
                    router: loader.projection("ffn_gate_inp", counts.total)?,
                    scoring: Scoring::Softmax,
                    choice: Choice::Best { bias: None },
                    used: counts.used,
                    scale: 1.0,
                    experts: loader.experts(counts, width, f32::INFINITY)?,
                    shared: None,
                }),
            },
        })
    }
}
