//! Everything that one model needs for text.

use std::sync::OnceLock;

use rorqual_checkpoint::{Sampling, TextAssets};

use crate::calls::{DSML, Markup, Syntax, Tags};
use crate::grammar::Compiler;
use crate::memo::Memo;
use crate::template::Template;
use crate::{
    Chat, Effort, Error, Grammar, Release, ReplyDecoder, ReplyReader, Result, Thinking, Tokenizer,
    deepseek, shield,
};

/// Tokens are counted exactly up to this many past the context, so that a refusal can say how many
/// there are. Longer text is counted in blocks of this many bytes, so that it is refused early.
const COUNTED: usize = 1 << 19;

enum Format {
    Deepseek(Release),
    Template(Template),
    None,
}

/// The tokens that a reply continues.
#[derive(Clone, Debug)]
pub struct Prompt {
    pub tokens: Vec<u32>,
    /// The lengths at which later prompts are likely to part from this one.
    pub marks: Vec<usize>,
    opening: Opening,
}

/// What a reply begins with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Opening {
    Reasoning,
    /// The model's first token decides.
    Either,
    Answer,
}

impl Prompt {
    /// Tokens to continue as they stand.
    pub fn new(tokens: Vec<u32>) -> Self {
        Self {
            tokens,
            marks: Vec::new(),
            opening: Opening::Answer,
        }
    }

    /// Whether the reply may begin with reasoning.
    pub fn may_reason(&self) -> bool {
        self.opening != Opening::Answer
    }
}

/// A model's tokenizer, chat format, stop tokens and sampling defaults.
pub struct Codec {
    tokenizer: Tokenizer,
    format: Format,
    markup: Markup,
    /// Begins plain text.
    bos: Option<u32>,
    stops: Vec<u32>,
    sampling: Sampling,
    memo: Memo,
    compiler: OnceLock<Result<Compiler, String>>,
}

