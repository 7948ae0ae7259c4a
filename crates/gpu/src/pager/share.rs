//! Chooses the part of the experts that the CPU computes in decode.
//!
//! The part changes the rounding, so it is timed once for a machine and a kind of expert, and kept.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use rorqual_ops::{Backend, Error, ExpertShare, ExpertSource, Paging, Plan, Result};
use rorqual_paging::{Fetch, Slots};
use xxhash_rust::xxh3::xxh3_64;

use super::supply::{Bus, Supply};
use crate::device::Device;

/// Experts that the bus and the CPU divide between them in a trial.
const TRIED: usize = 8;

const REPEATS: usize = 7;

/// The CPU, beside a GPU.
pub struct Assistant {
    pub backend: Box<dyn Backend>,
    /// Whether it can be faster than the GPU at all. A software driver is the same processor.
    pub may_pay: bool,
    /// Where timings are kept, and what tells this GPU's from others'.
    pub notes: Option<(PathBuf, String)>,
}

impl Supply {
    /// Sets the share of slots that are still empty. Gives back the assistant, if it has work.
    pub(super) fn choose_share(
        &mut self,
        device: &mut dyn Device,
        plan: &Plan,
        paging: Paging,
        assistant: Option<Assistant>,
    ) -> Result<Option<Box<dyn Backend>>> {
        let (Self::Bus(bus), ExpertSource::Memory { cpu_percent }) = (self, paging.source) else {
            return Ok(None);
        };
        let Some(mut assistant) = assistant else {
            let lacking = "the CPU has a share of the experts, and the GPU has no assistant";
            return match cpu_percent {
                Some(1..) => Err(Error::Invalid(lacking.into())),
                _ => Ok(None),
            };
        };
        let percent = match cpu_percent {
            Some(percent) => percent,
            None if !assistant.may_pay => 0,
            None => {
                let split = assistant.known_split(device, bus, plan)?;
                balance(split as f64 / TRIED as f64, bus.slots.banks().coverage())
            }
        };
        bus.slots = Slots::new(bus.slots.banks().clone(), percent);
        Ok((percent > 0).then_some(assistant.backend))
    }
}

/// The percentage at which the CPU and the bus end together, if the CPU takes `split` of their
/// joint work and the device has room for `coverage` of all experts.
fn balance(split: f64, coverage: f64) -> u8 {
    let overloads_cpu = |&percent: &u8| {
        let on_cpu = f64::from(percent) / 100.0;
        let absent = (1.0 - coverage / (1.0 - on_cpu)).max(0.0);
        // Trained routers have favourites, so a cache misses less often than its size suggests.
        let fetched = (1.0 - on_cpu) * absent.powf(1.5);
        on_cpu * (1.0 - split) >= fetched * split
    };
    (0..100).find(overloads_cpu).unwrap_or(100)
}

impl Assistant {
    fn known_split(&mut self, device: &mut dyn Device, bus: &Bus, plan: &Plan) -> Result<usize> {
        let layer = &bus.slots.banks().layers()[0];
        let kinds = layer.matrices().map(|it| (it.format, it.rows, it.columns));
        let trial = (self.backend.name(), kinds, plan.precision, bus.pinned);
        let path = self.notes.as_ref().map(|(folder, gpu)| {
            let key = xxh3_64(format!("{gpu} {trial:?}").as_bytes());
            folder.join(format!("cpu-share-{key:016x}"))
        });
        let mut noted = path.iter().flat_map(std::fs::read_to_string);
        if let Some(split) = noted.find_map(|it| it.parse().ok().filter(|&it| it <= TRIED)) {
            return Ok(split);
        }
        let split = self.fastest_split(device, bus, plan)?;
        if let Some(Err(error)) = path.map(|path| std::fs::write(path, split.to_string())) {
            tracing::debug!("cannot keep the CPU's share: {error}");
        }
        Ok(split)
    }

    /// How many of [`TRIED`] experts the CPU should compute while the others are fetched.
    fn fastest_split(&mut self, device: &mut dyn Device, bus: &Bus, plan: &Plan) -> Result<usize> {
        let layers = bus.slots.banks().layers();
        let mut times = [[Duration::ZERO; REPEATS]; TRIED + 1];
        for trial in 0..REPEATS * (TRIED + 1) {
            // Each trial has experts of its own, which no processor cache holds.
            let (layer, split) = (trial % layers.len(), trial % (TRIED + 1));
            let networks = &layers[layer];
            let expert = |index| (trial / layers.len() * TRIED + index) % networks.gate.stack.len();
            let fetch = |index| Fetch {
                layer,
                expert: expert(index),
                slot: expert(index),
            };
            let share = ExpertShare {
                networks,
                precision: plan.precision,
                input: &vec![0.1; networks.gate.columns],
                experts: &Vec::from_iter((0..TRIED).map(|it| {
                    if it < split {
                        expert(it) as u32
                    } else {
                        u32::MAX
                    }
                })),
                weights: &[1.0; TRIED],
                first: 0,
            };
            let mut sums = vec![0.0; networks.down.rows];
            let began = Instant::now();
            bus.copy(device, &Vec::from_iter((split..TRIED).map(fetch)))?;
            self.backend.assist(&share, &mut sums)?;
            device.await_beside()?;
            times[split][trial / (TRIED + 1)] = began.elapsed();
        }
        let medians = times.map(|mut times| *times.select_nth_unstable(REPEATS / 2).1);
        tracing::debug!("with 0 to {TRIED} experts on the CPU, {TRIED} take {medians:.0?}");
        Ok((0..=TRIED).min_by_key(|&it| medians[it]).unwrap_or(0))
    }
}

#[cfg(test)]
mod tests {
    use super::balance;

    #[test]
    fn the_share_grows_with_the_speed_of_the_cpu_and_never_takes_what_the_device_has_room_for() {
        assert_eq!([balance(0.0, 0.2), balance(0.5, 1.0)], [0, 0]);
        assert_eq!([balance(0.5, 0.0), balance(1.0, 0.25)], [50, 75]);
        assert!(balance(0.25, 0.2) < balance(0.5, 0.2) && balance(0.5, 0.2) < 40);
    }
}
