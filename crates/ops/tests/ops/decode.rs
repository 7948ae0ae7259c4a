use rorqual_ops::Format;
use rorqual_ops::cases::random;
use rorqual_ops::scalar::inverse_rms;

use crate::{decoded, matrix};

/// As in `tools/decoder_digests.py`.
fn stream(length: usize) -> Vec<u8> {
    let next = |state: &mut u64, _| {
        *state = (state.wrapping_mul(6364136223846793005)).wrapping_add(1442695040888963407);
        Some((*state >> 56) as u8)
    };
    (0..length).scan(0, next).collect()
}

#[test]
fn gguf_formats_decode_as_the_gguf_package_does_to_the_bit() {
    let (rows, columns) = (64, 1024);
    let digests: Vec<&str> = include_str!("decoder_digests.txt").lines().collect();
    let stored_whole = |format: &Format| format.scale_bytes(rows, columns) == 0;
    for format in Format::ALL.into_iter().filter(stored_whole) {
        let mut bytes = stream(rows * format.row_bytes(columns));
        if format == Format::Mxfp4 {
            let scales = bytes.iter_mut().step_by(format.block_bytes());
            scales.for_each(|scale| *scale = (*scale).min(254));
        }
        let matrix = matrix(format, [rows, columns], bytes, Vec::new());
        let mut crc = flate2::Crc::new();
        for weight in (0..rows).flat_map(|row| decoded(&matrix, row)) {
            let canonical = if weight.is_nan() {
                f32::NAN
            } else {
                weight + 0.0
            };
            crc.update(&canonical.to_le_bytes());
        }
        let line = format!("{format} {}", crc.sum());
        assert!(digests.contains(&&*line), "{line} is not in {digests:?}");
    }
}

#[test]
fn fp8_tiles_are_row_major_and_cut_short_at_the_edges() {
    let shape @ [rows, columns] = [130, 288];
    let powers = [1.0f32, 2.0, 4.0, 8.0, 16.0, 32.0];
    for (format, scales) in [
        (Format::Fp8, vec![127, 128, 129, 130, 131, 132]),
        (Format::Fp8F32Scales, powers.map(f32::to_le_bytes).concat()),
    ] {
        let matrix = matrix(format, shape, vec![0xbc; rows * columns], scales);
        for (row, scales) in [(127, &powers[..3]), (128, &powers[3..])] {
            let expected = (0..columns).map(|column| -1.5 * scales[column / 128]);
            assert_eq!(decoded(&matrix, row), expected.collect::<Vec<_>>());
        }
    }
}

#[test]
fn fp4_has_even_columns_in_the_low_nibble_and_scales_by_row() {
    let matrix = matrix(
        Format::Fp4,
        [2, 64],
        vec![0xf1; 64],
        vec![127, 128, 129, 126],
    );
    let expected = [[2.0, -24.0].repeat(16), [0.25, -3.0].repeat(16)].concat();
    assert_eq!(decoded(&matrix, 1), expected);
}

#[test]
fn random_matrices_keep_magnitudes_and_start_at_odd_addresses() {
    let mut rng = fastrand::Rng::with_seed(1);
    for format in Format::ALL {
        let matrix = random::matrix(&mut rng, format, [1, 256, 1024]);
        assert_eq!(matrix.stack[0].values.as_ptr().addr() % 2, 1);
        let weights: Vec<f32> = (0..256).flat_map(|row| decoded(&matrix, row)).collect();
        let gain = 32.0 / inverse_rms(&weights, 0.0);
        assert!((0.7..1.5).contains(&gain), "{format} has a gain of {gain}");
    }
}
