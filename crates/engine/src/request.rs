//! What a caller asks for, and what it is told.

use std::time::Duration;

use crate::{Error, Result};

/// The most likely tokens that can be reported beside a pick.
pub const MOST_LIKELIEST: usize = rorqual_ops::sampling::LIKELIEST;

/// A prompt to continue.
#[derive(Default)]
pub struct Request {
    pub prompt: Vec<u32>,
    /// Lengths of the prompt at which later prompts are likely to depart from it, such as just
    /// after the last assistant token. Each may cost a step, so give few.
    pub marks: Vec<usize>,
    /// By default, until the context is full.
    pub max_tokens: Option<usize>,
    /// Tokens that end the reply and are no part of it.
    pub stops: Vec<u32>,
    pub sampling: Sampling,
    /// Asks for each token's [`Odds`], with this many of the likeliest tokens.
    pub odds: Option<usize>,
    pub constraint: Option<Box<dyn Constraint>>,
}

/// How to choose each token. Penalties and biases come first, then the temperature, and then the
/// filters in the order of the fields.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sampling {
    /// Divides the logits. Zero, the default, takes the likeliest token.
    pub temperature: Option<f32>,
    /// Keeps this many of the likeliest tokens. Zero keeps all.
    pub top_k: Option<usize>,
    /// Keeps the likeliest tokens until they hold this share of the probability.
    pub top_p: Option<f32>,
    /// Keeps the tokens with at least this share of the likeliest one's probability.
    pub min_p: Option<f32>,
    /// The same seed, prompt and device give the same reply. By default a random one.
    pub seed: Option<u64>,
    /// Divides a positive logit, and multiplies a negative one, of each token that is in the
    /// prompt or the reply so far.
    pub repetition_penalty: Option<f32>,
    /// Is taken from the logit of each token that is in the reply so far.
    pub presence_penalty: f32,
    /// Is taken from a token's logit for each time that it is in the reply so far.
    pub frequency_penalty: f32,
    /// Is added to the logits of these tokens.
    pub bias: Vec<(u32, f32)>,
}

/// Far more than decides any pick, and small enough that sums stay finite.
const LARGEST_ADJUSTMENT: f32 = 100.0;

impl Sampling {
    /// Takes what is left unset from the publisher's defaults.
    #[must_use]
    pub fn or(self, model: rorqual_checkpoint::Sampling) -> Self {
        // A filter would mean nothing if the default of taking the likeliest token stood.
        let filtered = self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some();
        Self {
            temperature: (self.temperature.or(model.temperature)).or(filtered.then_some(1.0)),
            top_k: self.top_k.or(model.top_k),
            top_p: self.top_p.or(model.top_p),
            min_p: self.min_p.or(model.min_p),
            repetition_penalty: self.repetition_penalty.or(model.repetition_penalty),
            ..self
        }
    }

    /// Refuses values that have no meaning.
    pub fn check(&self) -> Result<()> {
        let signed = -LARGEST_ADJUSTMENT..=LARGEST_ADJUSTMENT;
        let biases = (self.bias.iter()).map(|&(_, bias)| ("a logit bias", Some(bias), &signed));
        let values = [
            ("temperature", self.temperature, &(0.0..=f32::MAX)),
            ("top-p", self.top_p, &(0.0..=1.0)),
            ("min-p", self.min_p, &(0.0..=1.0)),
            (
                "the repetition penalty",
                self.repetition_penalty,
                &(0.01..=LARGEST_ADJUSTMENT),
            ),
            ("the presence penalty", Some(self.presence_penalty), &signed),
            (
                "the frequency penalty",
                Some(self.frequency_penalty),
                &signed,
            ),
        ];
        for (name, value, allowed) in values.into_iter().chain(biases) {
            if let Some(value) = value.filter(|value| !allowed.contains(value)) {
                let most = match *allowed.end() {
                    f32::MAX => "up".into(),
                    most => format!("to {most}"),
                };
                let least = allowed.start();
                let message = format!("{name} is {value}; give a number from {least} {most}");
                return Err(Error::Invalid(message));
            }
        }
        Ok(())
    }
}

/// Limits a reply to the tokens that a grammar allows. An error fails its request alone.
///
/// It is advanced over drafted tokens, each of which its mask allowed, and rolled back over those
/// that the model then rejects. It is never advanced over one of [`Request::stops`].
pub trait Constraint: Send {
    /// Sets bit `t % 32` of word `t / 32` for each token `t` that may come next, in words that
    /// come as zeros and cover the model's vocabulary. Returns `false` instead, which is cheaper,
    /// if every token may.
    fn mask(&mut self, allowed: &mut [u32]) -> Result<bool, String>;

    fn advance(&mut self, token: u32) -> Result<(), String>;

    /// Undoes the last `tokens` advances, which are fewer than 16.
    fn roll_back(&mut self, tokens: usize) -> Result<(), String>;
}

/// News of a request.
#[derive(Debug)]
pub enum Event {
    /// Comes when the request starts, and after each chunk of its prompt but the last.
    Prompt {
        /// Tokens that came from the prefix cache.
        cached: usize,
        /// Tokens that are in place, the cached ones included.
        done: usize,
        total: usize,
    },
    Token {
        token: u32,
        odds: Option<Odds>,
    },
    /// The last event. Every request that was taken gets one.
    End(Result<Summary>),
}

/// Natural logarithms of probabilities.
#[derive(Clone, Debug, PartialEq)]
pub struct Odds {
    /// Of the token that was picked.
    pub picked: f32,
    /// The likeliest first.
    pub likeliest: Vec<(u32, f32)>,
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Finish {
    /// The model ended it.
    Stop,
    /// It reached the most tokens that were asked for.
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

/// How a request went.
#[derive(Clone, Copy, Debug, Default)]
pub struct Summary {
    /// Why it ended.
    pub finish: Finish,
    /// The time before it started.
    pub queued: Duration,
    /// Tokens of the prompt that came from the prefix cache.
    pub cached: usize,
    /// The rest of the prompt, until the first token.
    pub prompt: Speed,
    /// Tokens in the reply, without the one that stopped it.
    pub tokens: usize,
    /// The tokens picked after the first, which needs no decode step.
    pub decode: Speed,
    /// Decode steps.
    pub rounds: usize,
    /// Drafted tokens that were verified.
    pub drafted: usize,
    /// Those of them that were right.
    pub accepted: usize,
}

/// Totals since the start, and the present load.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Requests that hold a sequence.
    pub running: usize,
    pub waiting: usize,
    /// Pages that running requests hold.
    pub pages_in_use: usize,
    /// Pages that only the prefix cache holds.
    pub pages_cached: usize,
    /// Host memory that the prefix cache takes.
    pub snapshot_bytes: u64,
    /// Tokens of prompts that were computed.
    pub prompt_tokens: u64,
    /// Tokens of prompts that came from the prefix cache.
    pub cached_tokens: u64,
    pub generated_tokens: u64,
    /// Decode steps, each over all running requests.
    pub rounds: u64,
    pub drafted_tokens: u64,
    pub accepted_tokens: u64,
    /// Times that a request gave up its pages to an older one, and waited.
    pub preemptions: u64,
    /// What paging experts has cost, if any are paged.
    pub traffic: Option<rorqual_ops::Traffic>,
}
