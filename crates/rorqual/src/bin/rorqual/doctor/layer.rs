//! Times a layer of V4-Flash that selects its keys, with random weights in the 2-bit file's formats.

use std::sync::Arc;

use fastrand::Rng;
use rorqual_ops::cases::random;
use rorqual_ops::{
    Backend, Buffer, COEFFICIENTS, Cache, CacheFormat, Capacity, Choice, Compress, Compressed,
    Experts, FeedForward, Fold, Format, HyperConnect, KernelTime, Matrix, Mixer, Norm, PAGE_TOKENS,
    Pairing, Phase, Plan, Precision, Project, Result, Retention, RmsNorm, Rope, Route, STREAMS,
    Scoring, Select, Shape, Span, SparseAttention, SwiGlu, Vector, Weighting,
};

const DEPTH: usize = 32768;
const HIDDEN: usize = 4096;
const HEADS: usize = 64;
const HEAD: usize = 512;
const INDEX_HEAD: usize = 128;
const RANK: usize = 1024;
const ROWS: CacheFormat = CacheFormat::Fp8 {
    group: 64,
    tail: 64,
};

/// Of the model's 256. Each gets as many of a page's tokens as it would of 2,048.
const EXPERTS: usize = 32;

struct Layer {
    plan: Plan,
    rng: Rng,
}

fn cache(retention: Retention, format: CacheFormat, width: usize) -> Arc<Cache> {
    Arc::new(Cache {
        retention,
        format,
        width,
    })
}

fn rope() -> Rope {
    Rope {
        frequencies: (0..32).map(|pair| 0.7f32.powi(pair)).collect(),
        pairing: Pairing::Neighbours,
    }
}

impl Layer {
    fn vector(&mut self, length: usize) -> Vector {
        random::vector(&mut self.rng, length, 0.0, 0.01)
    }

    fn norm(&mut self, width: usize) -> RmsNorm {
        RmsNorm {
            weight: random::vector(&mut self.rng, width, 1.0, 0.1),
            epsilon: 1e-6,
        }
    }

    fn matrix(&mut self, format: Format, shape: [usize; 3]) -> Arc<Matrix> {
        random::matrix(&mut self.rng, format, shape)
    }

    /// The first `dense` are in Q8_0, and the rest in F16.
    fn project(&mut self, input: Buffer, dense: usize, rows: &[usize]) -> Vec<Buffer> {
        let format = |index| [Format::F16, Format::Q8_0][usize::from(index < dense)];
        let matrices = rows.iter().enumerate();
        let matrices = matrices.map(|(at, &rows)| self.matrix(format(at), [1, rows, input.width]));
        let matrices: Vec<_> = matrices.collect();
        self.plan.project(input, &Vec::from_iter(&matrices))
    }

    /// Folds a sublayer's result into `streams`. Gives the next one's input and coefficients.
    fn connect(&mut self, streams: &mut Buffer, last: [Buffer; 2]) -> [Buffer; 2] {
        let [folded, output, coefficients] =
            [streams.width, HIDDEN, COEFFICIENTS].map(|width| self.plan.buffer(width));
        let op = HyperConnect {
            streams: std::mem::replace(streams, folded),
            fold: Some(Fold {
                branch: last[0],
                coefficients: last[1],
                streams: folded,
            }),
            mixer: Some(Mixer {
                matrix: self.vector(COEFFICIENTS * folded.width),
                base: self.vector(COEFFICIENTS),
                scale: [1.0; 3],
                epsilon: 1e-6,
                sinkhorn_rounds: 20,
                coefficients: Some(coefficients),
            }),
            weighting: Weighting::Own,
            norm: self.norm(HIDDEN),
            output,
        };
        self.plan.push(op);
        [output, coefficients]
    }

    fn compress(&mut self, projected: &[Buffer], format: CacheFormat) -> Arc<Cache> {
        let channels = projected[0].width;
        let rows = cache(Retention::Paged { ratio: 4 }, format, channels / 2);
        let op = Compress {
            values: projected[0],
            gates: projected[1],
            position_bias: self.vector(4 * channels),
            norm: self.norm(rows.width),
            rope: rope(),
            hadamard: format == CacheFormat::Fp4,
            pending: cache(
                Retention::Ring { history: 8 },
                CacheFormat::F32,
                2 * channels,
            ),
            rows: rows.clone(),
            latent: None,
        };
        self.plan.push(op);
        rows
    }

