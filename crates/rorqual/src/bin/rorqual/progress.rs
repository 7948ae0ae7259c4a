//! Progress on standard error: a bar on a terminal, and otherwise a line now and then.

use std::cell::RefCell;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle, WeakProgressBar};
use rorqual_checkpoint::hub::{self, Part};
use rorqual_engine::{Engine, Size};
use rorqual_models::Drafting;
use rorqual_ops::ExpertSource;

const LINE_INTERVAL: Duration = Duration::from_secs(5);

/// A download of fewer bytes gets no line of its own.
const SMALL_DOWNLOAD: u64 = 16 << 20;

/// The bar on the screen, if it is still there.
static SHOWN: Mutex<Option<WeakProgressBar>> = Mutex::new(None);

/// Standard error, with the bar lifted while a line is written.
pub struct Log;

impl Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let bar = SHOWN.lock().ok().and_then(|bar| bar.as_ref()?.upgrade());
        let write = || io::stderr().write(line);
        bar.map_or_else(write, |bar| bar.suspend(write))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub struct Progress {
    bar: ProgressBar,
    last_line: Mutex<Instant>,
}

impl Progress {
    pub fn tokens(task: &'static str, total: usize) -> Self {
        Self::new(task, total as u64, "{pos}/{len} tokens")
    }

    fn bytes(task: &'static str, total: u64) -> Self {
        Self::new(task, total, "{bytes}/{total_bytes}")
    }

    pub fn new(task: &'static str, total: u64, counts: &str) -> Self {
        let template = format!("{{msg}} {{wide_bar}} {counts}, {{eta}} left");
        let bar = ProgressBar::new(total)
            .with_style(ProgressStyle::with_template(&template).expect("a valid template"))
            .with_message(task)
            .with_finish(ProgressFinish::AndClear);
        bar.tick();
        *SHOWN.lock().expect("no holder panics") = Some(bar.downgrade());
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

/// The path of a model, which is downloaded if it has a hub name and the cache lacks it.
pub fn fetch(model: &Path, part: Part) -> anyhow::Result<PathBuf> {
    let batch = RefCell::new(None);
    let show = |done: u64, total: u64| {
        let start = || {
            tracing::info!("downloading {} of {}", Size(total), model.display());
            Progress::bytes("downloading", total)
        };
        if total > SMALL_DOWNLOAD && done < total {
            (batch.borrow_mut().get_or_insert_with(start)).set(done as usize);
        } else {
            batch.take();
        }
    };
    Ok(hub::resolve_part(model, part, &show)?)
}

/// Says where a model runs, and loads its weights.
pub fn load(engine: &mut Engine) -> anyhow::Result<()> {
    let (fit, start) = (engine.fit().clone(), Instant::now());
    let (family, device) = (engine.model().family(), engine.device());
    let drafter = match engine.model().drafting() {
        Some(Drafting::Block { .. }) => " with DSpark",
        Some(Drafting::Chain) => " with MTP",
        None => "",
    };
    let context = fit.context;
    tracing::info!("{family}{drafter} on {device}, context {context} tokens");
    (fit.placement_lines().iter()).for_each(|line| tracing::info!("  {line}"));
    let progress = Progress::bytes("loading", fit.bytes_to_load());
    engine.load(&|bytes| progress.add(bytes))?;
    drop(progress);
    let seconds = start.elapsed().as_secs_f64();
    // A cache of experts starts empty.
    let loaded = Size(fit.bytes_to_load() - fit.paging().map_or(0, |it| it.cache_bytes));
    tracing::info!("loaded {loaded} in {seconds:.1} s");
    if fit
        .paging()
        .is_some_and(|it| it.source != ExpertSource::Disk)
    {
        let percent = engine.cpu_percent();
        tracing::info!("in decode the CPU computes {percent}% of the routed experts");
    }
    Ok(())
}
