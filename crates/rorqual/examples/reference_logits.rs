//! Writes the logits of the plain f32 reference at every position, as raw f32, for
//! `tools/agreement.py`. Token ids come on standard input, between spaces.
//!
//! With `fast` the caches round their rows as the tuned path's do. With `exact` nothing is rounded.

use std::io::{self, Write};

use anyhow::{Result, bail};
use rorqual_checkpoint::Checkpoint;
use rorqual_engine::{Demand, Engine, Fit};
use rorqual_models::Model;
use rorqual_ops::Precision;
use rorqual_ops::reference::Reference;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (path, caches) = match &arguments[..] {
        [path, caches] if caches == "fast" => (path, Precision::Fast),
        [path, caches] if caches == "exact" => (path, Precision::Exact),
        _ => bail!("usage: reference_logits MODEL fast|exact < ids > logits"),
    };
    let ids = io::read_to_string(io::stdin())?;
    let tokens = ids.split_whitespace().map(str::parse);
    let tokens: Vec<u32> = tokens.collect::<Result<_, _>>()?;

    let checkpoint = Checkpoint::open(path.as_ref())?;
    let model = Model::load(&checkpoint, caches)?.with_exact_arithmetic();
    let reference = Box::new(Reference::default());
    let demand = Demand {
        context: Some(tokens.len()),
        ..Demand::default()
    };
    let fit = Fit::find(&model, &*reference, &demand)?;
    let mut engine = Engine::new(model, reference, fit);
    let sequence = engine.open()?;
    engine.score(sequence, &tokens, |logits| {
        Ok(io::stdout().write_all(bytemuck::cast_slice(logits))?)
    })
}
