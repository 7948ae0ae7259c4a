//! Checks that no result depends on where the weights are or on what was cached. It panics where
//! one does.

use std::ops::ControlFlow;
use std::sync::Arc;

use rorqual_engine::{
    Demand, Draft, Engine, Error, Event, Fit, Generator, Request, Sampling, SequenceId, Settings,
};
use rorqual_models::Model;
use rorqual_ops::{Backend, ExpertSource, Paging, Placement, SwiGlu, dense_groups, identity};

/// Rows that are decoded after the prompt, and those in a step of several.
const DECODED: usize = 8;
const TOGETHER: usize = 4;

const REPLY: usize = 6;

/// What the table of cases allows one tuned network of experts, as a share of a row's norm.
const NETWORK_ERROR: f32 = 3e-2;

/// A way to run a model that its device cannot hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    /// With room for a third of the routed experts, or for one layer's if that is more.
    Paged(ExpertSource),
    /// The CPU has all routed experts, and this percentage of the dense operations.
    Hosted { percent: usize, paged: bool },
}

impl Way {
    pub const FROM_DISK: Self = Self::Paged(ExpertSource::Disk);

    pub const fn sharing(percent: u8) -> Self {
        Self::Paged(ExpertSource::Memory {
            cpu_percent: Some(percent),
        })
    }

    fn placement(self, model: &Model) -> Placement {
        let inventory = model.inventory(model.context());
        let cache_bytes = rorqual_paging::least_bytes(&inventory).max(inventory.expert_bytes() / 3);
        let paging = |source| {
            let paging = Paging {
                cache_bytes,
                source,
            };
            (cache_bytes > 0).then_some(paging)
        };
        match self {
            Self::Paged(source) => Placement {
                paging: paging(source),
                ..Placement::default()
            },
            Self::Hosted { percent, paged } => {
                let groups = dense_groups(&inventory);
                let dense = groups[..groups.len() * percent / 100].iter().flatten();
                let experts = inventory.expert_layers().into_iter();
                let experts = experts.flat_map(SwiGlu::matrices).map(identity);
                Placement {
                    paging: None,
                    hosted: Arc::new(dense.copied().chain(experts).collect()),
                    hosted_paging: paging(ExpertSource::Disk).filter(|_| paged),
                }
            }
        }
    }
}

/// A model, and how much is asked of it. Each further shape of step is slow on a GPU in software.
pub struct Subject<'a> {
    pub model: Model,
    pub open: &'a dyn Fn() -> Box<dyn Backend>,
    pub prompt: usize,
    pub decode_rows: usize,
}

/// All that a subject gives, with floats as their bits.
#[derive(PartialEq)]
struct Results {
    prompt: Vec<u32>,
    decoded: Vec<u32>,
    /// Tokens, each followed by its log-probability.
    replies: Vec<u32>,
}

fn bits(values: &[f32]) -> Vec<u32> {
    bytemuck::cast_slice(values).to_vec()
}

fn score(engine: &mut Engine, id: SequenceId, tokens: &[u32]) -> Vec<u32> {
    let mut logits = Vec::new();
    let receive = |rows: &[f32]| {
        logits.extend(bits(rows));
        Ok::<_, Error>(())
    };
    engine.score(id, tokens, receive).unwrap();
    logits
}

fn decode(engine: &mut Engine, id: SequenceId, tokens: &[u32], rows: usize) -> Vec<u32> {
    let step = |rows| bits(engine.decode(&[(id, rows)]).unwrap().logits(0).unwrap());
    tokens.chunks(rows).flat_map(step).collect()
}

