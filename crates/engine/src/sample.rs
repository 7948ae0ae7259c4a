//! Draws a token from a row of logits, with no sort.
//!
//! The token whose scaled logit plus Gumbel noise is largest is a fair draw from the softmax. The
//! noise is a hash of seed, position and token id, so a draw does not depend on earlier draws.

use std::f32::consts::LN_2;

use crate::{Error, Result};

/// A token this far below the likeliest, in nats, adds nothing to the mass of an f32 softmax.
const NEGLIGIBLE: f32 = 30.0;

/// How to choose the next token. The filters apply in the order of the fields.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// Divides the logits. Zero takes the likeliest token.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens, and any tied with the last. Zero keeps all.
    pub top_k: usize,
    /// Keeps the likeliest tokens until they hold this share of the probability.
    pub top_p: f32,
    /// Keeps the tokens with at least this share of the likeliest one's probability.
    pub min_p: f32,
    pub seed: u64,
}

impl Default for Sampling {
    /// The model's own distribution, unfiltered.
    fn default() -> Self {
        Self {
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            seed: 0,
        }
    }
}

impl Sampling {
    /// Refuses values that have no meaning.
    pub fn check(&self) -> Result<()> {
        let limits = [
            ("temperature", self.temperature, f32::MAX, "0 or more"),
            ("top-p", self.top_p, 1.0, "from 0 to 1"),
            ("min-p", self.min_p, 1.0, "from 0 to 1"),
        ];
        for (name, value, most, allowed) in limits {
            if !(0.0..=most).contains(&value) {
                let message = format!("{name} is {value}; give a number {allowed}");
                return Err(Error::Invalid(message));
            }
        }
        Ok(())
    }

    pub(crate) fn is_greedy(&self) -> bool {
        // A smaller temperature has no finite inverse.
        self.temperature < f32::MIN_POSITIVE || self.top_k == 1
    }

    /// The token for `position`, given the index of the largest of the finite `logits`.
    pub(crate) fn draw(&self, logits: &[f32], likeliest: u32, position: usize) -> u32 {
        let row = Row {
            logits,
            likeliest,
            largest: logits[likeliest as usize],
            scale: self.temperature.recip(),
            key: mix(mix(self.seed) ^ position as u64),
        };
        let top_k_floor = kth_largest(logits, self.top_k);
        let min_p_floor = row.largest + self.temperature * self.min_p.ln();
        let mut token = row.winner(top_k_floor.max(min_p_floor));
        if self.top_p >= 1.0 || token == likeliest {
            return token;
        }
        // The nucleus is the tokens above some logit. So a winner outside it rules out all that
        // are no likelier, and the first winner inside it is the winner of the nucleus.
        let nucleus = f64::from(self.top_p) * row.mass(top_k_floor);
        while logits[token as usize] < row.largest {
            let floor = logits[token as usize].next_up();
            if row.mass(floor) < nucleus {
                break;
            }
            token = row.winner(floor);
        }
        token
    }
}

struct Row<'a> {
    logits: &'a [f32],
    likeliest: u32,
    largest: f32,
    scale: f32,
    key: u64,
}

impl Row<'_> {
    fn scaled(&self, logit: f32) -> f32 {
        (logit - self.largest) * self.scale
    }

    /// The probability of the tokens with logits from `floor` up, where the likeliest has 1.
    fn mass(&self, floor: f32) -> f64 {
        let floor = floor.max(self.largest - NEGLIGIBLE / self.scale);
        let kept = self.logits.iter().filter(|&&logit| logit >= floor);
        kept.map(|&logit| f64::from(self.scaled(logit).exp())).sum()
    }

    /// The best token after noise, of those with logits from `floor` up.
    fn winner(&self, floor: f32) -> u32 {
        let bits = |token: u32| mix(self.key ^ u64::from(token));
        let (mut winner, mut best) = (self.likeliest, gumbel(bits(self.likeliest)));
        for (token, &logit) in (0..).zip(self.logits) {
            if logit < floor {
                continue;
            }
            // The leading zeros bound the noise, which spares almost every token two logarithms.
            let (scaled, bits) = (self.scaled(logit), bits(token));
            if scaled + (bits.leading_zeros() + 1) as f32 * LN_2 > best {
                let score = scaled + gumbel(bits);
                if score > best {
                    (winner, best) = (token, score);
                }
            }
        }
        winner
    }
}

