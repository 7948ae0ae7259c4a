//! Prints timings, as tables or as JSON.

use std::cmp::Reverse;
use std::io::{self, Write};

use rorqual_engine::StepCost;
use rorqual_ops::{KernelTime, Phase, Traffic};

use super::Test;

/// One result. Scripts rely on these names.
#[derive(serde::Serialize)]
pub(super) struct Record {
    test: &'static str,
    tokens: usize,
    depth: usize,
    sequences: usize,
    rows: usize,
    tokens_per_second: f64,
    stddev: f64,
    device: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    bytes_per_step: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    bandwidth_share: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    dispatches_per_step: Option<usize>,
    #[serde(flatten)]
    paging: Option<PagingRecord>,
}

/// What paging experts cost in the timed steps.
#[derive(Clone, Copy, serde::Serialize)]
struct PagingRecord {
    /// Of the experts that the device needed, the share that its cache held.
    hit_rate: f64,
    /// The share that were fetched ahead of their use.
    foreseen_rate: f64,
    /// In one repeat.
    bytes_read: u64,
    bytes_read_per_token: u64,
    cpu_percent: u8,
}

impl Record {
    pub fn new(test: &Test, speeds: &[f64], device: String) -> Self {
        let count = speeds.len() as f64;
        let mean = speeds.iter().sum::<f64>() / count;
        let squares: f64 = speeds.iter().map(|speed| (speed - mean).powi(2)).sum();
        Self {
            test: match test.phase {
                Phase::Prompt => "pp",
                Phase::Decode => "tg",
            },
            tokens: test.tokens,
            depth: test.depth,
            sequences: test.sequences,
            rows: test.rows,
            tokens_per_second: mean,
            stddev: (squares / (count - 1.0).max(1.0)).sqrt(),
            device,
            bytes_per_step: None,
            bandwidth_share: None,
            dispatches_per_step: None,
            paging: None,
        }
    }

    /// `bandwidth` is the device's, in bytes a second.
    pub fn add_cost(&mut self, cost: StepCost, bandwidth: Option<f64>) {
        let steps_per_second = self.tokens_per_second / (self.sequences * self.rows) as f64;
        self.bytes_per_step = Some(cost.bytes);
        self.bandwidth_share = bandwidth.map(|most| cost.bytes as f64 * steps_per_second / most);
        self.dispatches_per_step = cost.dispatches;
    }

    pub fn add_traffic(&mut self, repeats: &[Traffic], cpu_percent: u8) {
        let mut sum = Traffic::default();
        repeats.iter().for_each(|&traffic| sum += traffic);
        let needed = sum.needed().max(1) as f64;
        let bytes_read = sum.bytes_read / repeats.len() as u64;
        self.paging = Some(PagingRecord {
            hit_rate: sum.hits as f64 / needed,
            foreseen_rate: sum.foreseen as f64 / needed,
            bytes_read,
            bytes_read_per_token: bytes_read / (self.tokens * self.sequences * self.rows) as u64,
            cpu_percent,
        });
    }

    fn name(&self) -> String {
        format!("{}{}", self.test, self.tokens)
    }
}

pub(super) struct Report {
    json: bool,
    needs_heading: bool,
}

impl Report {
    pub fn new(json: bool) -> Self {
        Self {
            json,
            needs_heading: true,
        }
    }

    pub fn add(&mut self, record: &Record) -> io::Result<()> {
        if self.json {
            return writeln!(io::stdout(), "{}", serde_json::to_string(record)?);
        }
        let row = |[test, rest @ ..]: [String; 12]| {
            let shown = if record.paging.is_some() { 11 } else { 8 };
            let cells = rest.map(|cell| format!("{cell:>11}"))[..shown].concat();
            writeln!(io::stdout(), "{test:<9}{}", cells.trim_end())
        };
        if std::mem::take(&mut self.needs_heading) {
            row([
                "test",
                "depth",
                "sequences",
                "rows",
                "tokens/s",
                "stddev",
                "GB/step",
                "bandwidth",
                "dispatches",
                "hit rate",
                "foreseen",
                "GB read",
            ]
            .map(String::from))?;
        }
        let gigabytes = |bytes| format!("{:.3}", bytes as f64 / 1e9);
        let percent = |share| format!("{:.1}%", 100.0 * share);
        row([
            record.name(),
            record.depth.to_string(),
            record.sequences.to_string(),
            record.rows.to_string(),
            format!("{:.2}", record.tokens_per_second),
            format!("{:.2}", record.stddev),
            record.bytes_per_step.map(gigabytes).unwrap_or_default(),
            record.bandwidth_share.map(percent).unwrap_or_default(),
            (record.dispatches_per_step.map(|count| count.to_string())).unwrap_or_default(),
            (record.paging.map(|it| percent(it.hit_rate))).unwrap_or_default(),
            (record.paging.map(|it| percent(it.foreseen_rate))).unwrap_or_default(),
            (record.paging.map(|it| gigabytes(it.bytes_read))).unwrap_or_default(),
        ])
    }

    /// Beside JSON the table goes to standard error, so that the output stays one object a line.
    pub fn add_profile(&mut self, record: &Record, times: &[KernelTime]) -> io::Result<()> {
        self.needs_heading = true;
        let (name, depth) = (record.name(), record.depth);
        let title = format!("kernels of {name} at depth {depth}");
        match self.json {
            true => write_profile(&mut io::stderr(), &title, times),
            false => write_profile(&mut io::stdout(), &title, times),
        }
    }
}

fn write_profile(out: &mut dyn Write, title: &str, times: &[KernelTime]) -> io::Result<()> {
    let mut kernels: Vec<KernelTime> = Vec::new();
    for time in times {
        match kernels.iter_mut().find(|kernel| kernel.name == time.name) {
            Some(kernel) => add(kernel, time),
            None => kernels.push(time.clone()),
        }
    }
    kernels.sort_by_key(|kernel| Reverse(kernel.time));
    let mut total = KernelTime {
        name: "total".into(),
        calls: 0,
        time: Default::default(),
        bytes: 0,
    };
    kernels.iter().for_each(|kernel| add(&mut total, kernel));

    let names = kernels.iter().map(|kernel| kernel.name.len());
    let width = names.fold(title.len(), usize::max);
    let heading = "   calls     µs/call          ms   share      GB/s";
    writeln!(out, "\n{title:<width$}{heading}")?;
    for kernel in kernels.iter().chain([&total]) {
        let (name, calls, seconds) = (&kernel.name, kernel.calls, kernel.time.as_secs_f64());
        let (each, milliseconds) = (1e6 * seconds / calls as f64, 1e3 * seconds);
        let share = 100.0 * seconds / total.time.as_secs_f64();
        let rate = kernel.bytes as f64 / seconds / 1e9;
        writeln!(
            out,
            "{name:<width$}{calls:>8}{each:>12.1}{milliseconds:>12.3}{share:>7.1}%{rate:>10.1}"
        )?;
    }
    writeln!(out)
}

fn add(sum: &mut KernelTime, more: &KernelTime) {
    sum.calls += more.calls;
    sum.time += more.time;
    sum.bytes += more.bytes;
}
