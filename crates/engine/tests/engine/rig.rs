//! A generator on a watched back end, and requests for it.

use std::sync::{Arc, Mutex, MutexGuard, mpsc};

use rorqual_engine::{
    Demand, Draft, Engine, Event, Fit, Generator, Request, Result, Sampling, Settings, Summary,
    Ticket,
};
use rorqual_models::Model;
use rorqual_ops::Precision;
use rorqual_tiny::Tiny;

use crate::model_of;
use crate::watched::{Log, Watched};

/// At the precision whose caches round their rows.
pub fn fast(tiny: Tiny) -> Model {
    model_of(tiny, &tiny.tensors(), Precision::Fast)
}

/// Random tokens that every tiny model has. None is 0 or 1.
pub fn text(seed: u64, length: usize) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    Vec::from_fn(length, |_| rng.u32(2..40))
}

/// A seeded draw of `count` tokens.
pub fn request(prompt: &[u32], count: usize) -> Request {
    Request {
        prompt: prompt.to_vec(),
        max_tokens: Some(count),
        sampling: Sampling {
            temperature: Some(1.0),
            seed: Some(prompt.len() as u64),
            ..Sampling::default()
        },
        ..Request::default()
    }
}

/// Verifies every draft, so that nothing depends on how long steps take.
pub fn always_drafting() -> Settings {
    Settings {
        draft: Draft::Always,
        ..Settings::default()
    }
}

pub struct Reply {
    pub tokens: Vec<u32>,
    pub end: Result<Summary>,
}

impl Reply {
    /// Waits for the end.
    pub fn of(events: &mpsc::Receiver<Event>) -> Self {
        let mut tokens = Vec::new();
        loop {
            match events.recv().unwrap() {
                Event::Prompt { .. } => {}
                Event::Token { token, .. } => tokens.push(token),
                Event::End(end) => return Self { tokens, end },
            }
        }
    }

    pub fn summary(&self) -> &Summary {
        self.end.as_ref().unwrap()
    }
}

pub struct Rig {
    pub generator: Generator,
    pub log: Arc<Mutex<Log>>,
}

impl Rig {
    /// Four sequences, with room for 4096 tokens between them.
    pub fn new(model: &Model) -> Self {
        Self::with(model, 4096, Settings::default())
    }

    /// There are three more pages than `tokens` fill.
    pub fn with(model: &Model, tokens: usize, settings: Settings) -> Self {
        let backend = Watched::default();
        let log = backend.log.clone();
        let demand = Demand {
            context: Some(tokens.min(model.context())),
            tokens: Some(tokens),
            sequences: 4,
            decode_rows: 32,
            ..Demand::default()
        };
        let fit = Fit::find(model, &backend, &demand).unwrap();
        let engine = Engine::new(model.clone(), Box::new(backend), fit);
        let generator = Generator::new(engine, settings).unwrap();
        Self { generator, log }
    }

    pub fn log(&self) -> MutexGuard<'_, Log> {
        self.log.lock().unwrap()
    }

    pub fn submit(&mut self, request: Request) -> (Ticket, mpsc::Receiver<Event>) {
        let (sender, events) = mpsc::channel();
        let sink = move |event| drop(sender.send(event));
        (self.generator.submit(request, sink).unwrap(), events)
    }

    pub fn finish(&mut self) {
        for _ in 0..10_000 {
            self.generator.step();
        }
        let counters = self.generator.counters();
        assert!(self.generator.is_idle(), "{counters:?}");
        assert_eq!(counters.pages_in_use, 0);
    }

    pub fn run_all(&mut self, requests: impl IntoIterator<Item = Request>) -> Vec<Reply> {
        let submitted: Vec<_> = requests.into_iter().map(|it| self.submit(it)).collect();
        self.finish();
        submitted.iter().map(|it| Reply::of(&it.1)).collect()
    }

    pub fn run(&mut self, request: Request) -> Reply {
        self.run_all([request]).remove(0)
    }

    /// Asserts that a prompt gives the logits and the reply of a cold one, to the bit, and says
    /// how many of its tokens were cached.
    #[track_caller]
    pub fn cached(&mut self, prompt: &[u32]) -> usize {
        let mut cold = Self::new(self.generator.engine().model());
        let (expected, reply) = (cold.run(request(prompt, 4)), self.run(request(prompt, 4)));
        assert_eq!(self.log().prompt_logits, cold.log().prompt_logits);
        assert_eq!(reply.tokens, expected.tokens);
        reply.summary().cached
    }
}
