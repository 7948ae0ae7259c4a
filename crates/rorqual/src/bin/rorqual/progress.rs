//! Progress on standard error: a bar on a terminal, and otherwise a line now and then.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rorqual_engine::{Engine, Size};

const LINE_INTERVAL: Duration = Duration::from_secs(5);

pub struct Progress {
    bar: ProgressBar,
    last_line: Mutex<Instant>,
}

impl Progress {
    pub fn tokens(task: &'static str, total: usize) -> Self {
        Self::new(task, total as u64, "{pos}/{len} tokens")
    }

    fn new(task: &'static str, total: u64, counts: &str) -> Self {
        let template = format!("{{msg}} {{wide_bar}} {counts}, {{eta}} left");
        let bar = ProgressBar::new(total)
            .with_style(ProgressStyle::with_template(&template).expect("a valid template"))
            .with_message(task)
            .with_finish(ProgressFinish::AndClear);
        bar.tick();
        Self {
            bar,
            last_line: Mutex::new(Instant::now()),
        }
    }

    pub fn set(&self, done: usize) {
        self.add(done as u64 - self.bar.position());
    }

    pub fn add(&self, more: u64) {
        self.bar.inc(more);
        if self.bar.is_hidden()
            && let Ok(mut last_line) = self.last_line.try_lock()
            && last_line.elapsed() >= LINE_INTERVAL
        {
            *last_line = Instant::now();
            let percent = 100 * self.bar.position() / self.bar.length().unwrap_or(0).max(1);
            tracing::info!("{}: {percent}%", self.bar.message());
        }
    }
}

/// Says where a model runs, and loads its weights.
pub fn load(engine: &mut Engine) -> anyhow::Result<()> {
    let (fit, start) = (*engine.fit(), Instant::now());
    let (family, device) = (engine.model().family(), engine.device());
    tracing::info!("{family} on {device}, context {} tokens", fit.context);
    let progress = Progress::new("loading", fit.weights, "{bytes}/{total_bytes}");
    engine.load(&|bytes| progress.add(bytes))?;
    drop(progress);
    let seconds = start.elapsed().as_secs_f64();
    tracing::info!("loaded {} in {seconds:.1} s", Size(fit.weights));
    Ok(())
}
