//! From a prompt to a streamed reply.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use rorqual_chat::{Codec, Part, ReplyDecoder};
use rorqual_engine::{Engine, Sampling};

use crate::{Model, Result};

/// Tokens that fit a model's context, from [`Model::chat_prompt`] or [`Model::raw_prompt`].
#[derive(Clone, Debug)]
pub struct Prompt {
    pub(crate) tokens: Vec<u32>,
    pub(crate) chat: bool,
}

impl Prompt {
    /// The token ids.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }
}

/// How to make a reply. Sampling values that are left out come from the model's own settings.
#[derive(Clone, Copy, Debug, Default)]
pub struct Generation {
    /// The most tokens to make, reasoning included. By default, until the context is full.
    pub max_tokens: Option<usize>,
    /// Divides the logits. Zero takes the likeliest token.
    pub temperature: Option<f32>,
    /// Keeps this many of the likeliest tokens. Zero keeps all.
    pub top_k: Option<usize>,
    /// Keeps the likeliest tokens until they hold this share of the probability.
    pub top_p: Option<f32>,
    /// Keeps the tokens with at least this share of the likeliest one's probability.
    pub min_p: Option<f32>,
    /// The same seed, prompt and device give the same reply. By default a random one.
    pub seed: Option<u64>,
}

impl Generation {
    fn sampling(&self, codec: &Codec) -> Result<Sampling> {
        let (model, plain) = (codec.sampling(), Sampling::default());
        // A filter would mean nothing if the model's default of taking the likeliest token stood.
        let filtered = self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some();
        let unset = if filtered { plain.temperature } else { 0.0 };
        let sampling = Sampling {
            temperature: self.temperature.or(model.temperature).unwrap_or(unset),
            top_k: self.top_k.or(model.top_k).unwrap_or(plain.top_k),
            top_p: self.top_p.or(model.top_p).unwrap_or(plain.top_p),
            min_p: self.min_p.or(model.min_p).unwrap_or(plain.min_p),
            seed: self.seed.unwrap_or_else(|| fastrand::u64(..)),
        };
        sampling.check()?;
        Ok(sampling)
    }
}

/// News of a reply. There is an event for each token, whose text is empty if the token ends
/// inside a character.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event<'a> {
    /// A chunk of the prompt is about to run.
    Prompt {
        /// Tokens that have run.
        done: usize,
        /// Tokens that must run, not counting those kept from the last call.
        total: usize,
    },
    /// More of the reasoning.
    Reasoning(&'a str),
    /// More of the answer.
    Answer(&'a str),
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Finish {
    /// The model ended it.
    Stop,
    /// It reached [`Generation::max_tokens`].
    MaxTokens,
    /// The context is full.
    Context,
    /// The caller broke off.
    #[default]
    Cancelled,
}

/// Tokens processed, and the time that they took.
#[derive(Clone, Copy, Debug, Default)]
pub struct Speed {
    /// How many.
    pub tokens: usize,
    /// How long.
    pub time: Duration,
}

impl Speed {
    /// Tokens a second.
    pub fn per_second(&self) -> f64 {
        self.tokens as f64 / self.time.as_secs_f64().max(f64::MIN_POSITIVE)
    }
}

/// A whole reply.
#[derive(Clone, Debug, Default)]
pub struct Reply {
    /// What the model wrote before its answer, if it reasons.
    pub reasoning: String,
    /// Empty if the reply ended during the reasoning.
    pub answer: String,
    /// The tokens of both, without the one that stopped the reply.
    pub tokens: Vec<u32>,
    /// Why it ended.
    pub finish: Finish,
    /// Tokens of the prompt that were kept from the last call.
    pub reused: usize,
    /// The rest of the prompt.
    pub prompt: Speed,
    /// The decode steps. The first token needs none.
    pub decode: Speed,
}

impl Reply {
    fn add<'a>(&mut self, part: Part, text: &'a str) -> Event<'a> {
        let (whole, event) = match part {
            Part::Reasoning => (&mut self.reasoning, Event::Reasoning(text)),
            Part::Answer => (&mut self.answer, Event::Answer(text)),
        };
        whole.push_str(text);
        event
    }
}

/// Stands still while a plan is prepared, so that speeds do not count compiling.
fn clock(engine: &Engine) -> Instant {
    Instant::now() - engine.preparation_time()
}

impl Model {
    /// Continues `prompt`, telling `listen` of each chunk and token. If that breaks, the reply ends
    /// there and the work done is kept for the next call.
    pub fn generate(
        &mut self,
        prompt: &Prompt,
        generation: &Generation,
        mut listen: impl FnMut(Event) -> ControlFlow<()>,
    ) -> Result<Reply> {
        let (engine, sequence, codec) = (&mut self.engine, self.sequence, self.text.codec()?);
        let sampling = generation.sampling(codec)?;
        engine.load(&|_| {})?;
        if generation.max_tokens.is_none_or(|most| most > 1) {
            // Any compiling is better done now than after the reply's first word.
            engine.prepare_decode(1, prompt.tokens.len() + 1)?;
        }

        let mut reply = Reply {
            reused: engine.reuse(sequence, &prompt.tokens),
            ..Reply::default()
        };
        let fresh = &prompt.tokens[reply.reused..];
        let (start, total) = (clock(engine), fresh.len());
        let output = engine.prompt(sequence, fresh, |done| {
            listen(Event::Prompt { done, total })
        })?;
        let first = output.map(|mut output| output.sample(0, &sampling));
        reply.prompt = Speed {
            tokens: engine.tokens(sequence).len().saturating_sub(reply.reused),
            time: clock(engine) - start,
        };
        let Some(mut token) = first.transpose()? else {
            return Ok(reply);
        };

        let mut decoder = match prompt.chat {
            true => ReplyDecoder::chat(codec.tokenizer(), &prompt.tokens),
            false => ReplyDecoder::plain(codec.tokenizer()),
        };
        reply.finish = loop {
            if generation.max_tokens == Some(0) {
                break Finish::MaxTokens;
            } else if codec.stops_at(token) {
                break Finish::Stop;
            }
            reply.tokens.push(token);
            let (part, text) = decoder.push(token);
            if listen(reply.add(part, &text)).is_break() {
                break Finish::Cancelled;
            } else if generation.max_tokens == Some(reply.tokens.len()) {
                break Finish::MaxTokens;
            } else if engine.tokens(sequence).len() == engine.fit().context {
                break Finish::Context;
            }
            let start = clock(engine);
            let mut output = engine.decode(&[(sequence, &[token])])?;
            token = output.sample(0, &sampling)?;
            reply.decode.tokens += 1;
            reply.decode.time += clock(engine) - start;
        };
        let (part, rest) = decoder.finish();
        if !rest.is_empty() {
            // The reply is over, whatever the listener says.
            let _ = listen(reply.add(part, &rest));
        }
        Ok(reply)
    }
}
