//! Tests that need to reach single kernels.

use std::collections::HashMap;

use rayon::prelude::*;
use rorqual_kernels::heads::{RawHeads, Target, Treatment, treat_heads};
use rorqual_ops::rounding::{E2M1, e4m3_to_f32};
use rorqual_ops::{Cache, CacheFormat, Retention, cases, testing};

use super::*;
use crate::adapters;
use crate::cuda::nvrtc;
use crate::vulkan::moltenvk;

fn open_all(apis: &[Api]) -> Vec<Gpu> {
    let found = apis
        .iter()
        .flat_map(|&api| adapters(api).unwrap_or_default());
    let gpus: Vec<Gpu> = found.map(|adapter| Gpu::open(&adapter).unwrap()).collect();
    if gpus.is_empty() {
        testing::skip(format_args!("there is no device for {apis:?}"));
    }
    gpus
}

const WIDTH: usize = 256;

/// Rows that hold every code, every tie between two codes, and the values beside each, under
/// several scales. Each run of 32 starts with the peak that sets its scale.
fn awkward_rows(codes: &[f32]) -> Vec<f32> {
    let ties = codes.windows(2).map(|pair| pair[0].midpoint(pair[1]));
    let points = codes.iter().copied().chain(ties);
    let values: Vec<f32> = points
        .flat_map(|value| [value.next_down(), value, value.next_up()])
        .collect();
    let largest = codes[codes.len() - 1];
    let mut rows = Vec::new();
    for (scale, peak) in [
        (1.0, largest),
        (-1.0, largest),
        (0.5, largest.next_up()),
        (64.0, largest * 0.75),
        (2e-7, largest),
    ] {
        for run in values.chunks(31) {
            rows.push(peak * scale);
            rows.extend(run.iter().map(|value| value.clamp(0.0, peak) * scale));
            rows.resize(rows.len().next_multiple_of(32), 0.0);
        }
    }
    rows.resize(rows.len().next_multiple_of(WIDTH) + WIDTH, 0.0);
    let mut rng = fastrand::Rng::with_seed(7);
    // Ties of BF16 and F16, among others.
    rows.extend(
        (0..16 * WIDTH).map(|_| f32::from_bits(((rng.f32() - 0.5) * 9.0).to_bits() & !0xfff)),
    );
    // Devices may flush f32 subnormals.
    rows.iter()
        .map(|&value| if value.is_subnormal() { 0.0 } else { value })
        .collect()
}

#[test]
fn cache_rounding_equals_the_reference_to_the_bit() {
    let e4m3: Vec<f32> = (0..0x7f).map(e4m3_to_f32).collect();
    let formats = [
        (CacheFormat::Fp8 { group: 32, tail: 0 }, &e4m3[..]),
        (
            CacheFormat::Fp8 {
                group: 128,
                tail: 128,
            },
            &e4m3[..],
        ),
        (
            CacheFormat::Fp8 {
                group: 64,
                tail: 64,
            },
            &e4m3[..],
        ),
        (CacheFormat::Fp4, &E2M1[..8]),
        (CacheFormat::Fp4Fine, &E2M1[..8]),
        (CacheFormat::F16, &e4m3[..]),
    ];
    for mut gpu in open_all(&Api::ALL) {
        for (format, codes) in formats {
            let values = awkward_rows(codes);
            let rows = values.len() / WIDTH;
            let mut plan = Plan::new(
                Shape {
                    phase: Phase::Prompt,
                    rows,
                    context: rows,
                },
                Precision::Exact,
            );
            let (input, output) = (plan.buffer(WIDTH), plan.buffer(WIDTH));
            (plan.inputs, plan.outputs) = (vec![input], vec![output]);
            let like = Some(Cache {
                retention: Retention::Paged { ratio: 1 },
                format,
                width: WIDTH,
            });
            let prepared = gpu.prepare_launches(plan, |lowered, step| {
                let treatment = Treatment {
                    width: WIDTH,
                    ..Treatment::default()
                };
                let target = Target::Buffer {
                    output: lowered.view(output),
                    like,
                };
                let raw = RawHeads::new(lowered.view(input), treatment);
                vec![treat_heads("round", step, raw, target)]
            });
            let prepared = prepared.unwrap();
            gpu.write(prepared, input, &values).unwrap();
            gpu.run_launches(prepared, rows).unwrap();

            let mut expected = values.clone();
            expected.chunks_mut(WIDTH).for_each(|row| format.round(row));
            let rounded = gpu.read(prepared, output, rows).unwrap();
            for (index, (got, wanted)) in rounded.iter().zip(&expected).enumerate() {
                let value = values[index];
                assert_eq!(
                    got.to_bits(),
                    wanted.to_bits(),
                    "{format:?} on {}: {value:e} at {index} gave {got:e}, not {wanted:e}",
                    gpu.name()
                );
            }
        }
    }
}

fn launches_of(case: &cases::Case, profile: Profile) -> Vec<Launch> {
    let plan = case.plan();
    lower(
        &plan,
        &Inventory::of(&plan, Capacity::default(), profile, None),
        profile,
    )
    .unwrap()
    .launches
}

/// Turns the last float multiplication of a SPIR-V module, if it has one, into an addition.
fn plant_fault(code: &mut [u8]) {
    const MULTIPLY: u32 = 5 << 16 | 133;
    const ADD: u32 = 5 << 16 | 129;
    let words = code.as_chunks_mut::<4>().0;
    if let Some(last) = words
        .iter_mut()
        .rfind(|word| u32::from_le_bytes(**word) == MULTIPLY)
    {
        *last = ADD.to_le_bytes();
    }
}

