//! The `bench` command.

mod report;

use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::builder::RangedU64ValueParser;
use rorqual_engine::{Demand, Engine, Residence, Rows, Sampling, SequenceId};
use rorqual_ops::{KernelTime, MAX_DECODE_ROWS, Phase, Traffic};

use self::report::{Record, Report};
use crate::model_args::{FilterArgs, ModelArgs};
use crate::progress::{self, Progress};

/// Far past any context, and small enough that sums and products of the flags cannot overflow.
const MOST_TOKENS: u64 = 1 << 32;
const MOST_SEQUENCES: u64 = 1024;

#[derive(clap::Args)]
#[command(after_help = "Decode steps take the likeliest token unless a sampling flag is given.")]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// Prompt lengths to time (0: none)
    #[arg(short, long, value_name = "N,...", value_delimiter = ',', default_value = "512",
          value_parser = within(0, MOST_TOKENS))]
    prompt: Vec<usize>,
    /// Decode steps to time (0: none)
    #[arg(short = 'n', long, value_name = "N,...", value_delimiter = ',', default_value = "128",
          value_parser = within(0, MOST_TOKENS))]
    steps: Vec<usize>,
    /// Tokens really processed before timing begins
    #[arg(short, long, value_name = "N,...", value_delimiter = ',', default_value = "0",
          value_parser = within(0, MOST_TOKENS))]
    depth: Vec<usize>,
    /// Repeats, after a warm-up
    #[arg(short, long, value_name = "N", default_value = "3")]
    repeats: NonZeroUsize,
    /// Different sequences decoded together
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "1",
          value_parser = within(1, MOST_SEQUENCES))]
    sequences: Vec<usize>,
    /// Rows per sequence in each decode step, as when a draft is verified
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "1",
          value_parser = within(1, MAX_DECODE_ROWS as u64))]
    rows: Vec<usize>,
    #[command(flatten)]
    filters: FilterArgs,
    /// Time and bytes per kernel
    #[arg(long)]
    profile: bool,
    /// One object per line, in place of the table
    #[arg(long)]
    json: bool,
}

fn within(least: u64, most: u64) -> RangedU64ValueParser<usize> {
    (least..=most).into()
}

#[derive(Clone, Copy)]
struct Test {
    phase: Phase,
    /// A prompt's length, or the number of decode steps.
    tokens: usize,
    depth: usize,
    sequences: usize,
    rows: usize,
}

impl Test {
    /// The length of each sequence when the test is over.
    fn end(&self) -> usize {
        self.depth + self.tokens * self.rows
    }

    fn step_rows(&self) -> usize {
        self.sequences * self.rows
    }
}

impl Args {
    fn tests(&self) -> Vec<Test> {
        let mut tests = Vec::new();
        for &depth in &self.depth {
            let test = |phase, tokens, sequences, rows| Test {
                phase,
                tokens,
                depth,
                sequences,
                rows,
            };
            tests.extend(self.prompt.iter().map(|&p| test(Phase::Prompt, p, 1, 1)));
            for &steps in &self.steps {
                for &sequences in &self.sequences {
                    let decode = |&rows| test(Phase::Decode, steps, sequences, rows);
                    tests.extend(self.rows.iter().map(decode));
                }
            }
        }
        tests.retain(|test| test.tokens > 0);
        tests
    }
}

