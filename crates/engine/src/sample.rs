//! Draws a token from a row of logits, with no sort.
//!
//! Each token has a random time of arrival, and the one whose time over its probability is least
//! is a fair draw from the softmax: this is Gumbel-max. The times are a hash of seed, position and
//! token id, so a draw does not depend on earlier draws.
//!
//! Times are exponential, and so have no memory. A block of tokens can therefore draw its first
//! arrival alone, and the others as waits after that. Few blocks could win even if their likeliest
//! token came first, and the rest are never opened.

use std::f32::consts::{LN_2, LOG2_E};

use crate::{Error, Result};

/// Tokens in a block. A seed's draws depend on it.
const BLOCK: usize = 128;

/// Running values in a loop, which let the compiler use vectors.
const LANES: usize = 16;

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
        let key = mix(mix(self.seed) ^ position as u64);
        let row = Row::new(logits, likeliest, self.temperature, key);
        let top_k_floor = row.kth_largest(self.top_k);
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
    /// The largest logit of each block.
    tops: Vec<f32>,
    likeliest: u32,
    largest: f32,
    scale: f32,
    key: u64,
}

impl<'a> Row<'a> {
    fn new(logits: &'a [f32], likeliest: u32, temperature: f32, key: u64) -> Self {
        let larger = |a: f32, b: f32| if a > b { a } else { b };
        let top = |block| fold_in_lanes(block, f32::MIN, |logit| logit, larger);
        Self {
            logits,
            tops: logits.chunks(BLOCK).map(top).collect(),
            likeliest,
            largest: logits[likeliest as usize],
            scale: temperature.recip(),
            key,
        }
    }

    /// The index and logits of each block that reaches `floor`.
    fn blocks(&self, floor: f32) -> impl Iterator<Item = (usize, &[f32])> {
        let blocks = self.logits.chunks(BLOCK).enumerate();
        blocks.filter(move |&(block, _)| self.tops[block] >= floor)
    }

    /// A token's probability, where the likeliest has 1.
    fn weight(&self, logit: f32) -> f32 {
        exp((logit - self.largest) * self.scale)
    }

    /// The weight of the tokens with logits from `floor` up.
    fn mass(&self, floor: f32) -> f64 {
        let floor = floor.max(self.largest - NEGLIGIBLE / self.scale);
        let kept = |logit| self.weight(logit) * f32::from(logit >= floor);
        let sum = |(_, logits)| f64::from(fold_in_lanes(logits, 0.0, kept, |a, b| a + b));
        self.blocks(floor).map(sum).sum()
    }

    /// The `k`th largest logit, or minus infinity if `k` leaves none out.
    fn kth_largest(&self, k: usize) -> f32 {
        let kth = |mut values: Vec<f32>| match k <= values.len() {
            true => {
                *values
                    .select_nth_unstable_by(k - 1, |a, b| b.total_cmp(a))
                    .1
            }
            false => f32::NEG_INFINITY,
        };
        if k == 0 {
            return f32::NEG_INFINITY;
        }
        let floor = kth(self.tops.clone());
        let logits = self.blocks(floor).flat_map(|(_, logits)| logits);
        kth(logits.copied().filter(|&logit| logit >= floor).collect())
    }

    /// The token with the least time over its weight, of those with logits from `floor` up.
    fn winner(&self, floor: f32) -> u32 {
        let mut winner = self.likeliest as usize;
        let mut least = Arrivals::new(self.key, winner / BLOCK).time(winner % BLOCK);
        for (block, logits) in self.blocks(floor) {
            let arrivals = Arrivals::new(self.key, block);
            let weight = |logit| f64::from(self.weight(logit));
            if arrivals.soonest() >= least * weight(self.tops[block]) {
                continue;
            }
            for (lane, &logit) in logits.iter().enumerate() {
                let limit = least * weight(logit);
                if logit >= floor && arrivals.bound(lane) < limit && arrivals.time(lane) < limit {
                    winner = block * BLOCK + lane;
                    least = arrivals.time(lane) / weight(logit);
                }
            }
        }
        winner as u32
    }
}

/// The times of one block's tokens, which are independent and exponential with mean 1.
struct Arrivals(u64);

impl Arrivals {
    fn new(key: u64, block: usize) -> Self {
        Self(mix(key ^ block as u64))
    }

    /// Uniform numbers for the first arrival, and for a token's wait after it.
    fn draws(&self, lane: usize) -> [f64; 2] {
        let is_first = lane == self.0 as usize % BLOCK;
        let wait = uniform(mix(self.0 ^ lane as u64));
        [uniform(self.0), if is_first { 0.0 } else { wait }]
    }