/// Makes some of a case's kernels run SPIR-V that `edit` has changed.
fn edit_kernels(gpu: &mut Gpu, case: &cases::Case, prefix: &str, edit: fn(&mut Vec<u8>)) {
    for launch in launches_of(case, gpu.profile) {
        if launch.name.starts_with(prefix) {
            let mut compiled = gpu.device.compile(&launch).unwrap();
            edit(&mut compiled.code);
            let pipeline = gpu.device.install(&compiled, &launch).unwrap();
            gpu.pipelines.substitute(launch.variant, Ok(pipeline));
        }
    }
}

#[test]
fn a_fault_planted_in_a_kernel_fails_its_case() {
    let targets = [
        ("project/q8_0/decode/fast", "mat-vec"),
        ("norm/plain/decode/fast", "norm"),
        ("hyper_connect/tiny/decode/fast", "hyper collapse"),
        ("route/biased/decode/fast", "route"),
        ("compress/hadamard/prompt/exact", "compress"),
        ("sparse_attention/rounded/decode/exact", "attention join"),
    ];
    let table = cases::all();
    for mut gpu in open_all(&[Api::Vulkan]) {
        for (name, kernel) in targets {
            let case = table.iter().find(|case| case.name == name).unwrap();
            case.check(&mut gpu).unwrap();
            edit_kernels(&mut gpu, case, kernel, |code| plant_fault(code));
            assert!(
                case.check(&mut gpu).is_err(),
                "{name} missed a fault in {kernel}"
            );
            gpu.pipelines = Pipelines::new(&*gpu.device);
        }
    }
}

/// One variant of each kernel for each format and width, at the default precision.
fn sample_of_kernels(profile: Profile) -> Vec<Launch> {
    let mut sample = HashMap::new();
    for case in cases::all()
        .iter()
        .filter(|case| case.name.ends_with("fast"))
    {
        for launch in launches_of(case, profile) {
            let is_shape = |word: &&str| word.starts_with(char::is_numeric) && word.contains('x');
            let kind: Vec<&str> = launch
                .name
                .split(' ')
                .filter(|word| !is_shape(word))
                .collect();
            let formats_matter =
                !launch.name.starts_with("expert") && !launch.name.ends_with("gate+up");
            let key = if formats_matter {
                kind.join(" ")
            } else {
                kind[..kind.len().min(2)].join(" ")
            };
            // The last is at the real sizes, where the table has them.
            sample.insert((key, case.name.contains("prompt")), launch);
        }
    }
    sample.into_values().collect()
}

#[test]
fn kernels_compile_for_cuda() {
    if let Err(cause) = nvrtc::version() {
        return testing::skip(cause);
    }
    let profile = Profile::cuda(90, 227 << 10);
    sample_of_kernels(profile).par_iter().for_each(|launch| {
        let source = launch.cuda().unwrap();
        assert!(
            source.shared_bytes <= profile.shared_bytes,
            "{}",
            launch.name
        );
        let compiled = nvrtc::compile(&source.code, 90);
        compiled.unwrap_or_else(|error| panic!("{}: {error}", launch.name));
    });
}

/// Only a device with much shared memory copies a table to its banks. This one still fits 32 KiB.
#[test]
fn a_table_with_copies_gives_the_same_products() {
    let mut table = cases::all();
    table.retain(|case| case.name == "project/iq3_xxs/decode/fast");
    for mut gpu in open_all(&[Api::Vulkan]) {
        gpu.profile.shared_bytes = 100 << 10;
        let launches = launches_of(&table[0], gpu.profile);
        let shared_bytes = launches.iter().map(|it| it.spirv().unwrap().shared_bytes);
        assert_eq!(shared_bytes.max().unwrap() >> 10, 16);
        table[0].check(&mut gpu).unwrap();
    }
}

fn adapt_for_moltenvk(code: &mut Vec<u8>) {
    let words: Vec<u32> = bytemuck::pod_collect_to_vec(code);
    *code = bytemuck::pod_collect_to_vec(&moltenvk::adapt(&words));
}

#[test]
fn kernels_still_work_as_they_are_adapted_for_moltenvk() {
    let mut table = cases::all();
    table.retain(|case| {
        ["norm/plain/", "route/biased/"]
            .iter()
            .any(|it| case.name.starts_with(it))
    });
    for mut gpu in open_all(&[Api::Vulkan]) {
        for case in &table {
            edit_kernels(&mut gpu, case, "", adapt_for_moltenvk);
            case.check(&mut gpu).unwrap();
        }
    }
}

#[test]
fn kernels_survive_moltenvks_translation() {
    let Some(emulator) = rorqual_emulator::Emulator::new() else {
        return;
    };
    if let Err(cause) = std::process::Command::new("spirv-cross").output() {
        return testing::skip(format_args!("spirv-cross: {cause}"));
    }
    // The AMD card of an Intel Mac.
    let profile = Profile {
        plane: 64,
        max_threads: 1024,
        matrix_unit: rorqual_kernels::MatrixUnit::Lanes,
        as_stored: false,
        ..Profile::APPLE
    };
    let check = |launch: &Launch| {
        let module = launch.spirv().unwrap();
        assert!(
            module.shared_bytes <= profile.shared_bytes,
            "{}",
            launch.name
        );
        let module = moltenvk::adapt(&module.code);
        let checked = emulator.check_translation(bytemuck::cast_slice(&module));
        checked.err().map(|why| format!("{}: {why}", launch.name))
    };
    let sample = sample_of_kernels(profile);
    let failures: Vec<String> = sample.par_iter().filter_map(check).collect();
    println!("{} kernels were translated", sample.len());
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
