//! The `doctor` command.

mod layer;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rorqual::{Backend, Options};
use rorqual_engine::{Demand, Fit, Size};
use rorqual_gpu::{Api, Fallback, first_departure};
use rorqual_models::{Logits, Model, Picking};
use rorqual_ops::reference::Reference;
use rorqual_ops::{KernelTime, Phase, Shape, cases};

use crate::model_args::DeviceArgs;
use crate::progress::Progress;

/// Deep enough that every family selects among its keys.
const MODEL_CONTEXT: usize = 8192;

/// The reference takes seconds for each row of a large model.
const MODEL_ROWS: usize = 2;

#[derive(clap::Args)]
pub struct Args {
    /// Also run a few tokens of this model beside the reference operations
    model: Option<PathBuf>,
    #[command(flatten)]
    device: DeviceArgs,
    /// Only the checks whose names hold one of these, such as q8_0, select/, speed or model
    #[arg(long, value_name = "PARTS", value_delimiter = ',')]
    only: Vec<String>,
}

/// Writes each finding as it comes, since a broken driver may end the process.
#[derive(Default)]
struct Report {
    failures: usize,
}

impl Report {
    fn line(&self, name: &str, value: impl std::fmt::Display) -> io::Result<()> {
        writeln!(io::stdout(), "{name:<11}{value}")
    }

    fn failure(&mut self, why: impl std::fmt::Display) -> io::Result<()> {
        self.failures += 1;
        self.line("FAILED", why)
    }
}

pub fn doctor(args: &Args) -> Result<()> {
    let wanted = |name: &str| args.only.is_empty() || args.only.iter().any(|it| name.contains(it));
    let mut table = cases::all();
    table.retain(|case| wanted(&case.name));
    let model = args.model.as_ref().filter(|_| wanted("model"));
    ensure!(
        !table.is_empty() || wanted("speed") || model.is_some(),
        "no check's name holds any of {:?}; try an operation or a format, such as experts/ or q8_0",
        args.only
    );
    let (options, mut report) = (args.device.options(), Report::default());
    let model = model.map(|path| read_model(args, path)).transpose()?;

    list_devices(&report)?;
    let mut backend: Box<dyn Backend> = match options.device.open_gpu()? {
        Some(gpu) => {
            report.line("driver", gpu.driver())?;
            report.line("profile", format_args!("{:?}", gpu.kernel_profile()))?;
            Box::new(gpu)
        }
        None => rorqual::open_cpu(options.threads)?,
    };
    let (name, memory) = (backend.name(), Size(backend.memory()));
    report.line("checking", format_args!("{name}, with {memory} to use"))?;

    if !table.is_empty() {
        let progress = Progress::new("checking kernels", table.len() as u64, "{pos}/{len} cases");
        let verdicts = table.iter().map(|case| case.check(&mut *backend));
        for why in verdicts
            .inspect(|_| progress.add(1))
            .filter_map(Result::err)
        {
            report.failure(why)?;
        }
        drop(progress);
        let (all, passed) = (table.len(), table.len() - report.failures);
        report.line("kernels", format_args!("{passed} of {all} cases pass"))?;
    }
    if wanted("speed") {
        match measure(&mut *backend) {
            Ok((bandwidth, steps)) => write_speeds(&report, bandwidth, steps)?,
            Err(why) => report.failure(format_args!("measuring speed: {why}"))?,
        }
    }
    drop(backend);
    if let Some(model) = model {
        check_model(&mut report, &model, &options)?;
    }
    ensure!(
        report.failures == 0,
        "{} of the checks failed; please report this, with the output above",
        report.failures
    );
    Ok(report.line("result", "all is well")?)
}

fn read_model(args: &Args, path: &Path) -> Result<Model> {
    let checkpoint = rorqual::open_checkpoint(args.device.fetch(path)?)?;
    Ok(Model::load(&checkpoint, args.device.options().precision)?)
}