/// The `k`th largest value, or minus infinity if `k` leaves none out.
fn kth_largest(values: &[f32], k: usize) -> f32 {
    let mut floor = f32::NEG_INFINITY;
    if k == 0 || k >= values.len() {
        return floor;
    }
    let keep_best = |kept: &mut Vec<f32>| {
        let kth = *kept.select_nth_unstable_by(k - 1, |a, b| b.total_cmp(a)).1;
        kept.truncate(k);
        kth
    };
    let mut kept = Vec::with_capacity(2 * k);
    for &value in values {
        if value >= floor {
            kept.push(value);
            if kept.len() == 2 * k {
                floor = keep_best(&mut kept);
            }
        }
    }
    keep_best(&mut kept)
}

/// One step of SplitMix64.
fn mix(state: u64) -> u64 {
    let z = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

/// Standard Gumbel noise, largest for the smallest `bits`.
fn gumbel(bits: u64) -> f32 {
    let uniform = ((bits >> 12) as f64 + 0.5) / (1u64 << 52) as f64;
    -(-(-uniform).ln_1p()).ln() as f32
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The distribution that `sampling` defines, by sorting.
    fn exact(logits: &[f32], sampling: &Sampling) -> Vec<f64> {
        let weight = |token: usize| f64::from(logits[token] / sampling.temperature).exp();
        let mut order: Vec<usize> = (0..logits.len()).collect();
        order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
        if sampling.top_k > 0 {
            order.truncate(sampling.top_k);
        }
        let total: f64 = order.iter().map(|&token| weight(token)).sum();
        let mut kept = vec![0.0; logits.len()];
        let mut mass = 0.0;
        for &token in &order {
            let rare = weight(token) < f64::from(sampling.min_p) * weight(order[0]);
            if mass > 0.0 && (rare || mass >= f64::from(sampling.top_p) * total) {
                break;
            }
            kept[token] = weight(token);
            mass += weight(token);
        }
        kept.iter().map(|weight| weight / mass).collect()
    }

    #[test]
    fn frequencies_fit_the_exact_distribution() {
        const DRAWS: usize = 20_000;
        let mut rng = fastrand::Rng::with_seed(1);
        let mut logits: Vec<f32> = (0..40).map(|_| 4.0 * rng.f32()).collect();
        logits[17] = 4.5;
        let cases = [
            (1.0, 0, 1.0, 0.0),
            (0.4, 0, 1.0, 0.0),
            (1.0, 5, 1.0, 0.0),
            (1.0, 0, 0.6, 0.0),
            (1.0, 0, 0.0, 0.0),
            (1.0, 0, 1.0, 0.3),
            (2.0, 12, 0.7, 0.1),
        ];
        for (temperature, top_k, top_p, min_p) in cases {
            let sampling = Sampling {
                temperature,
                top_k,
                top_p,
                min_p,
                seed: 7,
            };
            let mut counts = vec![0.0; logits.len()];
            for position in 0..DRAWS {
                counts[sampling.draw(&logits, 17, position) as usize] += 1.0;
            }
            for (count, p) in counts.iter().zip(exact(&logits, &sampling)) {
                let expected = p * DRAWS as f64;
                let spread = (expected * (1.0 - p)).sqrt();
                assert!(
                    (count - expected).abs() <= 4.5 * spread,
                    "{count} draws for {expected:.1} expected with {sampling:?}"
                );
            }
        }
    }

    #[test]
    fn the_bound_on_noise_never_changes_the_winner() {
        let mut rng = fastrand::Rng::with_seed(2);
        let mut logits: Vec<f32> = (0..3000).map(|_| -8.0 * rng.f32()).collect();
        logits[5] = 0.0;
        for key in 0..200 {
            let row = Row {
                logits: &logits,
                likeliest: 5,
                largest: 0.0,
                scale: 1.0,
                key: mix(key),
            };
            let score = |&t: &u32| logits[t as usize] + gumbel(mix(row.key ^ u64::from(t)));
            let plain = (0..3000).max_by(|a, b| score(a).total_cmp(&score(b)));
            assert_eq!(Some(row.winner(f32::NEG_INFINITY)), plain);
        }
    }

    #[test]
    fn meaningless_settings_are_refused() {
        let with = |temperature, top_p| Sampling {
            temperature,
            top_p,
            ..Sampling::default()
        };
        assert!(with(0.0, 0.0).check().is_ok());
        for bad in [with(-1.0, 1.0), with(f32::NAN, 1.0), with(1.0, 1.5)] {
            assert!(bad.check().is_err(), "{bad:?}");
        }
    }
}
