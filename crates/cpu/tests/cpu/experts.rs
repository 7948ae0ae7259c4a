//! Experts that are paged, or computed for another device, against those of a resident plan.

use std::assert_matches;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use fastrand::Rng;
use rorqual_cpu::Cpu;
use rorqual_ops::cases::random;
use rorqual_ops::*;
use rorqual_paging::relocated;
use tempfile::NamedTempFile;

const WIDTH: usize = 256;
const EXPERTS: usize = 8;
const CHOSEN: usize = 3;
const TOKENS: usize = 64;
const CAPACITY: Capacity = Capacity {
    sequences: 1,
    pages: 1,
};

/// Layers of nothing but routed experts, in one file.
struct Model {
    file: NamedTempFile,
    table: Arc<Matrix>,
    layers: Vec<(Arc<Matrix>, SwiGlu)>,
}

impl Model {
    /// A layer in each of `formats`.
    fn new(formats: &[Format], hidden: usize) -> Self {
        let rng = &mut Rng::with_seed(7);
        let mut matrices = vec![random::matrix(rng, Format::Q8_0, [1, TOKENS, WIDTH])];
        for &format in formats {
            matrices.push(random::matrix(rng, Format::F16, [1, EXPERTS, WIDTH]));
            let shapes = [[hidden, WIDTH], [hidden, WIDTH], [WIDTH, hidden]];
            matrices.extend(shapes.map(|[m, n]| random::matrix(rng, format, [EXPERTS, m, n])));
        }
        let mut file = NamedTempFile::new().unwrap();
        let stored = matrices.iter().flat_map(|matrix| &matrix.stack);
        file.write_all(&[0; 3]).unwrap();
        (stored.flat_map(Stored::arrays)).for_each(|bytes| file.write_all(bytes).unwrap());
        // SAFETY: the file is the test's own. Reading it while it is cut short fails the test.
        let mapping = unsafe { memmap2::Mmap::map(file.as_file()) }.unwrap();
        let (whole, mut end) = (Bytes::mapped(mapping, file.path()), 3);
        let mut next = |bytes: &Bytes| {
            end += bytes.len();
            whole.slice(end - bytes.len()..end).unwrap()
        };
        let mapped = matrices.iter().map(|it| Arc::new(relocated(it, &mut next)));
        let mapped = Vec::from_iter(mapped);
        let layer = |[router, gate, up, down]: [Arc<Matrix>; 4]| {
            (
                router,
                SwiGlu {
                    gate,
                    up,
                    down,
                    limit: 1.0,
                },
            )
        };
        Self {
            file,
            table: mapped[0].clone(),
            layers: mapped[1..]
                .as_chunks()
                .0
                .iter()
                .cloned()
                .map(layer)
                .collect(),
        }
    }

    /// Its outputs are each layer's input, ids, weights and result.
    fn plan(&self, phase: Phase, precision: Precision) -> Plan {
        let mut plan = Plan::new(
            Shape {
                phase,
                rows: 16,
                context: 16,
            },
            precision,
        );
        let input = plan.buffer(WIDTH);
        plan.push(Embed {
            table: self.table.clone(),
            scale: 16.0,
            output: input,
        });
        for (router, networks) in self.layers.iter().cloned() {
            let logits = plan.project(input, &[&router])[0];
            let [experts, weights, output] = [CHOSEN, CHOSEN, WIDTH].map(|it| plan.buffer(it));
            let (scoring, choice) = (Scoring::Softmax, Choice::Best { bias: None });
            plan.push(Route {
                logits,
                scoring,
                choice,
                scale: 1.0,
                experts,
                weights,
            });
            plan.push(Experts {
                input,
                experts,
                weights,
                networks,
                shared: None,
                forecast: None,
                output,
            });
            plan.outputs.extend([input, experts, weights, output]);
        }
        plan
    }
}

/// With room for a third of the experts.
fn paged(plan: Plan, source: ExpertSource) -> Plan {
    let cache_bytes = plan.expert_bytes() / 3;
    let paging = Some(Paging {
        cache_bytes,
        source,
    });
    plan.placed(&Placement {
        paging,
        ..Placement::default()
    })
}

