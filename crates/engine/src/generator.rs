//! Turns requests into steps.
//!
//! A request waits until a slot and the pages of its prompt are available. Its prompt then runs in
//! chunks, between the rounds that decode all other requests together.

mod admit;
mod drafts;
mod job;
mod marks;
mod pace;
mod prompt;
mod round;

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::mpsc;
use std::time::Instant;

pub(crate) use self::job::Job;
use self::job::Running;
pub use self::job::Ticket;
use self::pace::Pace;
use crate::cache::PrefixCache;
use crate::draft::{Copier, Costs};
use crate::plans::Kind;
use crate::{CacheDir, Counters, Draft, Engine, Error, Event, Finish, Guesser};
use crate::{Request, Result, Summary};

/// Makes each request's guesser, from its prompt.
pub type MakeGuesser = dyn Fn(&[u32]) -> Box<dyn Guesser> + Send;

pub struct Settings {
    pub draft: Draft,
    pub guesser: Box<MakeGuesser>,
    /// Host memory for the prefix cache's snapshots of rings.
    pub snapshot_bytes: u64,
    /// Whether long prompts are cut where that lets an edited or branched one resume. A lone
    /// user's prompts only grow, and are faster without.
    pub expect_edits: bool,
    pub cache_dir: Option<CacheDir>,
    /// Requests that a [`crate::Scheduler`] lets wait when all slots are taken.
    pub queue: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            draft: Draft::Auto,
            guesser: Box::new(|_| Box::new(Copier::new())),
            snapshot_bytes: 256 << 20,
            expect_edits: true,
            cache_dir: None,
            queue: 256,
        }
    }
}

/// Runs requests together on the caller's thread, a step at a time.
pub struct Generator {
    engine: Engine,
    settings: Settings,
    cache: PrefixCache,
    waiting: VecDeque<Job>,
    /// The oldest first.
    running: Vec<Running>,
    /// Whether anything has happened that might let a waiting request start.
    changed: bool,
    /// Requests taken so far.
    taken: u64,
    pace: Pace,
    costs: Costs,
    counters: Counters,
}

impl Generator {
    pub fn new(engine: Engine, settings: Settings) -> Result<Self> {
        let dir = settings.cache_dir.as_ref();
        Ok(Self {
            cache: PrefixCache::new(&engine, settings.snapshot_bytes, dir)?,
            waiting: VecDeque::new(),
            running: Vec::new(),
            changed: false,
            taken: 0,
            pace: Pace::new(engine.fit().prompt_rows, engine.fit().streams_experts()),
            costs: Costs::default(),
            counters: Counters::default(),
            engine,
            settings,
        })
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// For steps of the caller's own. The prefix cache gives up its pages to them.
    pub fn engine_mut(&mut self) -> &mut Engine {
        self.cache.clear(&mut self.engine);
        &mut self.engine
    }

    /// Ends every request, and forgets what is cached on the device.
    pub fn into_engine(mut self) -> Engine {
        while !self.running.is_empty() {
            self.save(0);
            self.end(0, Err(Error::Stopped));
        }
        self.cache.clear(&mut self.engine);
        self.engine
    }

    pub(crate) fn queue(&self) -> usize {
        self.settings.queue
    }

    /// Loads the weights, and prepares every plan that a request could need.
    pub fn prepare(&mut self) -> Result<()> {
        let kinds = Kind::of_generation(self.engine.model());
        self.engine.prepare(&kinds, None)
    }

    /// Runs a request to its end, telling `listen` of its progress and tokens. If that breaks, the
    /// reply ends there.
    pub fn generate(
        &mut self,
        request: Request,
        mut listen: impl FnMut(Event) -> ControlFlow<()>,
    ) -> Result<Summary> {
        let (sender, events) = mpsc::channel();
        let mut ticket = Some(self.submit(request, move |event| drop(sender.send(event)))?);
        let mut unheard = 0;
        loop {
            self.step();
            for event in events.try_iter() {
                match event {
                    Event::End(Ok(summary)) if ticket.is_none() => {
                        return Ok(Summary {
                            finish: Finish::Cancelled,
                            tokens: summary.tokens - unheard,
                            ..summary
                        });
                    }
                    Event::End(end) => return end,
                    // A round may have made more.
                    Event::Token { .. } if ticket.is_none() => unheard += 1,
                    event => drop(ticket.take_if(|_| listen(event).is_break())),
                }
            }
        }
    }

    /// Refuses a request at once, or takes it. `sink` runs within [`Self::step`].
    pub fn submit(
        &mut self,
        request: Request,
        sink: impl FnMut(Event) + Send + 'static,
    ) -> Result<Ticket> {
        let (job, ticket) = Job::new(request, self.engine.limits(), Box::new(sink))?;
        self.enqueue(job);
        Ok(ticket)
    }

    pub(crate) fn enqueue(&mut self, mut job: Job) {
        self.taken += 1;
        job.number = self.taken;
        self.waiting.push_back(job);
        self.changed = true;
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    /// Starts what can be started, or else runs one chunk of a prompt or one round.
    pub fn step(&mut self) {
        self.end_cancelled();
        if std::mem::take(&mut self.changed) && self.admit() {
            return;
        }
        let decoding = self.running.iter().any(|it| it.is_decoding(&self.engine));
        match self.next_prompt() {
            Some(index) if !decoding || self.pace.prompt_is_due() => self.chunk(index, decoding),
            _ if decoding => self.round(),
            _ => {}
        }
    }

    pub fn counters(&self) -> Counters {
        let pages = &self.engine.sequences.pages;
        Counters {
            running: self.running.len(),
            waiting: self.waiting.len(),
            pages_in_use: pages.in_use(),
            pages_cached: pages.available() - pages.free(),
            snapshot_bytes: self.cache.snapshot_bytes(),
            traffic: self.engine.traffic(),
            ..self.counters
        }
    }

    /// Stands still while a plan is prepared, so that speeds do not count compiling.
    fn now(&self) -> Instant {
        Instant::now() - self.engine.preparation_time()
    }

    fn end_cancelled(&mut self) {
        while let Some(index) = self.running.iter().position(|it| it.job.is_cancelled()) {
            self.end(index, Ok(Finish::Cancelled));
        }
        while let Some(index) = self.waiting.iter().position(Job::is_cancelled) {
            let mut job = self.waiting.remove(index).expect("it was just found");
            job.end(Ok(Finish::Cancelled));
            self.changed = true;
        }
    }

    /// Lets later prompts resume from where a running request is.
    fn save(&mut self, index: usize) {
        let running = &mut self.running[index];
        let length = self.engine.tokens(running.sequence).len();
        running.save(length, &mut self.cache, &mut self.engine);
    }

    /// The caller hears first, so that it does not wait for the snapshot.
    fn end(&mut self, index: usize, result: Result<Finish>) {
        let sound = result.is_ok();
        self.running[index].job.end(result);
        if sound {
            self.save(index);
        }
        self.release(index);
    }

    fn release(&mut self, index: usize) -> Job {
        let running = self.running.remove(index);
        self.engine.close(running.sequence);
        self.changed = true;
        running.job
    }
}