    fn attend(&mut self, input: Buffer) -> Buffer {
        let (wide, narrow) = (2 * HEAD, 2 * INDEX_HEAD);
        let first = self.project(input, 2, &[RANK, HEAD, wide, wide, narrow, narrow, HEADS]);
        let rows = self.compress(&first[2..], ROWS);
        let keys = self.compress(&first[4..], CacheFormat::Fp4);
        let [latent, selected, heads, groups] =
            [RANK, 512, HEADS * HEAD, 8 * RANK].map(|width| self.plan.buffer(width));
        let norm = self.norm(RANK);
        self.plan.push(Norm {
            input: first[0],
            addend: None,
            norm,
            output: latent,
        });
        let queries = self.project(latent, 1, &[HEADS * HEAD, HEADS * INDEX_HEAD]);
        self.plan.push(Select {
            queries: queries[1],
            head_weights: first[6],
            rope: rope(),
            hadamard: true,
            keys,
            within: None,
            best_blocks: None,
            output: selected,
        });
        let op = SparseAttention {
            queries: queries[0],
            key: first[1],
            key_norm: self.norm(HEAD),
            norm_queries: true,
            whole_span: false,
            rope: rope(),
            sinks: self.vector(HEADS),
            window: cache(Retention::Ring { history: 128 }, ROWS, HEAD),
            compressed: Some(Compressed {
                rows,
                selected: Some(selected),
            }),
            output: heads,
        };
        self.plan.push(op);
        let matrices = vec![self.matrix(Format::Q8_0, [1, groups.width, heads.width / 8])];
        self.plan.push(Project {
            input: heads,
            matrices,
            groups: 8,
            output: groups,
        });
        self.project(groups, 1, &[HIDDEN])[0]
    }

    fn networks(&mut self, count: usize, first: Format, down: Format) -> SwiGlu {
        SwiGlu {
            gate: self.matrix(first, [count, HIDDEN / 2, HIDDEN]),
            up: self.matrix(first, [count, HIDDEN / 2, HIDDEN]),
            down: self.matrix(down, [count, HIDDEN, HIDDEN / 2]),
            limit: 10.0,
        }
    }

    fn mix_experts(&mut self, input: Buffer) -> Buffer {
        let [experts, weights, shared, output] =
            [6, 6, HIDDEN, HIDDEN].map(|width| self.plan.buffer(width));
        let (logits, bias) = (self.project(input, 0, &[EXPERTS])[0], self.vector(EXPERTS));
        self.plan.push(Route {
            logits,
            scoring: Scoring::SqrtSoftplus,
            choice: Choice::Best { bias: Some(bias) },
            scale: 1.5,
            experts,
            weights,
        });
        let network = self.networks(1, Format::Q8_0, Format::Q8_0);
        self.plan.push(FeedForward {
            input,
            network,
            output: shared,
        });
        let networks = self.networks(EXPERTS, Format::Iq2Xxs, Format::Q2K);
        self.plan.push(Experts {
            input,
            experts,
            weights,
            networks,
            shared: Some(shared),
            forecast: None,
            output,
        });
        output
    }
}

/// For a page of a prompt.
fn plan() -> Plan {
    let shape = Shape {
        phase: Phase::Prompt,
        rows: PAGE_TOKENS,
        context: DEPTH + PAGE_TOKENS,
    };
    let mut layer = Layer {
        plan: Plan::new(shape, Precision::Fast),
        rng: Rng::with_seed(0),
    };
    let inputs = [STREAMS * HIDDEN, HIDDEN, COEFFICIENTS].map(|width| layer.plan.buffer(width));
    let [mut streams, last @ ..] = inputs;
    let [input, coefficients] = layer.connect(&mut streams, last);
    let branch = layer.attend(input);
    let [input, coefficients] = layer.connect(&mut streams, [branch, coefficients]);
    let branch = layer.mix_experts(input);
    Plan {
        inputs: inputs.into(),
        outputs: vec![streams, branch, coefficients],
        ..layer.plan
    }
}

/// The kernels of a decode step and of a page of a prompt, deep in a context. This replaces
/// whatever `backend` had loaded.
pub fn time(backend: &mut dyn Backend) -> Result<Vec<(String, Vec<KernelTime>)>> {
    let prompt = plan();
    let mut decode = prompt.clone();
    (decode.shape.phase, decode.shape.rows) = (Phase::Decode, 1);
    decode.buffers.iter_mut().for_each(|extent| extent.rows = 1);
    let capacity = Capacity {
        sequences: 1,
        pages: 2,
    };
    backend.load(&prompt, capacity, &|_| {})?;

    let mut rng = Rng::with_seed(1);
    let mut profile = |plan: &Plan, position: usize, repeats: usize| -> Result<_> {
        let (prepared, rows) = (backend.prepare(plan.clone())?, plan.shape.rows);
        for &input in &plan.inputs {
            let values = random::vector(&mut rng, rows * input.width, 0.0, 1.0);
            backend.write(prepared, input, &values)?;
        }
        // The first page stands for all the earlier ones.
        let mut pages = vec![0; position / PAGE_TOKENS];
        pages.push(u32::from(position > 0));
        let step = [Span {
            slot: 0,
            pages: &pages,
            position,
            tokens: &vec![0; rows],
        }];
        let runs = (0..repeats).map(|_| backend.profile(prepared, &step));
        let runs = runs.collect::<Result<Vec<_>>>()?.into_iter();
        let total = |run: &Vec<KernelTime>| run.iter().map(|it| it.time.as_nanos()).sum::<u128>();
        let title = format!(
            "A V4-Flash layer at depth {DEPTH}, {:?} of {rows}",
            plan.shape.phase
        );
        Ok((title, runs.min_by_key(total).unwrap_or_default()))
    };
    profile(&prompt, 0, 1)?;
    Ok(vec![
        profile(&decode, DEPTH, 20)?,
        profile(&prompt, DEPTH, 2)?,
    ])
}
