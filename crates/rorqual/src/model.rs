//! A model on a device.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};

use rorqual_chat::{Chat, Codec, Message, Release, Thinking, Tokenizer};
use rorqual_checkpoint::{Checkpoint, hub};
use rorqual_engine::{Demand, Draft, Engine, Fit, Generator, Scheduler, SequenceId};
use rorqual_ops::{Backend, MAX_DECODE_ROWS};

use crate::device::choose_backend;
use crate::{Error, Options, Prompt, Result};

/// Reads the headers of a `.gguf` file, a folder of safetensors or a Hugging Face name, which is
/// downloaded if need be.
pub fn open_checkpoint(model: impl AsRef<Path>) -> Result<Checkpoint> {
    Ok(Checkpoint::open(&hub::resolve(model)?)?)
}

/// A model on a device.
///
/// What [`Self::generate`] computes is kept, so a prompt that extends an earlier one and its reply
/// costs only its new tokens.
pub struct Model {
    pub(crate) generator: Generator,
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
        let codec = self.read_codec()?;
        Ok(self.codec.get_or_init(|| codec))
    }

    fn read_codec(&self) -> Result<Codec> {
        Ok(Codec::new(self.checkpoint.text()?, self.release)?)
    }
}

/// A model that has no device yet.
struct Unplaced<'a> {
    checkpoint: Checkpoint,
    plain: rorqual_models::Model,
    /// With its drafter, and the path of that.
    drafting: Option<(rorqual_models::Model, PathBuf)>,
    options: &'a Options,
}

impl<'a> Unplaced<'a> {
    fn read(model: &Path, options: &'a Options) -> Result<Self> {
        let checkpoint = open_checkpoint(model)?;
        let plain = rorqual_models::Model::load(&checkpoint, options.precision)?;
        let mut unplaced = Self {
            checkpoint,
            plain,
            drafting: None,
            options,
        };
        if options.draft != Draft::Off {
            unplaced.drafting = unplaced.unless_optional(unplaced.find_drafter())?.flatten();
        }
        Ok(unplaced)
    }

    fn find_drafter(&self) -> Result<Option<(rorqual_models::Model, PathBuf)>> {
        let Some(drafter) = self.checkpoint.drafter(self.options.drafter.as_deref())? else {
            return Ok(None);
        };
        let model = self.plain.clone().with_drafter(&drafter)?;
        Ok(Some((model, drafter.path().to_owned())))
    }

    /// Only a drafter that was asked for by name can keep the model from running.
    fn unless_optional<T>(&self, result: Result<T>) -> Result<Option<T>> {
        match result {
            Err(cause) if self.options.drafter.is_none() => {
                tracing::warn!("going on without the model's drafter: {cause}");
                Ok(None)
            }
            result => result.map(Some),
        }
    }

    fn place(&self, backend: Box<dyn Backend>, demand: &Demand) -> Result<Engine> {
        let fit = |model| Ok(Fit::find(model, &*backend, demand)?);
        let mut placed = (&self.plain, fit(&self.plain)?);
        if let Some((model, _)) = &self.drafting
            && let Some(fit) = self.unless_optional(fit(model))?
        {
            // Drafts gain less than it costs to page a model that was whole, or to host one.
            match self.options.drafter.is_some() || fit.residence() <= placed.1.residence() {
                true => placed = (model, fit),
                false => tracing::warn!(
                    "going on without the model's drafter, as it would push weights off the \
                     device; --drafter uses it even so"
                ),
            }
        }
        Ok(Engine::new(placed.0.clone(), backend, placed.1))
    }

    fn finish(self, engine: Engine) -> Result<Model> {
        let drafter = self.drafting.iter().map(|(_, path)| &**path);
        let sources: Vec<&Path> = drafter.chain([self.checkpoint.path()]).collect();
        let settings = self.options.settings(engine.fit(), &sources);
        Ok(Model {
            generator: Generator::new(engine, settings)?,
            text: Text {
                checkpoint: self.checkpoint,
                release: self.options.release,
                codec: OnceCell::new(),
            },
        })
    }
}

impl Model {
    /// Checks a model's files (see [`open_checkpoint`]), chooses its device and checks that it
    /// fits. The weights are read by [`Self::load`], or when first needed.
    pub fn open(model: impl AsRef<Path>, options: &Options) -> Result<Self> {
        let unplaced = Unplaced::read(model.as_ref(), options)?;
        let engine = choose_backend(options, &options.demand(), |backend, demand| {
            unplaced.place(backend, demand)
        })?;
        unplaced.finish(engine)
    }

    /// As [`Self::open`], on a back end of the caller's own.
    pub fn open_on(
        backend: Box<dyn Backend>,
        model: impl AsRef<Path>,
        options: &Options,
    ) -> Result<Self> {
        let unplaced = Unplaced::read(model.as_ref(), options)?;
        let engine = unplaced.place(backend, &options.demand())?;
        unplaced.finish(engine)
    }

    /// Loads the weights, and starts a thread that runs requests from any other together. Such
    /// requests are token ids, so a model whose codec cannot be read can still serve them.
    pub fn into_scheduler(mut self) -> Result<(Scheduler, Result<Codec>)> {
        let codec = self.text.codec.take();
        let codec = codec.map_or_else(|| self.text.read_codec(), Ok);
        Ok((Scheduler::start(self.generator)?, codec))
    }

    /// The device in use, such as `cuda:0 (NVIDIA H200)`.
    pub fn device(&self) -> String {
        self.generator.engine().device()
    }

    /// The context, where the weights go, and the memory that they take.
    pub fn fit(&self) -> &Fit {
        self.generator.engine().fit()
    }

    /// The number of token ids, and so of logits in a row.
    pub fn vocabulary(&self) -> usize {
        self.generator.engine().model().vocabulary()
    }

    /// The engine beneath, for callers that work in steps. What earlier replies computed is let go.
    pub fn engine(&mut self) -> &mut Engine {
        self.generator.engine_mut()
    }

    /// Reads the weights now. `progress` is told of each batch of [`Fit::bytes_to_load`].
    pub fn load(&mut self, progress: impl Fn(u64) + Sync) -> Result<()> {
        Ok(self.engine().load(&progress)?)
    }

    /// The model's tokenizer, chat format, stop tokens and sampling defaults.
    pub fn codec(&self) -> Result<&Codec> {
        self.text.codec()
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
        let chat = Chat::new(messages, thinking);
        self.prompt(self.codec()?.prompt(&chat, self.fit().context)?, true)
    }

    /// Text to continue as it stands. The spelling of a special token stands for that token.
    pub fn raw_prompt(&self, text: &str) -> Result<Prompt> {
        self.prompt(self.codec()?.raw_prompt(text, self.fit().context)?, false)
    }

    fn prompt(&self, encoded: rorqual_chat::Prompt, chat: bool) -> Result<Prompt> {
        self.generator.engine().limits().check(0, &encoded.tokens)?;
        Ok(Prompt { encoded, chat })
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
        tokens: &[u32],
        chunks: &[usize],
        receive: impl FnMut(&[f32]) -> Result<(), E>,
    ) -> Result<(), E> {
        let engine = self.engine();
        engine.limits().check(0, tokens)?;
        let sequence = engine.open()?;
        let fed = feed(engine, (sequence, tokens), chunks, receive);
        engine.close(sequence);
        fed
    }
}

fn feed<E: From<rorqual_engine::Error>>(
    engine: &mut Engine,
    (sequence, mut tokens): (SequenceId, &[u32]),
    chunks: &[usize],
    mut receive: impl FnMut(&[f32]) -> Result<(), E>,
) -> Result<(), E> {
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