pub fn bench(args: &Args) -> Result<()> {
    let tests = args.tests();
    ensure!(!tests.is_empty(), "nothing to time; give -p or -n above 0");
    let most = |size: &dyn Fn(&Test) -> usize| tests.iter().map(size).max().unwrap_or(0);
    let (longest, sequences) = (most(&Test::end), most(&|test| test.sequences));
    // Sequences stay at their depth between tests, so each needs room for its own longest.
    let room = |index| most(&|test| test.end() * usize::from(index < test.sequences));
    let options = args.model.options();
    let demand = Demand {
        context: options.context.or(Some(longest)),
        sequences,
        tokens: Some((0..sequences).map(room).sum()),
        decode_rows: most(&Test::step_rows),
        ..options.demand()
    };

    let checkpoint = rorqual::open_checkpoint(args.model.path()?)?;
    let model = rorqual_models::Model::load(&checkpoint, options.precision)?;
    let mut engine = rorqual::choose_engine(model, &options, &demand)?.without_foresight();
    engine.limits().check_length(longest)?;
    // This needs memory of its own, which the weights may not leave.
    let decodes = tests.iter().any(|test| test.phase == Phase::Decode);
    // The device's bandwidth is not what limits a model that is partly elsewhere.
    let bounded = decodes && engine.fit().residence() == Residence::Whole;
    let bandwidth = bounded.then(|| engine.bandwidth()).transpose()?;
    progress::load(&mut engine)?;

    let mut bench = Bench {
        ids: (0..sequences)
            .map(|_| engine.open())
            .collect::<Result<_, _>>()?,
        rng: fastrand::Rng::with_seed(0),
        sampling: Sampling {
            seed: Some(0),
            ..args.filters.sampling().or(Default::default())
        },
        engine,
    };
    let mut report = Report::new(args.json);
    for test in &tests {
        bench.measure(test)?;
        let repeats = (0..args.repeats.get()).map(|_| bench.measure(test));
        let (speeds, traffic): (Vec<_>, Vec<_>) = repeats.collect::<Result<_>>()?;
        let mut record = Record::new(test, &speeds, bench.engine.device());
        if bench.engine.traffic().is_some() {
            record.add_traffic(&traffic, bench.engine.cpu_percent());
        }
        if test.phase == Phase::Decode {
            let cost = bench.engine.decode_cost(test.step_rows(), test.end())?;
            record.add_cost(cost, bandwidth);
        }
        report.add(&record)?;
        if args.profile {
            report.add_profile(&record, &bench.profile(test)?)?;
        }
    }
    Ok(())
}

struct Bench {
    engine: Engine,
    ids: Vec<SequenceId>,
    rng: fastrand::Rng,
    sampling: Sampling,
}

impl Bench {
    fn random_tokens(&mut self, count: usize) -> Vec<u32> {
        let vocabulary = self.engine.model().vocabulary() as u32;
        Vec::from_fn(count, |_| self.rng.u32(..vocabulary))
    }

    fn prompt(&mut self, id: SequenceId, tokens: &[u32], progress: impl Fn(usize)) -> Result<()> {
        let output = self.engine.prompt(id, tokens, |done| {
            progress(done);
            ControlFlow::Continue(())
        })?;
        output.expect("nothing cancels the prompt").picks(0)?;
        Ok(())
    }

    /// Brings the test's sequences to its depth, processing only tokens that they have not had,
    /// and returns the tokens for the test itself.
    fn set_up(&mut self, test: &Test) -> Result<Vec<u32>> {
        for index in 0..test.sequences {
            let id = self.ids[index];
            self.engine.rewind_for_timing(id, test.depth);
            let missing = test.depth - self.engine.tokens(id).len();
            if missing > 0 {
                let tokens = self.random_tokens(missing);
                let progress = Progress::tokens("reaching depth", missing);
                self.prompt(id, &tokens, |done| progress.set(done))?;
            }
        }
        Ok(self.random_tokens(test.tokens * test.step_rows()))
    }

    /// Runs a test once, and gives its tokens a second and what paging cost in that time.
    fn measure(&mut self, test: &Test) -> Result<(f64, Traffic)> {
        let tokens = self.set_up(test)?;
        let before = self.engine.traffic().unwrap_or_default();
        let start = Instant::now();
        match test.phase {
            Phase::Prompt => self.prompt(self.ids[0], &tokens, |_| {})?,
            Phase::Decode => {
                for step in tokens.chunks(test.step_rows()) {
                    let batch = batch(&self.ids, step, test.rows);
                    let output = self.engine.sample(&batch, &self.sampling)?;
                    for sequence in 0..test.sequences {
                        output.picks(sequence)?;
                    }
                }
            }
        }
        let speed = tokens.len() as f64 / start.elapsed().as_secs_f64();
        let after = self.engine.traffic().unwrap_or_default();
        Ok((speed, after.since(before)))
    }

    /// The kernels of a whole prompt, or of the first decode step.
    fn profile(&mut self, test: &Test) -> Result<Vec<KernelTime>> {
        let tokens = self.set_up(test)?;
        if test.phase == Phase::Decode {
            let step = batch(&self.ids, &tokens[..test.step_rows()], test.rows);
            return Ok(self.engine.profile(Phase::Decode, &step, &self.sampling)?);
        }
        let mut times = Vec::new();
        for chunk in tokens.chunks(self.engine.fit().prompt_rows) {
            let step = [(self.ids[0], chunk)];
            times.extend(self.engine.profile(Phase::Prompt, &step, &self.sampling)?);
        }
        Ok(times)
    }
}

/// Deals `rows` tokens to each sequence in turn.
fn batch<'a>(ids: &[SequenceId], tokens: &'a [u32], rows: usize) -> Vec<Rows<'a>> {
    ids.iter().copied().zip(tokens.chunks(rows)).collect()
}
