//! Number formats, by integer arithmetic wherever devices would differ.

use cubecl::prelude::*;
use half::f16;
use rorqual_ops::rounding::{E2M1_MAX, E4M3_MAX, FP4_LEAST_PEAK, FP8_LEAST_PEAK};

pub type Quad = Vector<f32, Const<4>>;
pub type Words = Vector<u32, Const<4>>;
pub type WordPair = Vector<u32, Const<2>>;

define_scalar!(pub Operand);
/// Four inputs of a tile product: f16 where there is a matrix unit, and f32 elsewhere.
pub type OperandQuad = Vector<Operand, Const<4>>;

/// The lowest bit of each byte.
pub const ONES: u32 = 0x0101_0101;

/// Bytes 0 and 2.
pub const EVEN_BYTES: u32 = 0x00ff_00ff;

const INFINITY_BITS: u32 = 0x7f80_0000;

#[cube]
pub fn two<T: Scalar>(a: T, b: T) -> Vector<T, Const<2>> {
    let mut vector = Vector::<T, Const<2>>::new(a);
    vector.insert(1usize, b);
    vector
}

#[cube]
pub fn four<T: Scalar>(a: T, b: T, c: T, d: T) -> Vector<T, Const<4>> {
    let mut vector = Vector::<T, Const<4>>::new(a);
    vector.insert(1usize, b);
    vector.insert(2usize, c);
    vector.insert(3usize, d);
    vector
}

/// Element `index % 4`, without the local memory that a dynamic index would cost.
#[cube]
pub fn element<T: Scalar>(vector: Vector<T, Const<4>>, index: usize) -> T {
    let odd = index % 2 == 1;
    let low = select(odd, vector.extract(1usize), vector.extract(0usize));
    let high = select(odd, vector.extract(3usize), vector.extract(2usize));
    select(index % 4 >= 2, high, low)
}

#[cube]
pub fn shared_quad(values: &[f32], quad: usize) -> Quad {
    let at = quad * 4;
    four::<f32>(values[at], values[at + 1], values[at + 2], values[at + 3])
}

/// Byte `index % 4`.
#[cube]
pub fn byte(word: u32, index: usize) -> u32 {
    (word >> (index % 4 * 8) as u32) & 0xff
}

#[cube]
pub fn sum_of(quad: Quad) -> f32 {
    (quad.extract(0usize) + quad.extract(1usize)) + (quad.extract(2usize) + quad.extract(3usize))
}

/// `start + a · b`, for 16 signed bytes each.
#[cube]
pub fn add_byte_dot(start: i32, a: Words, b: Words) -> i32 {
    let mut sum = start;
    #[unroll]
    for i in 0..4usize {
        let (a, b) = (a.extract(i), b.extract(i));
        sum = dp4a(i32::reinterpret(a), i32::reinterpret(b), sum);
    }
    sum
}

/// `sum + a · b`, in one fixed order.
#[cube]
pub fn add_dot(sum: f32, a: Quad, b: Quad) -> f32 {
    let mut total = sum;
    #[unroll]
    for i in 0..4usize {
        total = fma(a.extract(i), b.extract(i), total);
    }
    total
}

/// The bits of the largest magnitude. Unlike a float maximum, this keeps a NaN.
#[cube]
pub fn peak_bits(quad: Quad) -> u32 {
    let bits = Words::reinterpret(quad) & Words::new(0x7fff_ffffu32);
    let low = max(bits.extract(0usize), bits.extract(1usize));
    max(low, max(bits.extract(2usize), bits.extract(3usize)))
}

#[cube]
pub fn is_finite_bits(bits: u32) -> bool {
    bits & INFINITY_BITS != INFINITY_BITS
}

/// An integer that sorts as `value` does, with both zeros equal.
#[cube]
pub fn sort_key(value: f32) -> u32 {
    let bits = u32::reinterpret(value);
    select(bits > 0x8000_0000u32, !bits, bits | 0x8000_0000u32)
}

#[cube]
pub fn sigmoid(value: f32) -> f32 {
    1.0f32 / (1.0f32 + (-value).exp())
}

