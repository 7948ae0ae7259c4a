//! Everything that one model needs for text.

use rorqual_checkpoint::{Family, Sampling, TextAssets};

use crate::reply::THINK_START;
use crate::template::Template;
use crate::{Error, Message, Release, Result, Thinking, Tokenizer, deepseek};

enum Format {
    DeepseekV4(Release),
    Template(Template),
    None,
}

/// A model's tokenizer, chat format, stop tokens and sampling defaults.
pub struct Codec {
    tokenizer: Tokenizer,
    format: Format,
    /// Begins plain text.
    bos: Option<u32>,
    stops: Vec<u32>,
    sampling: Sampling,
}

impl Codec {
    /// `release` overrides what the files of a DeepSeek-V4 suggest.
    pub fn new(assets: TextAssets, release: Option<Release>) -> Result<Self> {
        let tokenizer = Tokenizer::load(&assets.tokenizer)?;
        let mut sampling = assets.sampling;
        let format = if assets.family == Family::DeepseekV4 {
            // DeepSeek advises this for every release, and GGUF files often leave it out.
            sampling.temperature.get_or_insert(1.0);
            Format::DeepseekV4(release.unwrap_or_else(|| deepseek::release(&assets)))
        } else if let Some(source) = assets.chat_template {
            Format::Template(Template {
                source,
                bos: assets.bos_token,
                eos: assets.eos_token.clone(),
            })
        } else {
            Format::None
        };
        let add_bos = assets.add_bos.unwrap_or(tokenizer.wants_bos);
        // A chat template ends each turn with the tokenizer's EOS, which the config may not list.
        let turn_end = assets.eos_token.and_then(|eos| tokenizer.special(&eos));
        Ok(Self {
            bos: assets.bos.filter(|_| add_bos),
            stops: assets.eos.into_iter().chain(turn_end).collect(),
            tokenizer,
            format,
            sampling,
        })
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The publisher's defaults.
    pub fn sampling(&self) -> Sampling {
        self.sampling
    }

    /// Whether `token` ends a reply.
    pub fn stops_at(&self, token: u32) -> bool {
        self.stops.contains(&token)
    }

    /// As [`Tokenizer::encode`], after one BOS token if the model wants it.
    pub fn encode_raw(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = self.tokenizer.encode(text)?;
        if let Some(bos) = self.bos.filter(|bos| ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
        Ok(ids)
    }

    /// A chat, up to the start of the next reply.
    pub fn encode_chat(&self, messages: &[Message], thinking: Thinking) -> Result<Vec<u32>> {
        let tokenizer = &self.tokenizer;
        match (&self.format, thinking) {
            (Format::None, _) => Err(Error::NoChat("this model has no chat template".into())),
            (Format::DeepseekV4(release), _) => {
                deepseek::encode(tokenizer, messages, thinking, *release)
            }
            (_, Thinking::Effort(_)) => Err(Error::Thinking(
                "only DeepSeek-V4 has reasoning efforts; leave out --effort",
            )),
            (_, Thinking::On) if tokenizer.special(THINK_START).is_none() => Err(Error::Thinking(
                "this model has no thinking mode; leave out --think",
            )),
            (Format::Template(template), _) => template.encode(tokenizer, messages, thinking),
        }
    }
}