fn cpu() -> Cpu {
    Cpu::new(Some(super::THREADS)).unwrap()
}

fn loaded(plan: &Plan) -> Cpu {
    let mut cpu = cpu();
    cpu.load(plan, CAPACITY, &|_| {}).unwrap();
    cpu
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

/// The bits of each output.
fn step(cpu: &mut Cpu, plan: &Plan, tokens: &[u32]) -> Result<Vec<Vec<u32>>> {
    let prepared = cpu.prepare(plan.clone())?;
    cpu.run(
        prepared,
        &[Span {
            slot: 0,
            pages: &[0],
            position: 0,
            tokens,
        }],
    )?;
    let read = |&output| Ok(bits(&cpu.read(prepared, output, tokens.len())?));
    plan.outputs.iter().map(read).collect()
}

#[test]
fn paged_experts_give_the_same_bits_whatever_is_cached() {
    let mixed = [Format::Q4K, Format::Fp4, Format::affine(4, 64, Number::F16)].repeat(3);
    let in_memory = ExpertSource::Memory { cpu_percent: None };
    // The second's experts are large enough to be read past the system's cache.
    for model in [Model::new(&mixed, 256), Model::new(&[Format::Q8_0; 4], 512)] {
        for source in [ExpertSource::Disk, in_memory] {
            let resident = [Phase::Decode, Phase::Prompt].map(|it| model.plan(it, Precision::Fast));
            let plans = resident.clone().map(|plan| paged(plan, source));
            let (mut whole, mut cpu) = (loaded(&resident[0]), loaded(&plans[0]));
            let (mut rng, mut used) = (Rng::with_seed(1), 0);
            for _ in 0..30 {
                let (phase, rows) = *rng.choice(&[(0, 1), (0, 1), (0, 3), (1, 16)]).unwrap();
                let tokens = Vec::from_iter((0..rows).map(|_| rng.u32(..TOKENS as u32)));
                let expected = step(&mut whole, &resident[phase], &tokens).unwrap();
                assert!(step(&mut cpu, &plans[phase], &tokens).unwrap() == expected);
                for layer in expected.chunks(4) {
                    used += (0..EXPERTS as u32)
                        .filter(|id| layer[1].contains(id))
                        .count() as u64;
                }
            }
            let traffic = cpu.traffic().unwrap();
            assert_eq!(traffic.hits + traffic.foreseen + traffic.misses, used);
            assert!(traffic.hits > 0 && traffic.misses > 0 && traffic.bytes_read > 0);
            assert_eq!(traffic.foreseen > 0, source == ExpertSource::Disk);
            assert_eq!(whole.traffic(), None);
        }
    }
}

#[test]
fn layers_that_route_by_token_never_miss() {
    let model = Model::new(&[Format::Q8_0; 9], 32);
    let mut plan = model.plan(Phase::Decode, Precision::Fast);
    let mut rng = Rng::with_seed(2);
    for op in &mut plan.ops {
        if let Op::Route(route) = op {
            let ids = (0..TOKENS * CHOSEN).map(|_| rng.u32(..EXPERTS as u32));
            route.choice = Choice::ByToken {
                table: ids.collect(),
            };
        }
    }
    let plan = paged(plan, ExpertSource::Disk);
    let mut cpu = loaded(&plan);
    for token in 0..20 {
        step(&mut cpu, &plan, &[token, token + 30]).unwrap();
    }
    let traffic = cpu.traffic().unwrap();
    assert!(traffic.misses == 0 && traffic.foreseen > 100, "{traffic:?}");
}

#[test]
fn progress_adds_up_to_what_is_resident() {
    let model = Model::new(&[Format::Q4K; 4], 256);
    let plan = paged(
        model.plan(Phase::Decode, Precision::Fast),
        ExpertSource::Disk,
    );
    let told = AtomicU64::new(0);
    cpu()
        .load(&plan, CAPACITY, &|bytes| _ = told.fetch_add(bytes, Relaxed))
        .unwrap();
    assert_eq!(told.into_inner(), plan.resident_bytes(CAPACITY));
}

#[test]
fn a_file_that_is_cut_short_fails_steps_until_it_is_whole_again() {
    for hidden in [32, 512] {
        let model = Model::new(&[Format::Q8_0; 4], hidden);
        let resident = model.plan(Phase::Decode, Precision::Fast);
        let expected = step(&mut loaded(&resident), &resident, &[1, 2, 3]).unwrap();
        let (plan, path) = (paged(resident, ExpertSource::Disk), model.file.path());
        let (mut cpu, contents) = (loaded(&plan), std::fs::read(path).unwrap());
        let file: &File = model.file.as_file();
        for length in [0, contents.len() / 3 + 1] {
            file.set_len(length as u64).unwrap();
            let error = step(&mut cpu, &plan, &[1, 2, 3]).unwrap_err().to_string();
            assert!(error.contains(path.to_str().unwrap()), "{error}");
            assert!(error.contains("cut short"), "{error}");
            file.write_all_at(&contents, 0).unwrap();
            assert!(step(&mut cpu, &plan, &[1, 2, 3]).unwrap() == expected);
        }
    }
}

#[test]
fn a_paged_plan_may_use_only_what_was_loaded() {
    let [ours, other] = [(); 2].map(|()| Model::new(&[Format::Q8_0; 4], 32));
    let plan = |model: &Model| {
        paged(
            model.plan(Phase::Decode, Precision::Fast),
            ExpertSource::Disk,
        )
    };
    let error = loaded(&plan(&ours)).prepare(plan(&other)).unwrap_err();
    assert_matches!(error, Error::Invalid(_));
}

#[test]
fn a_share_is_the_sum_of_its_experts_alone() {
    let (model, mut assistant) = (Model::new(&[Format::Iq2Xxs], 256), cpu());
    for precision in [Precision::Fast, Precision::Exact] {
        let plan = model.plan(Phase::Decode, precision);
        let outputs = step(&mut loaded(&plan), &plan, &[5, 9, 2, 40, 33]).unwrap();
        let [input, _, weights, whole] = [0, 1, 2, 3].map(|it| bytemuck::cast_slice(&outputs[it]));
        let (networks, experts) = (&model.layers[0].1, &outputs[1][..]);
        let all = ExpertShare {
            networks,
            precision,
            input,
            experts,
            weights,
            first: 0,
        };
        let mut sums = |share: ExpertShare| {
            let mut output = vec![f32::NAN; share.input.len()];
            assistant.assist(&share, &mut output).map(|()| output)
        };
        assert_eq!(bits(&sums(all).unwrap()), bits(whole));
        for first in 1..=EXPERTS {
            let is_ours = |at: usize| experts[at] as usize >= first;
            let kept = (0..experts.len()).map(|at| if is_ours(at) { weights[at] } else { 0.0 });
            let expected = sums(ExpertShare {
                weights: &Vec::from_iter(kept),
                ..all
            })
            .unwrap();
            assert_eq!(sums(ExpertShare { first, ..all }).unwrap(), expected);
            for (row, expected) in expected.chunks(WIDTH).enumerate() {
                let choices = row * CHOSEN..(row + 1) * CHOSEN;
                let ids = choices
                    .clone()
                    .map(|at| if is_ours(at) { experts[at] } else { u32::MAX });
                let alone = ExpertShare {
                    input: &input[row * WIDTH..][..WIDTH],
                    experts: &Vec::from_iter(ids),
                    weights: &weights[choices],
                    ..all
                };
                assert_eq!(sums(alone).unwrap(), expected);
            }
        }
        for bad in [f32::NAN, f32::INFINITY] {
            let input = &[&[bad], &input[1..]].concat();
            let output = sums(ExpertShare { input, ..all }).unwrap();
            assert!(output[..WIDTH].iter().all(|value| !value.is_finite()));
            assert_eq!(output[WIDTH..], whole[WIDTH..]);
        }
        assert!(
            sums(ExpertShare {
                weights: &weights[1..],
                ..all
            })
            .is_err()
        );
    }
}
