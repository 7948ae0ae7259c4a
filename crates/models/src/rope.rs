//! Rotary frequencies. They are formed in f32, step for step as transformers forms them, because
//! a position near a million magnifies the last bit.

use std::f64::consts::TAU;

use rorqual_checkpoint::{RopeScaling, RopeSettings};
use rorqual_ops::Rope;

pub fn rope(settings: &RopeSettings) -> Rope {
    let frequencies = (0..settings.width / 2).map(|pair| frequency(settings, pair));
    Rope {
        frequencies: frequencies.collect(),
        pairing: settings.pairing,
    }
}

fn frequency(settings: &RopeSettings, pair: usize) -> f32 {
    let RopeSettings { width, theta, .. } = *settings;
    let period = theta.powf((2 * pair) as f32 / width as f32);
    let plain = 1.0 / period;
    match settings.scaling {
        RopeScaling::None => plain,
        RopeScaling::Linear { factor } => plain / factor,
        // Both keep the pairs that turn many times within the original context, slow those that
        // turn few times by `factor`, and blend the pairs between.
        RopeScaling::Llama3 {
            factor,
            original,
            low,
            high,
        } => {
            let turns = original as f32 / (TAU as f32 / plain);
            let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
            (1.0 - kept) * plain / factor + kept * plain
        }
        RopeScaling::Yarn {
            factor,
            original,
            beta_fast,
            beta_slow,
        } => {
            let pair_that_turns = |turns: f32| {
                let period = original as f64 / (f64::from(turns) * TAU);
                width as f64 * period.ln() / (2.0 * f64::from(theta).ln())
            };
            let first = pair_that_turns(beta_fast).floor().max(0.0) as f32;
            let last = pair_that_turns(beta_slow).ceil().min(width as f64 - 1.0) as f32;
            let span = if first == last { 0.001 } else { last - first };
            let kept = 1.0 - ((pair as f32 - first) / span).clamp(0.0, 1.0);
            1.0 / (factor * period) * (1.0 - kept) + plain * kept
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_released_yarn_blends_pairs_15_to_25() {
        let plain = RopeSettings {
            width: 64,
            theta: 160_000.0,
            pairing: rorqual_ops::Pairing::Neighbours,
            scaling: RopeScaling::None,
        };
        let scaling = RopeScaling::Yarn {
            factor: 16.0,
            original: 65536,
            beta_fast: 32.0,
            beta_slow: 1.0,
        };
        let yarn = RopeSettings { scaling, ..plain };
        for (pair, share) in [
            (0, 1.0),
            (15, 1.0),
            (20, 0.53125),
            (25, 0.0625),
            (31, 0.0625),
        ] {
            let found = frequency(&yarn, pair) / frequency(&plain, pair);
            assert!((found - share).abs() < 1e-6, "pair {pair}: {found}");
        }
    }
}
