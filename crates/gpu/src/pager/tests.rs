use fastrand::Rng;
use rorqual_ops::cases::random;
use rorqual_ops::decode::Row;
use rorqual_ops::{
    Capacity, Choice, ExpertSource, Experts, Format, Paging, Placement, Precision, Route, Scoring,
    Shape, Span, SwiGlu, testing,
};

use super::*;
use crate::{Api, Gpu, adapters};

const WIDTH: usize = 256;
const EXPERTS: usize = 8;
const CHOSEN: usize = 2;

/// One whose signs packing reorders, and a larger one whose scales are apart. Each more takes
/// seconds to compile.
const FORMATS: [Format; 3] = [Format::Iq2Xxs, Format::Fp4, Format::Iq2Xxs];

/// Layers side by side, which all take the plan's inputs: a row, and the logits of a router.
fn plan(layers: &[SwiGlu], phase: Phase, rows: usize) -> Plan {
    let shape = Shape {
        phase,
        rows,
        context: rows,
    };
    let mut plan = Plan::new(shape, Precision::Fast);
    let [input, logits] = [WIDTH, EXPERTS].map(|width| plan.buffer(width));
    plan.inputs.extend([input, logits]);
    for networks in layers {
        let [experts, weights, output] = [CHOSEN, CHOSEN, WIDTH].map(|width| plan.buffer(width));
        plan.push(Route {
            logits,
            scoring: Scoring::Sigmoid,
            choice: Choice::Best { bias: None },
            scale: 1.0,
            experts,
            weights,
        });
        plan.push(Experts {
            input,
            experts,
            weights,
            networks: networks.clone(),
            shared: None,
            forecast: None,
            output,
        });
        plan.outputs.push(output);
    }
    plan
}

/// The bits of each layer's output, in steps of each kind of kernel.
fn outputs(gpu: &mut Gpu, layers: &[SwiGlu], placement: &Placement) -> Vec<Vec<u32>> {
    let placed = |phase, rows| plan(layers, phase, rows).placed(placement);
    let capacity = Capacity {
        sequences: 1,
        pages: 1,
    };
    gpu.load(&placed(Phase::Decode, 1), capacity, &|_| {})
        .unwrap();
    let (mut rng, mut outputs) = (Rng::with_seed(2), vec![Vec::new(); layers.len()]);
    for (phase, rows) in [(Phase::Decode, 1), (Phase::Prompt, 32), (Phase::Decode, 16)] {
        let plan = placed(phase, rows);
        let prepared = gpu.prepare(plan.clone()).unwrap();
        for rows in [rows, rows.div_ceil(5), rows] {
            for &input in &plan.inputs {
                let values = random::vector(&mut rng, rows * input.width, 0.0, 1.0);
                gpu.write(prepared, input, &values).unwrap();
            }
            let span = Span {
                slot: 0,
                pages: &[0],
                position: 0,
                tokens: &vec![0; rows],
            };
            assert!(!gpu.run(prepared, &[span]).unwrap().faults.contains(&true));
            for (all, &output) in outputs.iter_mut().zip(&plan.outputs) {
                all.extend(
                    gpu.read(prepared, output, rows)
                        .unwrap()
                        .into_iter()
                        .map(f32::to_bits),
                );
            }
        }
    }
    outputs
}

#[test]
fn experts_of_mixed_formats_give_the_same_bits_from_the_smallest_cache() {
    let found = Api::ALL
        .map(|api| adapters(api).unwrap_or_default())
        .concat();
    if found.is_empty() {
        return testing::skip("there is no GPU");
    }
    for adapter in found {
        let mut rng = Rng::with_seed(1);
        let layers = Vec::from_iter(FORMATS.iter().map(|&format| {
            let [gate, up, down] =
                [(); 3].map(|()| random::matrix(&mut rng, format, [EXPERTS, WIDTH, WIDTH]));
            SwiGlu {
                gate,
                up,
                down,
                limit: 10.0,
            }
        }));
        let mut gpu = Gpu::open(&adapter).unwrap();
        let resident = outputs(&mut gpu, &layers, &Placement::default());
        let paging = Some(Paging {
            cache_bytes: rorqual_paging::least_bytes(&plan(&layers, Phase::Decode, 1)),
            source: ExpertSource::Disk,
        });
        let paged = outputs(
            &mut gpu,
            &layers,
            &Placement {
                paging,
                ..Placement::default()
            },
        );
        let pairs = FORMATS.iter().zip(resident.iter().zip(&paged));
        let differing = Vec::from_iter(pairs.filter(|(_, (a, b))| a != b).map(|it| it.0));
        assert!(differing.is_empty(), "{differing:?} on {adapter:?}");
        assert!(gpu.traffic().unwrap().misses > 0);
    }
}

#[test]
fn a_slot_of_zeros_holds_only_zeros_in_every_format() {
    let zeros = &[0; 4 * WIDTH][..];
    for format in Format::ALL {
        let mut weights = [1.0; WIDTH];
        format.decode(
            Row {
                values: zeros,
                scales: zeros,
                biases: zeros,
            },
            &mut weights,
        );
        assert_eq!(weights, [0.0; WIDTH], "{format}");
    }
}
