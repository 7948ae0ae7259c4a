//! The `inspect` command.

use std::io::{self, Write};

use anyhow::Result;
use rorqual_checkpoint::{Checkpoint, Drafter, DrafterKind};
use rorqual_engine::{Engine, Residence, Size};
use rorqual_models::Model;
use serde_json::json;

use crate::model_args::ModelArgs;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// One JSON object, in place of the text
    #[arg(long)]
    json: bool,
}

pub fn inspect(args: &Args) -> Result<()> {
    let options = args.model.options();
    let checkpoint = rorqual::open_checkpoint(args.model.path()?)?;
    let model = Model::outline(&checkpoint, options.precision)?;
    // A model runs without a drafter that is damaged or does not fit.
    let drafter = check_drafter(&checkpoint, &model)
        .inspect_err(|cause| tracing::warn!("the model's drafter cannot be used: {cause}"));
    let drafter = drafter.ok().flatten();
    let release = checkpoint.release();
    let placed = match rorqual::choose_engine(model, &options, &options.demand()) {
        Err(error @ rorqual::Error::Device { .. }) => return Err(error.into()),
        placed => placed,
    };
    let (summary, settings) = (checkpoint.summary(), checkpoint.settings());
    let mut out = io::stdout();
    if args.json {
        let report = json!({
            "architecture": summary.architecture,
            "family": checkpoint.family().to_string(),
            "release": release.map(|release| release.to_string()),
            "drafter": drafter.map(|it| json!({"kind": kind(&it), "path": it.path().to_string_lossy()})),
            "layers": settings.layers,
            "vocabulary": settings.vocabulary,
            "context": settings.context,
            "tensors": summary.tensors,
            "bytes": summary.bytes,
            "formats": summary.bytes_by_format,
            "fits": placed.is_ok(),
            "fit": placed.as_ref().ok().map(fit_json),
            "refusal": placed.as_ref().err().map(ToString::to_string),
        });
        return Ok(writeln!(out, "{report}")?);
    }

    let mut line = |name: &str, value: String| writeln!(out, "{name:<13} {value}");
    let (architecture, family) = (&summary.architecture, checkpoint.family());
    line("architecture", format!("{architecture} ({family})"))?;
    if let Some(release) = release {
        line("release", release.to_string())?;
    }
    if let Some(drafter) = drafter {
        line(
            "drafter",
            format!("{}, in {}", kind(&drafter), drafter.path().display()),
        )?;
    }
    line("layers", settings.layers.to_string())?;
    line("vocabulary", settings.vocabulary.to_string())?;
    line("context", settings.context.to_string())?;
    line("tensors", summary.tensors.to_string())?;
    line("size", Size(summary.bytes).to_string())?;
    for (format, &bytes) in &summary.bytes_by_format {
        line(&format!("  {format}"), Size(bytes).to_string())?;
    }
    let fits = placed.map_or_else(|why| format!("no: {why}"), |engine| fit_text(&engine));
    Ok(line("fits", fits)?)
}

fn check_drafter(checkpoint: &Checkpoint, model: &Model) -> Result<Option<Drafter>> {
    let drafter = checkpoint.drafter(None)?;
    if let Some(drafter) = &drafter {
        model.clone().with_drafter(drafter)?;
    }
    Ok(drafter)
}

fn kind(drafter: &Drafter) -> &'static str {
    match drafter.kind() {
        DrafterKind::Mtp => "MTP",
        DrafterKind::Dspark(_) => "DSpark",
    }
}

fn fit_json(engine: &Engine) -> serde_json::Value {
    let fit = engine.fit();
    json!({
        "device": engine.device(),
        "context": fit.context,
        "weights": fit.weights,
        "caches": fit.caches,
        "scratch": fit.scratch,
        "total": fit.total(),
        "residence": match fit.residence() {
            Residence::Whole => "whole",
            Residence::Paged => "paged",
            Residence::Hosted => "hosted",
        },
        "experts": fit.experts,
        "expert_cache": fit.paging().map(|paging| paging.cache_bytes),
        "hosted": fit.hosted_weights + fit.hosted_caches,
    })
}

fn fit_text(engine: &Engine) -> String {
    let (device, fit) = (engine.device(), engine.fit());
    match fit.residence() {
        Residence::Whole => format!("yes, on {device}: {fit}"),
        _ => format!(
            "in part, on {device}, which runs it more slowly\n  {}",
            fit.placement_lines().join("\n  ")
        ),
    }
}