/// `silu(min(gate, limit)) * clamp(up, -limit, limit)`, where a value that is not finite gives NaN.
#[cube]
pub fn swiglu(gate: Quad, up: Quad, limit: f32) -> Quad {
    let mut result = Quad::new(0.0f32);
    #[unroll]
    for i in 0..4usize {
        let (g, u) = (gate.extract(i), up.extract(i));
        let limited = min(g, limit);
        let value = limited * sigmoid(limited) * clamp(u, -limit, limit);
        let finite = is_finite_bits(max(u32::reinterpret(g) << 1, u32::reinterpret(u) << 1) >> 1);
        let bits = select(finite, u32::reinterpret(value), 0x7fc0_0000u32);
        result.insert(i, f32::reinterpret(bits));
    }
    result
}

/// The f16 in half `index % 2` of a word.
#[cube]
pub fn from_f16(word: u32, index: usize) -> f32 {
    let shifted = word >> (index % 2 * 16) as u32;
    f32::cast_from(Vector::<f16, Const<2>>::reinterpret(shifted).extract(0usize))
}

#[cube]
pub fn from_f16_quad(low: u32, high: u32) -> Quad {
    Quad::cast_from(Vector::<f16, Const<4>>::reinterpret(two::<u32>(low, high)))
}

#[cube]
pub fn from_bf16_quad(low: u32, high: u32) -> Quad {
    let top = 0xffff_0000u32;
    Quad::reinterpret(four::<u32>(low << 16, low & top, high << 16, high & top))
}

/// From the pairs of f16 that hold values 0 and 2, and 1 and 3.
#[cube]
pub fn from_f16_woven(even: u32, odd: u32) -> Quad {
    let values = from_f16_quad(even, odd);
    four::<f32>(
        values.extract(0usize),
        values.extract(2usize),
        values.extract(1usize),
        values.extract(3usize),
    )
}

/// Appends eight values, from the pairs of f16 that hold values `i` and `i + 4`.
#[cube]
pub fn push_f16_octet(quads: &mut Sequence<Quad>, pairs: Words) {
    let first = from_f16_quad(pairs.extract(0usize), pairs.extract(1usize));
    let second = from_f16_quad(pairs.extract(2usize), pairs.extract(3usize));
    #[unroll]
    for i in 0..2usize {
        quads.push(four::<f32>(
            first.extract(i),
            first.extract(i + 2),
            second.extract(i),
            second.extract(i + 2),
        ));
    }
}