impl Codec {
    /// `release` overrides what the files of one of DeepSeek's models suggest.
    pub fn new(assets: TextAssets, release: Option<Release>) -> Result<Self> {
        let tokenizer = Tokenizer::load(&assets.tokenizer)?;
        let (format, syntax) = match (Release::of(&assets, release)?, assets.chat_template) {
            (Some(release), _) => {
                let syntax = Syntax::Dsml(Tags::of(assets.family));
                (Format::Deepseek(release), syntax)
            }
            (None, Some(source)) => {
                let ends = [assets.bos_token, assets.eos_token.clone()];
                let template = Template::new(source, ends, &tokenizer);
                let syntax = template.syntax;
                (Format::Template(template), syntax)
            }
            (None, None) => (Format::None, Syntax::Json),
        };
        let add_bos = assets.add_bos.unwrap_or(tokenizer.wants_bos);
        // A chat template ends each turn with the tokenizer's EOS, which the config may not list.
        let turn_end = assets.eos_token.and_then(|eos| tokenizer.special(&eos));
        Ok(Self {
            bos: assets.bos.filter(|_| add_bos),
            stops: assets.eos.into_iter().chain(turn_end).collect(),
            markup: Markup::new(syntax, &tokenizer),
            tokenizer,
            format,
            sampling: assets.sampling,
            memo: Memo::default(),
            compiler: OnceLock::new(),
        })
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The publisher's defaults.
    pub fn sampling(&self) -> Sampling {
        self.sampling
    }

    /// The tokens that end a reply.
    pub fn stops(&self) -> &[u32] {
        &self.stops
    }

    /// Which of DeepSeek's formats is in use, if any.
    pub fn release(&self) -> Option<Release> {
        match self.format {
            Format::Deepseek(release) => Some(release),
            _ => None,
        }
    }

    /// The model's nearest setting to one that it may not have.
    pub fn nearest(&self, thinking: Thinking) -> Thinking {
        let below_max = Thinking::Effort(Effort::High);
        let settings = [thinking, below_max, Thinking::On];
        (settings.into_iter().find(|&it| self.check(it).is_ok())).unwrap_or(Thinking::Auto)
    }

    fn check(&self, thinking: Thinking) -> Result<()> {
        let refuse = |message: &str| Err(Error::Setting(message.into()));
        match (&self.format, thinking) {
            (Format::Deepseek(release), _) => deepseek::effort_text(*release, thinking).map(drop),
            (_, Thinking::Effort(_)) => {
                refuse("only DeepSeek-V4 and V4.1 have reasoning efforts; leave out --effort")
            }
            (_, Thinking::On) if self.tokenizer.think_markers().is_none() => {
                refuse("this model has no thinking mode; leave out --think")
            }
            _ => Ok(()),
        }
    }

    /// As [`Tokenizer::encode`], after one BOS token if the model wants it.
    pub fn encode_raw(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = self.tokenizer.encode(text)?;
        if let Some(bos) = self.bos.filter(|bos| ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
        Ok(ids)
    }

    /// As [`Self::encode_raw`], but gives up on text that is far past `context`.
    pub fn raw_prompt(&self, text: &str, context: usize) -> Result<Prompt> {
        self.refuse_huge(0, text, context)?;
        Ok(Prompt::new(self.encode_raw(text)?))
    }

    /// The text of [`Self::prompt`].
    pub fn render(&self, chat: &Chat) -> Result<String> {
        self.check(chat.thinking)?;
        match &self.format {
            Format::Deepseek(release) => Ok(deepseek::render(chat, *release)?.to_string()),
            Format::Template(template) => Ok(shield::uncover(&template.render(chat)?)),
            Format::None => Err(no_template()),
        }
    }

    /// A chat, up to the start of the next reply. Turns seen lately are not tokenized again.
    /// It gives up on text that is far past `context`.
    pub fn prompt(&self, chat: &Chat, context: usize) -> Result<Prompt> {
        self.check(chat.thinking)?;
        let (tokenizer, mut tokens) = (&self.tokenizer, Vec::new());
        let add = |tokens: &mut Vec<u32>, text: &str, encode: fn(&Tokenizer, &str) -> _| {
            self.refuse_huge(tokens.len(), "", context)?;
            let encoded = self.memo.tokens(text, || {
                self.refuse_huge(tokens.len(), text, context)?;
                encode(tokenizer, text)
            })?;
            tokens.extend_from_slice(&encoded);
            Ok::<_, Error>(())
        };
        match &self.format {
            Format::Deepseek(release) => {
                let (text, specials) = deepseek::render(chat, *release)?.into_parts();
                let mut done = 0;
                for special in specials {
                    let spelling = &text[special.clone()];
                    let id = match tokenizer.special(spelling) {
                        Some(id) => id,
                        // V3.2-Exp came before this token.
                        None if spelling == DSML => continue,
                        None => {
                            let cause = format!("this model's tokenizer has no {spelling}");
                            return Err(Error::NoChat(cause));
                        }
                    };
                    add(
                        &mut tokens,
                        &text[done..special.start],
                        Tokenizer::encode_plain,
                    )?;
                    tokens.push(id);
                    done = special.end;
                }
                add(&mut tokens, &text[done..], Tokenizer::encode_plain)?;
            }
            Format::Template(template) => {
                for turn in template.turns(&template.render(chat)?, tokenizer) {
                    add(&mut tokens, turn, Tokenizer::encode_covered)?;
                }
            }
            Format::None => return Err(no_template()),
        }
        Ok(Prompt {
            marks: deepseek::marks(tokenizer, &tokens),
            opening: self.opening(&tokens, chat.thinking),
            tokens,
        })
    }

    fn opening(&self, prompt: &[u32], thinking: Thinking) -> Opening {
        let Some([open, close]) = self.tokenizer.think_markers() else {
            return Opening::Answer;
        };
        let decides = |id: &&u32| [open, close].contains(id) || self.stops.contains(id);
        match prompt.iter().rfind(decides) {
            Some(&id) if id == open => Opening::Reasoning,
            Some(&id) if id == close => Opening::Answer,
            _ if thinking == Thinking::Off => Opening::Answer,
            _ => Opening::Either,
        }
    }

    /// Fails as soon as `text`, after `counted` tokens, is plainly past the context.
    fn refuse_huge(&self, mut counted: usize, mut text: &str, context: usize) -> Result<()> {
        let most = context.saturating_add(COUNTED);
        // Text has no more tokens than bytes.
        while counted <= most && counted + text.len() > most {
            let block;
            (block, text) = text.split_at(text.floor_char_boundary(COUNTED));
            counted += self.tokenizer.encode_plain(block)?.len();
        }
        match counted > most {
            true => Err(Error::FarPastContext {
                counted: most,
                context,
            }),
            false => Ok(()),
        }
    }

    /// Reads the reply to `prompt`, which is plain text unless it was made from a `chat`.
    pub fn reader(&self, prompt: &Prompt, chat: Option<&Chat>, stops: &[String]) -> ReplyReader {
        let decoder = match chat {
            Some(_) => ReplyDecoder::chat(&self.tokenizer, &prompt.tokens),
            None => ReplyDecoder::plain(&self.tokenizer),
        };
        let tools = chat.map(Chat::callable_tools).filter(|it| !it.is_empty());
        let calls = tools.map(|tools| (self.markup.clone(), tools.into_iter().cloned().collect()));
        ReplyReader::new(decoder, calls, stops, self.release().is_none())
    }

    /// What holds the reply to `chat`'s format, tools and budget, if it has any.
    pub fn grammar(&self, prompt: &Prompt, chat: &Chat) -> Result<Option<Grammar>> {
        if !Grammar::is_needed(chat, prompt.opening) {
            return Ok(None);
        }
        let (compiler, markers) = (self.compiler()?, self.tokenizer.think_markers());
        Grammar::new(chat, prompt.opening, &self.markup, markers, compiler).map(Some)
    }

    /// Does now what the first call of [`Self::grammar`] would.
    pub fn prepare_grammars(&self) -> Result<()> {
        self.compiler().map(drop)
    }

    fn compiler(&self) -> Result<&Compiler> {
        let build = || Compiler::new(&self.tokenizer, &self.stops);
        let unusable = |cause| Error::Setting(format!("tools and formats cannot be used: {cause}"));
        self.compiler.get_or_init(build).as_ref().map_err(unusable)
    }
}

fn no_template() -> Error {
    Error::NoChat("this model has no chat template".into())
}