    fn time(&self, lane: usize) -> f64 {
        let [first, wait] = self.draws(lane).map(|uniform| -(-uniform).ln_1p());
        first / BLOCK as f64 + wait
    }

    /// At most [`Self::time`], and needs no logarithm.
    fn bound(&self, lane: usize) -> f64 {
        let [first, wait] = self.draws(lane);
        first / BLOCK as f64 + wait
    }

    /// The least of the bounds.
    fn soonest(&self) -> f64 {
        uniform(self.0) / BLOCK as f64
    }
}

/// Joins what `map` makes of each value, in no fixed order. `start` must change nothing.
fn fold_in_lanes(
    values: &[f32],
    start: f32,
    map: impl Fn(f32) -> f32,
    join: impl Fn(f32, f32) -> f32,
) -> f32 {
    let (whole, rest) = values.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for values in whole {
        for (lane, &value) in lanes.iter_mut().zip(values) {
            *lane = join(*lane, map(value));
        }
    }
    let rest = rest.iter().map(|&value| map(value));
    lanes.into_iter().chain(rest).fold(start, join)
}

/// `x.exp()` for `x` up to zero, with no call or branch to stop a loop from using vectors.
/// It goes no lower than e⁻⁸⁰, where no token can win.
fn exp(x: f32) -> f32 {
    // Adding this rounds to a whole number, and leaves that plus f32's bias in the low bits.
    const ROUND: f32 = 12_582_912.0 + 127.0;
    const TAYLOR: [f32; 6] = [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let x = if x > -80.0 { x } else { -80.0 };
    let twos = x * LOG2_E + ROUND;
    let rest = x - (twos - ROUND) * LN_2;
    let series = TAYLOR
        .iter()
        .fold(1.0 / 720.0, |sum, term| sum * rest + term);
    series * f32::from_bits(twos.to_bits() << 23)
}

/// One step of SplitMix64.
fn mix(state: u64) -> u64 {
    let z = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

/// A number between 0 and 1, from the upper 52 bits.
fn uniform(bits: u64) -> f64 {
    ((bits >> 12) as f64 + 0.5) / (1u64 << 52) as f64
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
        // Forty likely tokens, over two whole blocks and part of a third.
        let mut logits = vec![-100.0; 2 * BLOCK + 21];
        for logit in logits.iter_mut().step_by(7) {
            *logit = 4.0 * rng.f32();
        }
        logits[17] = 4.5;
        let cases = [
            (1.0, 0, 1.0, 0.0),
            (0.4, 0, 1.0, 0.0),
            (1.0, 2, 1.0, 0.0),
            (1.0, 5, 1.0, 0.0),
            (1.0, 999, 0.9, 0.0),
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
    fn the_bounds_on_times_never_change_the_winner() {
        let mut rng = fastrand::Rng::with_seed(2);
        let mut logits: Vec<f32> = (0..3000).map(|_| -8.0 * rng.f32()).collect();
        logits[5] = 0.0;
        for key in (0..200).map(mix) {
            let time = |t: usize| Arrivals::new(key, t / BLOCK).time(t % BLOCK);
            let score = |&t: &u32| f64::from(logits[t as usize]) - time(t as usize).ln();
            let plain = (0..3000).max_by(|a, b| score(a).total_cmp(&score(b)));
            let winner = Row::new(&logits, 5, 1.0, key).winner(f32::NEG_INFINITY);
            assert_eq!(Some(winner), plain);
        }
    }

    #[test]
    fn a_long_tail_gets_its_share() {
        const DRAWS: usize = 4000;
        // The first token is as likely as all the others together.
        let mut logits = vec![0.0; 10_001];
        logits[0] = 10_000f32.ln();
        let first = |&position: &usize| Sampling::default().draw(&logits, 0, position) == 0;
        let count = (0..DRAWS).filter(first).count();
        let spread = DRAWS.isqrt() / 2;
        assert!(count.abs_diff(DRAWS / 2) < 4 * spread, "{count}");
    }

    #[test]
    fn exp_is_as_good_as_its_argument() {
        for x in (0..8000).map(|step| step as f32 * -0.01) {
            let error = f64::from(exp(x)) / f64::from(x).exp() - 1.0;
            assert!(error.abs() < f64::from((3.0 - x) * f32::EPSILON), "{x}");
        }
        assert_eq!((exp(0.0), exp(f32::NEG_INFINITY)), (1.0, exp(-80.0)));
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
