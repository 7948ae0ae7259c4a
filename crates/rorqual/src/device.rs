//! Chooses the back end.

use std::fmt;
use std::str::FromStr;

use rorqual_cpu::Cpu;
use rorqual_engine::{Demand, Engine, Fit, Residence};
use rorqual_gpu::{Adapter, Api, Duty, Fallback, Gpu};
use rorqual_ops::Backend;

use crate::{Error, Options, Result};

/// A process that starts many thousands aborts when it runs out of memory maps.
const MOST_THREADS: usize = 1024;

/// Where a model runs. It parses from and prints as `auto`, `cpu`, `cuda:1` and so on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Device {
    /// The first that works and holds the model: Metal, CUDA, Vulkan (never a software driver) or
    /// the CPU.
    #[default]
    Auto,
    /// The processor.
    Cpu,
    /// The GPU of a Mac with Apple Silicon.
    Metal,
    /// The NVIDIA card with this index, or the best.
    Cuda(Option<usize>),
    /// The Vulkan device with this index, or the best.
    Vulkan(Option<usize>),
    /// The best device of an API, with the kernels and the layout of weights that Apple GPUs get:
    /// `cuda:apple` or `vulkan:apple`. It is for testing those without a Mac.
    AsApple(Api),
}

impl Device {
    /// Refuses a device that this machine lacks, without opening it.
    pub fn check(self) -> Result<()> {
        self.adapter().map(drop)
    }

    /// Opens the GPU that this names, or for `auto` the best real one. `None` leaves the CPU.
    pub fn open_gpu(self) -> Result<Option<Gpu>> {
        let adapter = match self {
            Self::Auto => real_adapters().next(),
            _ => self.adapter()?,
        };
        adapter.map(|adapter| self.open(&adapter)).transpose()
    }

    fn open(self, adapter: &Adapter) -> Result<Gpu> {
        let gpu = Gpu::open(adapter).map_err(|cause| self.refused(&cause))?;
        Ok(match self {
            Self::AsApple(_) => gpu.with_apple_profile(),
            _ => gpu,
        })
    }

    /// The GPU that this names, if it names one.
    fn adapter(self) -> Result<Option<Adapter>> {
        let adapter = match self {
            Self::Auto | Self::Cpu => return Ok(None),
            Self::Metal => find_adapter(Api::Metal, None),
            Self::AsApple(api) => find_adapter(api, None),
            Self::Cuda(index) => find_adapter(Api::Cuda, index),
            Self::Vulkan(index) => find_adapter(Api::Vulkan, index),
        };
        adapter.map(Some).map_err(|cause| self.refused(&cause))
    }

    fn refused(self, cause: &rorqual_ops::Error) -> Error {
        Error::Device {
            device: self,
            cause: cause.to_string(),
        }
    }
}

impl FromStr for Device {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const USAGE: &str = "use auto, cpu, metal, cuda or vulkan; cuda:1 picks a card";
        let text = text.to_ascii_lowercase();
        let (name, index) = match text.split_once(':') {
            Some(("cuda", "apple")) => return Ok(Self::AsApple(Api::Cuda)),
            Some(("vulkan", "apple")) => return Ok(Self::AsApple(Api::Vulkan)),
            Some((name, index)) => (name, Some(index.parse().map_err(|_| USAGE)?)),
            None => (&*text, None),
        };
        match (name, index) {
            ("auto", None) => Ok(Self::Auto),
            ("cpu", None) => Ok(Self::Cpu),
            ("metal", None | Some(0)) => Ok(Self::Metal),
            ("cuda", _) => Ok(Self::Cuda(index)),
            ("vulkan", _) => Ok(Self::Vulkan(index)),
            _ => Err(USAGE),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, index) = match *self {
            Self::Auto => ("auto", None),
            Self::Cpu => ("cpu", None),
            Self::Metal => ("metal", None),
            Self::Cuda(index) => ("cuda", index),
            Self::Vulkan(index) => ("vulkan", index),
            Self::AsApple(api) => return write!(f, "{api}:apple"),
        };
        f.write_str(name)?;
        index.map_or(Ok(()), |index| write!(f, ":{index}"))
    }
}

/// Puts a model on the device that `options` names, within its memory. No weight is read yet.
///
/// This is the level below [`crate::Model`], for callers that run several sequences.
pub fn choose_engine(
    model: rorqual_models::Model,
    options: &Options,
    demand: &Demand,
) -> Result<Engine> {
    choose_backend(options, demand, |backend, demand| {
        let fit = Fit::find(&model, &*backend, demand)?;
        Ok(Engine::new(model.clone(), backend, fit))
    })
}

