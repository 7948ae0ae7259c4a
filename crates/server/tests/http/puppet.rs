//! A tiny model that is made to say what a script says, with the real scheduler and prefix cache.

use std::sync::Arc;
use std::time::Duration;

use rorqual_chat::Codec;
use rorqual_checkpoint::{Checkpoint, Family, Sampling, TextAssets, TokenizerSource};
use rorqual_cpu::Cpu;
use rorqual_engine::{
    Constraint, Counters, Demand, Engine, Error, Event, Fit, Generator, Request, Result, Scheduler,
    Settings, Summary,
};
use rorqual_models::Model;
use rorqual_ops::Precision;
use rorqual_server::{Sink, Source};
use rorqual_tiny::Tiny;

pub fn codec(family: Family, tokenizer: TokenizerSource) -> Arc<Codec> {
    let assets = TextAssets {
        family,
        tokenizer,
        chat_template: None,
        bos: None,
        eos: Vec::new(),
        bos_token: None,
        eos_token: Some("<｜end▁of▁sentence｜>".into()),
        add_bos: Some(false),
        sampling: Sampling::default(),
        release: None,
    };
    Arc::new(Codec::new(assets, None).unwrap())
}

pub fn decode(codec: &Codec, tokens: &[u32]) -> String {
    let bytes = tokens.iter().flat_map(|&id| codec.tokenizer().bytes(id));
    String::from_utf8_lossy_owned(Vec::from_iter(bytes))
}

pub fn scheduler(tiny: Tiny, context: usize, sequences: usize) -> Scheduler {
    let (folder, mut config) = (tempfile::tempdir().unwrap(), tiny.config());
    config["max_position_embeddings"] = context.into();
    rorqual_tiny::safetensors::write_folder(folder.path(), &config, &tiny.tensors(), 1);
    let model = Model::load(&Checkpoint::open(folder.path()).unwrap(), Precision::Fast).unwrap();
    let backend = Box::new(Cpu::new(Some(1)).unwrap());
    let demand = Demand {
        sequences,
        decode_rows: 2 * sequences.max(8),
        tokens: Some(4 * context),
        ..Demand::default()
    };
    let fit = Fit::find(&model, &*backend, &demand).unwrap();
    let generator = Generator::new(Engine::new(model, backend, fit), Settings::default());
    Scheduler::start(generator.unwrap()).unwrap()
}

/// Fails unless the request's grammar would let a model write `reply` and then stop.
pub fn follows_grammar(request: &mut Request, reply: &[u32]) -> Result<()> {
    let Some(grammar) = &mut request.constraint else {
        return Ok(());
    };
    for (at, &token) in reply.iter().chain(&request.stops[..1]).enumerate() {
        let mut allowed = vec![0; token as usize / 32 + 1];
        let is_masked = grammar.mask(&mut allowed).map_err(Error::Constraint)?;
        if is_masked && allowed[token as usize / 32] >> (token % 32) & 1 == 0 {
            return Err(Error::Constraint(format!(
                "it rules out token {at} of the script"
            )));
        } else if at < reply.len() {
            grammar.advance(token).map_err(Error::Constraint)?;
        }
    }
    Ok(())
}

pub struct Puppet {
    pub scheduler: Scheduler,
    pub codec: Arc<Codec>,
    /// The first of these whose cue is in a prompt's text gives the reply.
    pub lines: Vec<(String, String)>,
    /// How much longer a prompt with tools takes when none of it is cached, as on a slow machine.
    pub pause: Duration,
    /// Is told of each reply: its line, the length of its prompt, and how it went.
    pub report: fn(usize, usize, Summary),
}

/// Allows one token at a time, and then token 0.
struct Strings {
    tokens: Vec<u32>,
    done: usize,
}

impl Constraint for Strings {
    fn mask(&mut self, allowed: &mut [u32]) -> Result<bool, String> {
        let token = self.tokens.get(self.done).copied().unwrap_or(0);
        allowed[token as usize / 32] = 1 << (token % 32);
        Ok(true)
    }

    fn advance(&mut self, _: u32) -> Result<(), String> {
        self.done += 1;
        Ok(())
    }

    fn roll_back(&mut self, tokens: usize) -> Result<(), String> {
        self.done -= tokens;
        Ok(())
    }
}

impl Submit for Puppet {
    fn submit(&self, mut request: Request, mut sink: Sink) -> Result<Box<dyn Send>> {
        let (text, length) = (decode(&self.codec, &request.prompt), request.prompt.len());
        let line = self.lines.iter().position(|(cue, _)| text.contains(cue));
        let line = line.ok_or(Error::Invalid("the script has no line for this".into()))?;
        let reply = self.codec.tokenizer().encode(&self.lines[line].1).unwrap();
        follows_grammar(&mut request, &reply)?;
        let has_tools = request.constraint.is_some();

        // The model has few tokens, so many ids become one. The stop keeps 0 to itself.
        let others = self.scheduler.vocabulary() as u32 - 1;
        let fold = |id: &u32| {
            if request.stops.contains(id) {
                0
            } else {
                1 + id % others
            }
        };
        let tokens = reply.iter().map(fold).collect();
        let folded = Request {
            prompt: request.prompt.iter().map(fold).collect(),
            stops: vec![0],
            constraint: Some(Box::new(Strings { tokens, done: 0 })),
            ..request
        };
        let (mut reply, report, pause) = (reply.into_iter(), self.report, self.pause);
        let unfold = move |mut event| {
            match &mut event {
                Event::Prompt { done: 0, .. } if has_tools => std::thread::sleep(pause),
                Event::Token { token, .. } => *token = reply.next().unwrap(),
                Event::End(Ok(summary)) => report(line, length, *summary),
                _ => {}
            }
            sink(event);
        };
        Source::submit(&self.scheduler, folded, Box::new(unfold))
    }

    fn scheduler(&self) -> &Scheduler {
        &self.scheduler
    }
}

/// Changes requests on their way to a scheduler.
pub trait Submit: Send + Sync {
    fn submit(&self, request: Request, sink: Sink) -> Result<Box<dyn Send>>;

    fn scheduler(&self) -> &Scheduler;
}

pub struct Wrapped<S>(pub S);

impl<S: Submit> Source for Wrapped<S> {
    fn submit(&self, request: Request, sink: Sink) -> Result<Box<dyn Send>> {
        self.0.submit(request, sink)
    }

    fn context(&self) -> usize {
        self.0.scheduler().context()
    }

    fn counters(&self) -> Counters {
        self.0.scheduler().counters()
    }

    fn is_running(&self) -> bool {
        self.0.scheduler().is_running()
    }

    fn shut_down(&self) {
        self.0.scheduler().shut_down();
    }
}
