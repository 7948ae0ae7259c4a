//! The arguments of every command that runs a model.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use clap::ValueEnum;
use rorqual::{Device, Draft, Options, Precision, Release, Sampling};
use rorqual_checkpoint::hub::Part;

use crate::progress;

#[derive(clap::Args)]
pub struct ModelArgs {
    /// A .gguf file, a folder of safetensors, or a Hugging Face name (owner/name[:Q4_K_M])
    model: PathBuf,
    #[command(flatten)]
    device: DeviceArgs,
}

/// Where and how a model runs.
#[derive(clap::Args)]
pub struct DeviceArgs {
    /// auto, cpu, metal, cuda or vulkan; cuda:1 picks a card
    #[arg(long, default_value = "auto", help_heading = "Model")]
    device: Device,
    /// CPU threads
    #[arg(long, short, value_name = "N", help_heading = "Model")]
    threads: Option<NonZeroUsize>,
    /// Longest sequence [default: the model's own, or what fits]
    #[arg(long, value_name = "N", help_heading = "Model")]
    context: Option<NonZeroUsize>,
    /// The tuned path, or f32 throughout
    #[arg(long, default_value = "fast", help_heading = "Model")]
    precision: PrecisionArg,
    /// Budget for weights and caches, such as 48G. A larger model is paged [default: what the device can safely give]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, help_heading = "Model")]
    memory: Option<u64>,
    /// Where a GPU holds only some experts, the share that the CPU computes in decode
    #[arg(long, value_name = "auto|PERCENT", default_value = "auto", value_parser = parse_share,
          help_heading = "Model")]
    cpu_experts: Share,
}

/// A percentage, unless it is left to the device.
#[derive(Clone, Copy)]
struct Share(Option<u8>);

fn parse_share(text: &str) -> Result<Share, &'static str> {
    match text.trim_suffix('%').parse() {
        Ok(percent @ 0..=100) => Ok(Share(Some(percent))),
        _ if text.eq_ignore_ascii_case("auto") => Ok(Share(None)),
        _ => Err("use auto, or a whole number from 0 to 100"),
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum PrecisionArg {
    Fast,
    Exact,
}

impl ModelArgs {
    /// The model's files, downloaded if need be.
    pub fn path(&self) -> anyhow::Result<PathBuf> {
        self.device.fetch(&self.model)
    }

    /// The name of the model's file, folder or repository.
    pub fn name(&self) -> String {
        let path = self.model.canonicalize().unwrap_or(self.model.clone());
        let name = self.model.file_name().or(path.file_name());
        let name = name.unwrap_or_default().to_string_lossy();
        name.trim_end_matches(".gguf").into()
    }

    pub fn options(&self) -> Options {
        self.device.options()
    }
}

impl DeviceArgs {
    pub fn fetch(&self, model: &Path) -> anyhow::Result<PathBuf> {
        if !model.exists() {
            // A download may take hours.
            self.device.check()?;
        }
        progress::fetch(model, Part::Whole)
    }

    pub fn options(&self) -> Options {
        Options {
            device: self.device,
            threads: self.threads.map(NonZeroUsize::get),
            context: self.context.map(NonZeroUsize::get),
            precision: match self.precision {
                PrecisionArg::Fast => Precision::Fast,
                PrecisionArg::Exact => Precision::Exact,
            },
            memory: self.memory,
            cpu_experts: self.cpu_experts.0,
            draft: Draft::Off,
            ..Options::default()
        }
    }
}

/// The further arguments of a command that makes replies.
#[derive(clap::Args)]
#[group(skip)]
pub struct ReplyArgs {
    /// Guess tokens ahead and verify them together. It never changes a reply
    #[arg(long, default_value = "auto", help_heading = "Model")]
    draft: DraftArg,
    /// A DSpark or MTP drafter's .gguf file [default: one in or beside the model's files]
    #[arg(long, value_name = "FILE", help_heading = "Model")]
    drafter: Option<PathBuf>,
    /// DeepSeek's release: v3.2, speciale, april, 0731 or v4.1 [default: told from its files]
    #[arg(long, help_heading = "Model")]
    release: Option<Release>,
}

#[derive(Clone, Copy, ValueEnum)]
enum DraftArg {
    Auto,
    Off,
}

impl ReplyArgs {
    pub fn options(&self, model: &ModelArgs) -> Options {
        Options {
            draft: match self.draft {
                DraftArg::Auto => Draft::Auto,
                DraftArg::Off => Draft::Off,
            },
            drafter: self.drafter.clone(),
            release: self.release,
            ..model.options()
        }
    }
}

#[derive(clap::Args)]
#[group(skip)]
pub struct FilterArgs {
    /// 0 takes the likeliest token
    #[arg(long, value_name = "T", help_heading = "Sampling",
          value_parser = checked(|value, it| it.temperature = Some(value)))]
    temperature: Option<f32>,
    /// Keep the likeliest tokens until they hold this share of the probability
    #[arg(long, value_name = "P", help_heading = "Sampling",
          value_parser = checked(|value, it| it.top_p = Some(value)))]
    top_p: Option<f32>,
    /// Keep this many of the likeliest tokens (0: all)
    #[arg(long, value_name = "K", help_heading = "Sampling")]
    top_k: Option<usize>,
    /// Keep the tokens with at least this share of the likeliest one's probability
    #[arg(long, value_name = "P", help_heading = "Sampling",
          value_parser = checked(|value, it| it.min_p = Some(value)))]
    min_p: Option<f32>,
}

impl FilterArgs {
    pub fn sampling(&self) -> Sampling {
        Sampling {
            temperature: self.temperature,
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            ..Sampling::default()
        }
    }
}

/// Reads a number that the engine takes for the setting that `set` gives it to.
pub fn checked(set: fn(f32, &mut Sampling)) -> impl Fn(&str) -> anyhow::Result<f32> + Clone {
    move |text| {
        let (value, mut sampling) = (text.parse()?, Sampling::default());
        set(value, &mut sampling);
        sampling.check()?;
        Ok(value)
    }
}

/// Reads `48G`, `1.5 GiB` or `512mb`. Units are powers of 1024, as memory is sold.
pub fn parse_size(text: &str) -> Result<u64, &'static str> {
    const USAGE: &str = "use a number and a unit, such as 48G or 512M";
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let power = match &*unit.to_ascii_lowercase() {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 1,
        "m" | "mb" | "mib" => 2,
        "g" | "gb" | "gib" => 3,
        "t" | "tb" | "tib" => 4,
        _ => return Err(USAGE),
    };
    match number.trim().parse::<f64>() {
        Ok(number) if number > 0.0 => Ok((number * 1024f64.powi(power)) as u64),
        _ => Err(USAGE),
    }
}

#[cfg(test)]
mod tests {
    use super::parse_size;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        assert_eq!(parse_size("48G"), Ok(48 << 30));
        assert_eq!(parse_size("1.5 GiB"), Ok(3 << 29));
        assert_eq!(parse_size("512mb"), Ok(512 << 20));
        assert_eq!(parse_size("4096"), Ok(4096));
        for bad in ["", "G", "-1G", "0", "1,5G", "48X", "nan", "inf"] {
            assert!(parse_size(bad).is_err(), "{bad}");
        }
    }
}
