//! Attention, with the compressors and the indexer that feed it.

use rorqual_kernels::activations::Activations;
use rorqual_kernels::attention::{self, Partials, Sources};
use rorqual_kernels::cache::CacheRows;
use rorqual_kernels::compress::{self, Compressor, Duty};
use rorqual_kernels::heads::{Target, Treatment, treat_heads};
use rorqual_kernels::rope::Frequencies;
use rorqual_kernels::select::{self, Selection};
use rorqual_kernels::step::StepArg;
use rorqual_ops::{
    Attention, Buffer, Cache, Compress, Error, Phase, Result, RmsNorm, Rope, Select,
    SparseAttention,
};

use super::{Forms, Lowering};

/// Index scores are made for as many rows at a time as fit in this.
const SCORE_BYTES: usize = 512 << 20;

fn too_wide(heads: usize, width: usize) -> Error {
    Error::Unsupported(format!(
        "{heads} heads of {width} values do not fit this GPU's shared memory; use --device cpu"
    ))
}

impl Lowering<'_> {
    fn frequencies(&self, rope: &Rope) -> Result<Frequencies> {
        Ok(Frequencies {
            table: self.inventory.constant(&rope.frequencies)?,
            pairs: rope.frequencies.len(),
            pairing: rope.pairing,
        })
    }

    fn turned(&self, width: usize, rope: &Rope) -> Result<Treatment> {
        Ok(Treatment {
            width,
            rope: Some(self.frequencies(rope)?),
            ..Treatment::default()
        })
    }

    fn normed_and_turned(&self, norm: &RmsNorm, rope: &Rope) -> Result<Treatment> {
        Ok(Treatment {
            epsilon: Some(norm.epsilon),
            weight: Some(self.inventory.constant(&norm.weight)?),
            ..self.turned(norm.weight.len(), rope)?
        })
    }

    /// Treats queries, and leaves them in the form that tile products take.
    fn queries(
        &mut self,
        queries: Buffer,
        treatment: Treatment,
        like: Option<Cache>,
    ) -> Activations {
        let (step, halves) = (self.step(queries), self.profile.half_operands());
        let forms = Forms {
            floats: !halves,
            halves,
            bytes: false,
        };
        let output = self.temporary(step.room, queries.width, forms);
        let name = format!("queries x{}", treatment.width);
        self.push(treat_heads(
            &name,
            step,
            self.view(queries),
            treatment,
            Target::Buffer { output, like },
        ));
        output
    }

    fn store(&mut self, input: Buffer, treatment: Treatment, target: Target) {
        self.push(treat_heads(
            "store",
            self.step(input),
            self.view(input),
            treatment,
            target,
        ));
    }

    fn attend(&mut self, step: StepArg, attention: attention::Attention) -> Result<()> {
        let (heads, width) = (attention.heads(), attention.width);
        let partials = (self.plan.shape.phase == Phase::Decode).then(|| {
            let (sums, weights) = Partials::bytes(step.room, heads, width);
            Partials {
                sums: self.lowered.block(sums),
                weights: self.lowered.block(weights),
            }
        });
        let launches =
            attention::attend(step, attention, partials).ok_or_else(|| too_wide(heads, width))?;
        self.lowered.launches.extend(launches);
        Ok(())
    }

    pub(super) fn attention(&mut self, op: &Attention) -> Result<()> {
        let (rows, width) = (self.inventory.cache(&op.cache)?, op.head_width);
        let turned = self.turned(width, &op.rope)?;
        self.store(op.keys, turned, Target::Cache { rows, column: 0 });
        let untouched = Treatment {
            width,
            ..Treatment::default()
        };
        self.store(
            op.values,
            untouched,
            Target::Cache {
                rows,
                column: op.keys.width,
            },
        );
        let attention = attention::Attention {
            queries: self.queries(op.queries, turned, None),
            width,
            scale: op.scale,
            sources: Sources {
                paged: Some(rows),
                ..Sources::default()
            },
            key_heads: Some(op.keys.width / width),
            sinks: None,
            turn_back: None,
            context: self.plan.shape.context,
            output: self.view(op.output),
        };
        self.attend(self.step(op.queries), attention)
    }

    pub(super) fn sparse_attention(&mut self, op: &SparseAttention) -> Result<()> {
        let (step, window) = (self.step(op.queries), self.inventory.cache(&op.window)?);
        let key = self.normed_and_turned(&op.key_norm, &op.rope)?;
        let ring = Target::Cache {
            rows: window,
            column: 0,
        };
        // A prompt would overwrite rows of the ring that its first tokens still need.
        let fresh = (self.plan.shape.phase == Phase::Prompt).then(|| CacheRows {
            place: self.lowered.block(step.room * window.cache.row_bytes()),
            ..window
        });
        self.store(op.key, key, fresh.map_or(ring, Target::Fresh));
        let compressed = op.compressed.as_ref();
        let attention = attention::Attention {
            queries: self.queries(
                op.queries,
                Treatment {
                    weight: None,
                    ..key
                },
                None,
            ),
            width: key.width,
            scale: (key.width as f32).sqrt().recip(),
            sources: Sources {
                window: Some(window),
                fresh,
                paged: compressed
                    .map(|compressed| self.inventory.cache(&compressed.rows))
                    .transpose()?,
                selected: compressed
                    .and_then(|compressed| compressed.selected)
                    .map(|ids| self.view(ids)),
            },
            key_heads: None,
            sinks: Some(self.inventory.constant(&op.sinks)?),
            turn_back: key.rope,
            context: self.plan.shape.context,
            output: self.view(op.output),
        };
        self.attend(step, attention)?;
        if fresh.is_some() {
            self.store(op.key, key, ring);
        }
        Ok(())
    }

    pub(super) fn compress(&mut self, op: &Compress) -> Result<()> {
        let compressor = Compressor {
            values: self.view(op.values),
            gates: self.view(op.gates),
            position_bias: self.inventory.constant(&op.position_bias)?,
            treatment: Treatment {
                hadamard: op.hadamard,
                ..self.normed_and_turned(&op.norm, &op.rope)?
            },
            pending: self.inventory.cache(&op.pending)?,
            rows: self.inventory.cache(&op.rows)?,
        };
        let duties: &[Duty] = match self.plan.shape.phase {
            Phase::Decode => &[Duty::Both],
            Phase::Prompt => &[Duty::Pool, Duty::Save],
        };
        for &duty in duties {
            self.push(compress::compress(self.step(op.values), compressor, duty));
        }
        Ok(())
    }

    pub(super) fn select(&mut self, op: &Select) -> Result<()> {
        let (step, keys) = (self.step(op.queries), self.inventory.cache(&op.keys)?);
        let treatment = Treatment {
            hadamard: op.hadamard,
            ..self.turned(keys.cache.width, &op.rope)?
        };
        let queries = self.queries(op.queries, treatment, Some(keys.cache));
        let width = (self.plan.shape.context.div_ceil(keys.cache.ratio()))
            .next_multiple_of(select::SCORE_UNIT);
        let at_once = (SCORE_BYTES / (4 * width)).clamp(1, step.room);
        let scores = self.temporary(at_once, width, Forms::FLOATS);
        let shortlist = select::shortlist_width(step.room, width, op.output.width).map(|width| {
            let mut list = || self.temporary(at_once, width, Forms::FLOATS);
            (list(), list())
        });
        for start in (0..step.room).step_by(at_once) {
            let selection = Selection {
                queries,
                head_weights: self.view(op.head_weights),
                keys,
                rows: start..(start + at_once).min(step.room),
                scores,
                shortlist,
                output: self.view(op.output),
            };
            let launches = select::select_keys(step, selection);
            let launches =
                launches.ok_or_else(|| too_wide(op.head_weights.width, keys.cache.width))?;
            self.lowered.launches.extend(launches);
        }
        Ok(())
    }
}
