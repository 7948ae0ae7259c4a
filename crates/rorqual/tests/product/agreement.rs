//! SmolLM2 against transformers in f32, through what `tools/agreement_expectation.py` stored: the
//! eight likeliest tokens at each position. All other tokens count as one.

use rorqual::{Model, Options, Precision};
use rorqual_checkpoint::{Error, hub};
use rorqual_gpu::Api;
use rorqual_ops::testing;

/// A prompt, single tokens, and then several rows at once.
const CHUNKS: &[usize] = &[37, 1, 1, 1, 16];

/// Log-probabilities that are off by 1e-4.
const EXACT_DIVERGENCE: f64 = 1e-8;

#[derive(serde::Deserialize)]
struct Expectation {
    model: String,
    tokens: Vec<u32>,
    /// The same measure for llama.cpp, with the same weights.
    llama_cpp_divergence: f64,
    likeliest: Vec<Vec<(usize, f64)>>,
}

fn divergence(likeliest: &[(usize, f64)], logits: &[f32]) -> f64 {
    let odds = |logit: &f32| f64::from(*logit).exp();
    let total: f64 = logits.iter().map(odds).sum();
    let (mut sum, mut other_p, mut other_q) = (0.0, 1.0, 1.0);
    for &(token, p) in likeliest {
        let q = odds(&logits[token]) / total;
        sum += p * (p / q).ln();
        (other_p, other_q) = (other_p - p, other_q - q);
    }
    sum + other_p * (other_p / other_q).ln()
}

fn check(device: &str) {
    let stored: Expectation = serde_json::from_str(include_str!("agreement.json")).unwrap();
    if let Err(offline @ Error::Download { .. }) = hub::resolve(&stored.model) {
        return testing::skip(offline);
    }
    for (precision, allowed) in [
        (Precision::Exact, EXACT_DIVERGENCE),
        (Precision::Fast, 1.5 * stored.llama_cpp_divergence),
    ] {
        let options = Options {
            device: device.parse().unwrap(),
            context: Some(stored.tokens.len()),
            precision,
            ..Options::default()
        };
        let mut model = Model::open(&stored.model, &options).unwrap();
        let mut logits = Vec::new();
        let receive = |rows: &[f32]| {
            logits.extend_from_slice(rows);
            anyhow::Ok(())
        };
        model
            .stream_logits(&stored.tokens, CHUNKS, receive)
            .unwrap();
        assert_eq!(logits.len(), stored.tokens.len() * model.vocabulary());

        let rows = stored
            .likeliest
            .iter()
            .zip(logits.chunks(model.vocabulary()));
        let sum: f64 = rows
            .map(|(likeliest, row)| divergence(likeliest, row))
            .sum();
        let mean = sum / stored.tokens.len() as f64;
        assert!(
            mean <= allowed,
            "{precision:?}: {mean:e} is over {allowed:e}"
        );
    }
}

#[test]
fn on_the_cpu() {
    check("cpu");
}

#[test]
fn on_vulkan() {
    match rorqual_gpu::adapters(Api::Vulkan) {
        Ok(adapters) if !adapters.is_empty() => check("vulkan"),
        _ => testing::skip("there is no Vulkan device"),
    }
}