/// What `accept` makes of the device that `options` names, or of the first that it does not refuse.
/// So a GPU that holds only a part of the model comes before the CPU.
pub(crate) fn choose_backend(
    options: &Options,
    demand: &Demand,
    accept: impl Fn(Box<dyn Backend>, &Demand) -> Result<Engine>,
) -> Result<Engine> {
    let (device, threads) = (options.device, options.threads);
    let on_gpu = |adapter: &Adapter, gpu| {
        let demand = beside_host(demand)?;
        let engine = accept(Box::new(with_fallback(gpu, threads)), &demand);
        let engine = engine.map_err(|error| advised(error, adapter))?;
        advise(engine.fit(), &demand, adapter);
        Ok(engine)
    };
    if let Some(adapter) = device.adapter()? {
        return on_gpu(&adapter, device.open(&adapter)?);
    }
    let mut refusals = Vec::new();
    let report = |refusals: &[Error]| refusals.iter().for_each(|why| tracing::warn!("{why}"));
    let candidates = (device == Device::Auto).then(real_adapters);
    for adapter in candidates.into_iter().flatten() {
        match Gpu::open(&adapter).map(|gpu| on_gpu(&adapter, gpu)) {
            Ok(Ok(accepted)) => {
                report(&refusals);
                return Ok(accepted);
            }
            Ok(Err(refusal)) => refusals.push(refusal),
            Err(why) => tracing::warn!("not using {} with {}: {why}", adapter.name, adapter.api),
        }
    }
    match accept(open_cpu(threads)?, demand) {
        Ok(accepted) => {
            report(&refusals);
            Ok(accepted)
        }
        // Where nothing will do, the best device's reason is the one to act on.
        Err(refusal) => Err(refusals.into_iter().next().unwrap_or(refusal)),
    }
}

/// The CPU's back end, by default with a thread for each core.
pub fn open_cpu(threads: Option<usize>) -> Result<Box<dyn Backend>> {
    cpu(threads, Duty::Compute).map_err(|cause| Device::Cpu.refused(&cause))
}

fn cpu(threads: Option<usize>, duty: Duty) -> rorqual_ops::Result<Box<dyn Backend>> {
    if threads > Some(MOST_THREADS) {
        let cause = format!("--threads may be {MOST_THREADS} at most");
        return Err(unsupported(&cause));
    }
    let cpu = Cpu::new(threads)?;
    Ok(Box::new(match duty {
        Duty::Check => cpu.without_preloading(),
        Duty::Compute => cpu,
    }))
}

/// Has the CPU check a GPU's kernels, stand in for any that fails, and take what it cannot hold.
pub fn with_fallback(gpu: Gpu, threads: Option<usize>) -> Fallback {
    Fallback::new(gpu, move |duty| cpu(threads, duty))
}

/// `demand` for a GPU [`with_fallback`], which may count on the host's available memory.
pub fn beside_host(demand: &Demand) -> Result<Demand> {
    Ok(Demand {
        host_memory: Some(open_cpu(Some(1))?.memory()),
        ..*demand
    })
}

/// Says so if only the system's limit keeps a model from being whole on its device.
fn advise(fit: &Fit, demand: &Demand, adapter: &Adapter) {
    let whole = fit.total_if_whole();
    if fit.residence() != Residence::Whole
        && demand.memory.is_none()
        && Some(whole) <= demand.host_memory
        && let Some(advice) = adapter.how_to_allow(whole)
    {
        tracing::info!("the whole model would fit this machine, and run faster: {advice}");
    }
}

/// Adds to a refusal how the system's limit can be raised.
fn advised(mut error: Error, adapter: &Adapter) -> Error {
    if let Error::Engine(rorqual_engine::Error::DoesNotFit { needs, remedy, .. }) = &mut error
        && let Some(advice) = adapter.how_to_allow(needs.total())
    {
        *remedy = format!("{remedy}; {advice}");
    }
    error
}

fn find_adapter(api: Api, index: Option<usize>) -> rorqual_ops::Result<Adapter> {
    let mut adapters = rorqual_gpu::adapters(api)?;
    let wanted = |adapter: &Adapter| index.is_none_or(|index| adapter.index == index);
    match adapters.iter().position(wanted) {
        Some(found) => Ok(adapters.swap_remove(found)),
        None if adapters.is_empty() => Err(unsupported("this machine has no such device")),
        None => {
            let name = |adapter: &Adapter| format!("{} ({})", adapter.index, adapter.name);
            let names: Vec<String> = adapters.iter().map(name).collect();
            let names = names.join(", ");
            Err(unsupported(&format!("this machine has only {names}")))
        }
    }
}

fn unsupported(cause: &str) -> rorqual_ops::Error {
    rorqual_ops::Error::Unsupported(cause.into())
}

/// Best first. It says why an API cannot be used.
fn real_adapters() -> impl Iterator<Item = Adapter> {
    let of = |api| {
        let warn = |cause: &_| tracing::warn!("not using {api}: {cause}");
        rorqual_gpu::adapters(api)
            .inspect_err(warn)
            .unwrap_or_default()
    };
    let adapters = Api::ALL.into_iter().flat_map(of);
    adapters.filter(|adapter| !adapter.software)
}
