//! A model on a device.

use std::cell::OnceCell;
use std::path::Path;

use rorqual_chat::{Codec, Message, Release, Thinking, Tokenizer};
use rorqual_checkpoint::{Checkpoint, hub};
use rorqual_engine::{Demand, Engine, Fit, SequenceId};
use rorqual_ops::{Backend, MAX_DECODE_ROWS, Precision};

use crate::{Device, Error, Prompt, Result, choose_engine};

/// Text is counted in blocks of this many bytes, so that a huge input is refused early.
const COUNTED_BLOCK: usize = 1 << 20;

/// How to open a model.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// Where it runs.
    pub device: Device,
    /// Threads of the CPU back end.
    pub threads: Option<usize>,
    /// The longest sequence. By default the model's own, or what fits.
    pub context: Option<usize>,
    /// The tuned path, or f32 throughout.
    pub precision: Precision,
    /// Bytes for weights, caches and scratch. By default what the device can safely give.
    pub memory: Option<u64>,
    /// Which release of DeepSeek-V4 this is, where its files mislead.
    pub release: Option<Release>,
}

impl Options {
    /// Room for one sequence.
    pub fn demand(&self) -> Demand {
        Demand {
            context: self.context,
            memory: self.memory,
            ..Demand::default()
        }
    }
}

/// Reads the headers of a `.gguf` file, a folder of safetensors or a Hugging Face name, which is
/// downloaded if need be.
pub fn open_checkpoint(model: impl AsRef<Path>) -> Result<Checkpoint> {
    Ok(Checkpoint::open(&hub::resolve(model)?)?)
}

/// A model on a device, with one sequence.
///
/// The sequence is kept between calls of [`Self::generate`], so a prompt that extends the last
/// one and its reply costs only its new tokens.
pub struct Model {
    pub(crate) engine: Engine,
    pub(crate) sequence: SequenceId,
    pub(crate) text: Text,
}

/// The tokenizer and chat format, read on first use since logits need neither.
pub(crate) struct Text {
    checkpoint: Checkpoint,
    release: Option<Release>,
    codec: OnceCell<Codec>,
}

impl Text {
    pub fn codec(&self) -> Result<&Codec> {
        if let Some(codec) = self.codec.get() {
            return Ok(codec);
        }
        let codec = Codec::new(self.checkpoint.text()?, self.release)?;
        Ok(self.codec.get_or_init(|| codec))
    }
}

impl Model {
    /// Checks a model's files (see [`open_checkpoint`]), chooses its device and checks that it
    /// fits. The weights are read by [`Self::load`], or when first needed.
    pub fn open(model: impl AsRef<Path>, options: &Options) -> Result<Self> {
        Self::assemble(model, options, |model| {
            choose_engine(model, options, &options.demand())
        })
    }

    /// As [`Self::open`], on a back end of the caller's own.
    pub fn open_on(
        backend: Box<dyn Backend>,
        model: impl AsRef<Path>,
        options: &Options,
    ) -> Result<Self> {
        Self::assemble(model, options, |model| {
            let fit = Fit::find(&model, &*backend, &options.demand())?;
            Ok(Engine::new(model, backend, fit))
        })
    }

    fn assemble(
        model: impl AsRef<Path>,
        options: &Options,
        place: impl FnOnce(rorqual_models::Model) -> Result<Engine>,
    ) -> Result<Self> {
        let checkpoint = open_checkpoint(model)?;
        let mut engine = place(rorqual_models::Model::load(&checkpoint, options.precision)?)?;
        Ok(Self {
            sequence: engine.open()?,
            engine,
            text: Text {
                checkpoint,
                release: options.release,
                codec: OnceCell::new(),
            },
        })
    }

    /// The device in use, such as `cuda:0 (NVIDIA H200)`.
    pub fn device(&self) -> String {
        self.engine.device()
    }

    /// The context, and the memory that the model takes.
    pub fn fit(&self) -> &Fit {
        self.engine.fit()
    }

    /// The number of token ids, and so of logits in a row.
    pub fn vocabulary(&self) -> usize {
        self.engine.model().vocabulary()
    }

    /// The engine beneath, for callers that work in steps.
    pub fn engine(&mut self) -> &mut Engine {
        &mut self.engine
    }

    /// Reads the weights now. `progress` is told of each batch of their [`Fit::weights`] bytes.
    pub fn load(&mut self, progress: impl Fn(u64) + Sync) -> Result<()> {
        Ok(self.engine.load(&progress)?)
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        Ok(self.text.codec()?.tokenizer())
    }

    /// The tokens of plain text, after a BOS token if the model wants one.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.text.codec()?.encode_raw(text)?)
    }

    /// A chat in the model's own format, up to the start of its next reply.
    pub fn chat_prompt(&self, messages: &[Message], thinking: Thinking) -> Result<Prompt> {
        self.refuse_huge(messages.iter().map(|message| &*message.content))?;
        self.prompt(self.text.codec()?.encode_chat(messages, thinking)?, true)
    }

    /// Text to continue as it stands. The spelling of a special token stands for that token.
    pub fn raw_prompt(&self, text: &str) -> Result<Prompt> {
        self.refuse_huge([text])?;
        self.prompt(self.encode(text)?, false)
    }

    fn prompt(&self, tokens: Vec<u32>, chat: bool) -> Result<Prompt> {
        self.engine.check(0, &tokens)?;
        Ok(Prompt { tokens, chat })
    }

    /// Stops tokenizing as soon as the text is plainly past the context.
    fn refuse_huge<'a>(&self, texts: impl IntoIterator<Item = &'a str>) -> Result<()> {
        let context = self.fit().context;
        let mut tokens = 0;
        for mut text in texts {
            while text.len() > COUNTED_BLOCK {
                let block;
                (block, text) = text.split_at(text.floor_char_boundary(COUNTED_BLOCK));
                tokens += self.tokenizer()?.encode(block)?.len();
                if tokens > context + context / 8 {
                    return Err(Error::FarPastContext(context));
                }
            }
        }
        Ok(())
    }

    /// The logits at every position of `tokens`, as `[tokens, vocabulary]`.
    pub fn logits(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        let mut logits = Vec::new();
        self.stream_logits(tokens, &[], |rows| {
            logits.extend_from_slice(rows);
            Ok::<_, Error>(())
        })?;
        Ok(logits)
    }

    /// As [`Self::logits`], but hands the rows to `receive` as they are made.
    ///
    /// The tokens are fed in pieces of the sizes in `chunks`, the last repeating, or else in one
    /// piece. Pieces of up to 16 go through the decode kernels, and others the prompt kernels.
    pub fn stream_logits<E: From<rorqual_engine::Error>>(
        &mut self,
        mut tokens: &[u32],
        chunks: &[usize],
        mut receive: impl FnMut(&[f32]) -> Result<(), E>,
    ) -> Result<(), E> {
        let (engine, sequence) = (&mut self.engine, self.sequence);
        engine.check(0, tokens)?;
        engine.rewind(sequence, 0);
        let (mut sizes, mut size) = (chunks.iter().copied(), tokens.len());
        while !tokens.is_empty() {
            size = sizes.next().unwrap_or(size);
            let piece;
            (piece, tokens) = tokens.split_at(size.min(tokens.len()));
            if piece.len() <= MAX_DECODE_ROWS {
                receive(engine.decode(&[(sequence, piece)])?.logits(0)?)?;
            } else {
                engine.score(sequence, piece, &mut receive)?;
            }
        }
        Ok(())
    }
}