fn list_devices(report: &Report) -> io::Result<()> {
    use std::env::consts::{ARCH, OS};
    let version = env!("CARGO_PKG_VERSION");
    report.line("rorqual", format_args!("{version} on {OS} {ARCH}"))?;
    for api in Api::ALL {
        match rorqual_gpu::adapters(api) {
            Err(why) => report.line(&api.to_string(), format_args!("unusable: {why}"))?,
            Ok(found) if found.is_empty() => report.line(&api.to_string(), "none")?,
            Ok(found) => found.iter().try_for_each(|adapter| {
                let kind = if adapter.software { ", software" } else { "" };
                let facts = format!("{}, {}{kind}", adapter.name, Size(adapter.memory));
                report.line(&format!("{api}:{}", adapter.index), facts)
            })?,
        }
    }
    Ok(())
}

/// What a step was, and its kernels.
type Timed = (String, Vec<KernelTime>);

fn measure(backend: &mut dyn Backend) -> rorqual_ops::Result<(f64, Vec<Timed>)> {
    Ok((backend.bandwidth()?, layer::time(backend)?))
}

fn write_speeds(report: &Report, bandwidth: f64, steps: Vec<Timed>) -> io::Result<()> {
    report.line("bandwidth", format_args!("{:.1} GB/s", bandwidth / 1e9))?;
    let mut out = io::stdout();
    for (title, mut kernels) in steps {
        kernels.push(KernelTime {
            name: "total".into(),
            calls: kernels.iter().map(|kernel| kernel.calls).sum(),
            time: kernels.iter().map(|kernel| kernel.time).sum(),
            bytes: kernels.iter().map(|kernel| kernel.bytes).sum(),
        });
        writeln!(out, "\n{title}\ncalls          µs  bandwidth  kernel")?;
        for kernel in kernels {
            let (calls, seconds) = (kernel.calls, kernel.time.as_secs_f64());
            // Only weights are counted, and some kernels read none.
            let share = match kernel.bytes {
                0 => String::new(),
                bytes => format!("{:.1}%", 100.0 * bytes as f64 / seconds / bandwidth),
            };
            let (micros, name) = (1e6 * seconds, kernel.name);
            writeln!(out, "{calls:>5}{micros:>12.1}{share:>11}  {name}")?;
        }
    }
    writeln!(out)
}

fn check_model(report: &mut Report, model: &Model, options: &Options) -> Result<()> {
    let Some(gpu) = options.device.open_gpu()? else {
        let mut cpu = rorqual::open_cpu(options.threads)?;
        return compare(report, model, &options.demand(), &mut *cpu);
    };
    let mut backend: Fallback = rorqual::with_fallback(gpu, options.threads).checking_anew();
    let demand = rorqual::beside_host(&options.demand())?;
    compare(report, model, &demand, &mut backend)?;
    let mut warnings = backend.warnings().iter();
    Ok(warnings.try_for_each(|warning| report.failure(warning))?)
}

fn compare(
    report: &mut Report,
    model: &Model,
    demand: &Demand,
    backend: &mut dyn Backend,
) -> Result<()> {
    let context = (demand.context).unwrap_or(MODEL_CONTEXT.min(model.context()));
    let demand = Demand {
        context: Some(context),
        ..*demand
    };
    let fit = Fit::find(model, backend, &demand)?;
    for line in fit.placement_lines() {
        report.line("placement", format_args!("{line}"))?;
    }
    let capacity = fit.capacity;
    backend.load(&fit.inventory(model), capacity, &|_| {})?;
    for phase in [Phase::Decode, Phase::Prompt] {
        let shape = Shape {
            phase,
            rows: MODEL_ROWS,
            context,
        };
        let plan = model.plan(shape, Logits::All, Picking::Greedy).plan;
        let plan = plan.placed(&fit.placement);
        let name = format!("{}, {phase:?} kernels", model.family());
        // The comparison reads every buffer, which calls for other variants than a real step's.
        backend.foresee(&mut [plan.clone()].into_iter())?;
        match first_departure(backend, &plan, capacity, &mut Reference::default())? {
            Some(departure) => report.failure(format_args!("{name}: {departure}"))?,
            None => {
                let agree = format!("all {} operations agree", plan.ops.len());
                report.line("model", format_args!("{name}: {agree} with the reference"))?;
            }
        }
    }
    Ok(())
}