impl Subject<'_> {
    fn text(&self, seed: u64) -> Vec<u32> {
        let (mut rng, vocabulary) = (fastrand::Rng::with_seed(seed), self.model.vocabulary());
        let tokens = std::iter::repeat_with(|| rng.u32(..vocabulary as u32));
        tokens.take(self.prompt + DECODED).collect()
    }

    fn engine(&self, placement: Placement) -> Engine {
        let (backend, context) = ((self.open)(), self.prompt + DECODED + 2 * REPLY);
        let demand = Demand {
            context: Some(context),
            memory: Some(u64::MAX / 2),
            sequences: 2,
            tokens: Some(2 * context),
            decode_rows: self.decode_rows,
            ..Demand::default()
        };
        let fit = Fit {
            placement,
            ..Fit::find(&self.model, &*backend, &demand).unwrap()
        };
        Engine::new(self.model.clone(), backend, fit).without_foresight()
    }

    /// The logits of a prompt and of single steps after it, in a sequence that stays open.
    fn steps(&self, engine: &mut Engine, seed: u64) -> (SequenceId, Vec<u32>, Vec<u32>) {
        let (id, text) = (engine.open().unwrap(), self.text(seed));
        let prompt = score(engine, id, &text[..self.prompt]);
        (id, prompt, decode(engine, id, &text[self.prompt..], 1))
    }

    /// The logits of the decode steps that [`Self::check`] measures errors from.
    pub fn truth(&self) -> Vec<u32> {
        self.steps(&mut self.engine(Placement::default()), 0).2
    }

    fn results(&self, mut engine: Engine) -> (Results, Engine) {
        let (id, prompt, decoded) = self.steps(&mut engine, 0);
        let text = self.text(0);
        let (start, rest) = text.split_at(self.prompt);

        assert_eq!(engine.rewind(id, self.prompt), self.prompt);
        let drafted = decode(&mut engine, id, rest, TOGETHER);
        assert!(drafted == decoded, "the rows of a draft differ");

        let other = engine.open().unwrap();
        let cut = start.chunks(self.prompt * 2 / 3);
        let cut = Vec::from_iter(cut.flat_map(|chunk| score(&mut engine, other, chunk)));
        assert!(cut == prompt, "a prompt differs when it is cut");

        engine.rewind(id, self.prompt);
        let batch = [(other, &start[..1]), (id, &rest[..TOGETHER - 1])];
        let batched = bits(engine.decode(&batch).unwrap().logits(1).unwrap());
        assert!(decoded.starts_with(&batched), "the rows of a batch differ");
        engine.close(id);
        engine.close(other);

        let (replies, engine) = self.replies(engine);
        let results = Results {
            prompt,
            decoded,
            replies,
        };
        (results, engine)
    }

    /// One reply, made cold and then from the prefix cache. It is so hot that the noise alone
    /// decides, so that a model's drafter is right even with random weights.
    fn replies(&self, engine: Engine) -> (Vec<u32>, Engine) {
        let settings = Settings {
            draft: self.model.drafting().map_or(Draft::Off, |_| Draft::Always),
            ..Settings::default()
        };
        let mut generator = Generator::new(engine, settings).unwrap();
        let [cold, resumed] = [0, self.prompt - 1].map(|cached| {
            let request = Request {
                prompt: self.text(0)[..self.prompt].to_vec(),
                max_tokens: Some(REPLY),
                odds: Some(0),
                sampling: Sampling {
                    temperature: Some(1e9),
                    seed: Some(0),
                    ..Sampling::default()
                },
                ..Request::default()
            };
            let mut reply = Vec::new();
            let summary = generator.generate(request, |event| {
                if let Event::Token { token, odds } = event {
                    reply.extend([token, odds.unwrap().picked.to_bits()]);
                }
                ControlFlow::Continue(())
            });
            let summary = summary.unwrap();
            assert_eq!((summary.cached, summary.tokens), (cached, REPLY));
            assert_eq!(summary.accepted > 0, self.model.drafting().is_some());
            reply
        });
        assert_eq!(cold, resumed, "a reply from the prefix cache differs");
        (cold, generator.into_engine())
    }

    /// The median over rows, since a near tie in a router or an indexer spoils a few at any
    /// rounding. Each is a share of its row's norm.
    fn error(&self, logits: &[u32], truth: &[u32]) -> f32 {
        let [logits, truth] = [logits, truth]
            .map(|all| bytemuck::cast_slice::<_, f32>(all).chunks(self.model.vocabulary()));
        let mut errors = Vec::from_iter(logits.zip(truth).map(|(row, truth)| {
            let squares = row.iter().zip(truth).map(|(a, b)| (a - b).powi(2));
            (squares.sum::<f32>() / truth.iter().map(|b| b * b).sum::<f32>()).sqrt()
        }));
        errors.sort_by(f32::total_cmp);
        errors[errors.len() / 2]
    }

    /// Each way gives the same bits from an empty cache as from one that other text has filled.
    /// They are the whole model's if the device computes everything. If the CPU takes a part, they
    /// are as close as those to `truth`, the [`Self::truth`] of exact precision, give or take the
    /// rounding of one layer's experts.
    pub fn check(&self, ways: &[Way], truth: &[u32], report: impl Fn(String)) {
        let (whole, _) = self.results(self.engine(Placement::default()));
        let usual = self.error(&whole.decoded, truth);
        for &way in ways {
            let placement = way.placement(&self.model);
            let pages = placement.paging.or(placement.hosted_paging).is_some();
            let (first, mut engine) = self.results(self.engine(placement));
            let (id, ..) = self.steps(&mut engine, 1);
            engine.close(id);
            let (second, engine) = self.results(engine);
            assert!(first == second, "{way:?} depends on what was cached");

            let traffic = engine.traffic().unwrap_or_default();
            let fetched = traffic.foreseen + traffic.misses;
            assert_eq!(fetched > 0, pages, "{way:?}: {traffic:?}");
            let shares = ![Way::FROM_DISK, Way::sharing(0)].contains(&way);
            let verdict = if shares {
                let hosted = matches!(way, Way::Hosted { .. });
                assert!(hosted || traffic.on_cpu > 0, "{way:?}: {traffic:?}");
                let error = self.error(&first.decoded, truth);
                let verdict = format!("off by {error:.4} from exact, and whole by {usual:.4}");
                assert!(error <= usual + NETWORK_ERROR, "{way:?} is {verdict}");
                verdict
            } else {
                assert!(first == whole, "{way:?} differs from the whole model");
                "the whole model's bits".into()
            };
            report(format!("{way:?}: {verdict}; {traffic:?}"));
        }
    }
}