/// Rounds to nearest, ties to even, dropping the last `dropped` bits.
#[cube]
fn round_bits(bits: u32, #[comptime] dropped: u32) -> u32 {
    (bits + comptime!((1u32 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped
}

#[cube]
pub fn to_bf16_pair(low: f32, high: f32) -> u32 {
    round_bits(u32::reinterpret(low), 16u32) | (round_bits(u32::reinterpret(high), 16u32) << 16)
}

/// Drivers drop a conversion to f16 and back, so this does without one.
#[cube]
pub fn round_to_f16(quad: Quad) -> Quad {
    let mut rounded = quad;
    #[unroll]
    for i in 0..4usize {
        let size = quad.extract(i).abs();
        // The last place of 0.5 is the step of f16's subnormals.
        let steps = u32::reinterpret(size + 0.5f32) & 0x7ff;
        let subnormal = u32::reinterpret(f32::cast_from(steps) * comptime!(2f32.powi(-24)));
        let normal = round_bits(u32::reinterpret(size), 13u32) << 13;
        let bits = select(size < comptime!(2f32.powi(-14)), subnormal, normal);
        let bits = select(size >= 65520.0f32, INFINITY_BITS, bits);
        rounded.insert(
            i,
            f32::reinterpret(bits | (u32::reinterpret(quad.extract(i)) & 0x8000_0000u32)),
        );
    }
    rounded
}

/// Byte 0, which is subnormal as an f32, counts as zero.
#[cube]
pub fn from_e8m0(exponent: u32) -> f32 {
    f32::reinterpret(exponent << 23)
}

/// What [`from_e4m3_quad`] leaves for its caller to multiply by.
pub const E4M3_FACTOR: f32 = 256.0;

/// Four E4M3 codes, by way of f16, whose subnormals no device flushes.
#[cube]
pub fn from_e4m3_quad(codes: u32) -> Quad {
    let even = ((codes & 0x007f_007fu32) << 7) | ((codes & 0x0080_0080u32) << 8);
    let odd = ((codes & 0x7f00_7f00u32) >> 1) | (codes & 0x8000_8000u32);
    from_f16_woven(even, odd)
}

/// Four E2M1 codes, one in the low nibble of each byte, as signed bytes of twice their values.
#[cube]
pub fn doubled_e2m1(codes: u32) -> u32 {
    // Codes 0 to 4 are their own doubles; 5, 6 and 7 need 1, 2 and 5 more.
    let excess = codes & (((codes >> 2) & ONES) * 3);
    let magnitude = (codes & 0x0707_0707u32) + excess + (excess & (excess << 1));
    let negated = (0x8080_8080u32 - magnitude) ^ 0x8080_8080u32;
    let negative = ((codes >> 3) & ONES) * 0xff;
    (magnitude & !negative) | (negated & negative)
}

/// Moves the lowest four runs of `bits` bits to a byte each.
#[cube]
pub fn spread(codes: u32, #[comptime] bits: usize) -> u32 {
    let pair = comptime!((1u32 << (2 * bits)) - 1);
    let single = comptime!(((1u32 << bits) - 1) * 0x1_0001);
    let upper = codes << comptime!(16 - 2 * bits as u32);
    let pairs = (codes & pair) | (upper & comptime!(pair << 16));
    (pairs & single) | ((pairs << comptime!(8 - bits as u32)) & comptime!(single << 8))
}

/// Moves each of the lowest four bits to bit `place` of a byte.
#[cube]
pub fn bits_to_bytes(bits: u32, #[comptime] place: u32) -> u32 {
    ((bits & 0xf) * comptime!(0x0020_4081u32 << place)) & comptime!(ONES << place)
}

/// A small float with no infinity, under a power-of-two scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Minifloat {
    E4m3,
    E2m1,
}

impl Minifloat {
    pub fn bits(self) -> u32 {
        match self {
            Self::E4m3 => 8,
            Self::E2m1 => 4,
        }
    }

    /// Mantissa bits, exponent bias, the largest value, and the least peak that a scale allows for.
    fn facts(self) -> (u32, u32, f32, f32) {
        match self {
            Self::E4m3 => (3, 7, E4M3_MAX, FP8_LEAST_PEAK),
            Self::E2m1 => (1, 1, E2M1_MAX, FP4_LEAST_PEAK),
        }
    }
}

/// The E8M0 scale of a group whose largest magnitude has the bits `peak`.
#[cube]
pub fn scale_exponent(peak: u32, #[comptime] kind: Minifloat) -> u32 {
    let least = comptime!(kind.facts().3.to_bits());
    let ratio = f32::reinterpret(max(peak, least)) * comptime!(kind.facts().2.recip());
    (u32::reinterpret(ratio) + 0x007f_ffffu32) >> 23
}

/// The codes of four values under the scale `exponent`, packed from the lowest bit up.
#[cube]
pub fn to_minifloats(quad: Quad, exponent: u32, #[comptime] kind: Minifloat) -> u32 {
    let mantissa = comptime!(kind.facts().0);
    let bias = comptime!(kind.facts().1);
    let least_normal = comptime!(2f32.powi(1 - bias as i32));
    // Adding this leaves exactly the subnormal code in the last bits of the sum.
    let aligner = comptime!(least_normal * 2f32.powi(23 - mantissa as i32));
    let scaled = quad * Quad::new(from_e8m0(254 - exponent));
    let mut codes = 0u32;
    #[unroll]
    for i in 0..4usize {
        let value = scaled.extract(i);
        let size = min(value.abs(), comptime!(kind.facts().2));
        let subnormal = u32::reinterpret(size + aligner) & 0xf;
        let rounded = round_bits(u32::reinterpret(size), comptime!(23 - mantissa));
        let normal = rounded - comptime!((127 - bias) << mantissa);
        let sign = (u32::reinterpret(value) >> 31) << comptime!(kind.bits() - 1);
        let code = sign | select(size < least_normal, subnormal, normal);
        codes |= code << comptime!(kind.bits() * i as u32);
    }
    codes
}

/// The inverse of [`to_minifloats`].
#[cube]
pub fn from_minifloats(codes: u32, exponent: u32, #[comptime] kind: Minifloat) -> Quad {
    let scale = from_e8m0(exponent);
    if comptime!(kind == Minifloat::E4m3) {
        from_e4m3_quad(codes) * Quad::new(scale * E4M3_FACTOR)
    } else {
        // Each code becomes the E4M3 code of a 64th of its value.
        let nibbles = spread(codes, 4usize);
        let bytes = ((nibbles & 0x0707_0707u32) << 2) | ((nibbles & 0x0808_0808u32) << 4);
        from_e4m3_quad(bytes) * Quad::new(scale * (64.0 * E4M3_FACTOR))
    }
}
