//! The formats of safetensors: a row is one stream of codes, and its scales lie apart.

use rorqual_ops::{Format, Number};

use super::lanes::*;
use super::{Place, Quantised, Unpacked};
use crate::matmul::apart::Layout;
use crate::matmul::scheme::*;
use crate::simd::*;

/// A run of codes of `bits`, each under dirty bits that fill up its byte.
#[inline(always)]
fn stream<I: Isa>(s: I, bytes: &[u8], bits: usize) -> Codes<I> {
    let width = bits as u32;
    match bits {
        2 => fours!(|four| s.fields(as_lanes(load(s, bytes)), 8 * four as u32, width)),
        4 => {
            let (early, late) = (as_lanes(load(s, bytes)), as_lanes(load(s, &bytes[64..])));
            let eights: [_; 2] = early.deinterleave(late).into();
            fours!(|four| s.fields(eights[four / 2], four as u32 % 2 * 16, width))
        }
        8 => s.deal(fours!(|quarter| load(s, &bytes[64 * quarter..]))),
        _ => s.deal(fours!(|quarter| {
            let window = (8 * bits * quarter).min(32 * bits - 64);
            let fours = u32x16::load_array(s, lanes!(|lane| lane as u32)) + 16 * quarter as u32;
            let starts = fours * (4 * width) - 8 * window as u32;
            let sources = ((starts >> 3) * 0x0101_0101 + 0x0302_0100).to_bytes() & 63;
            let words = as_lanes(s.permute(load(s, &bytes[window..]), sources));
            s.fields(words >> (starts & 7), 0, width)
        })),
    }
}

pub struct Fp4;

impl Quantised for Fp4 {
    type Scheme = SignedPairs<5>;
    const FORMAT: Format = Format::Fp4;

    #[inline(always)]
    fn unpack<I: Isa>(s: I, bytes: &[u8], place: Place) -> Unpacked<I> {
        let (weights, start) = (place.weights, (place.row, place.column));
        let layout = weights.apart.known(const { Layout::new(Self::FORMAT, 0) });
        let scales = layout.read(s, weights.scales, start);
        levelled::<I, Self>(s, stream(s, bytes, 4), DOUBLED_E2M1, scales * 0.5)
    }
}

/// Widens 16 bytes of E2M1 codes to 32 values: the low nibbles, and then the high.
#[inline(always)]
pub fn widen_e2m1<I: Isa>(s: I, bytes: &[u8], scale: f32, out: &mut [f32]) {
    let bytes = spread(s, load(s, bytes), lanes!(|lane| lane as u32)).to_bytes();
    for (nibbles, at) in [(bytes, 0), (lowered(bytes), LANES)] {
        let doubled: i32x16<I> = translate(s, DOUBLED_E2M1, 0, nibbles).bitcast();
        let values = (doubled >> 24).to_float::<f32x16<I>>() * 0.5;
        store(values * scale, &mut out[at..]);
    }
}

/// With groups of any size, and scales of any type.
pub struct Affine<const BITS: u8>;

/// Gives each width its scheme.
pub trait Width {
    type Scheme: Scheme;
}

macro_rules! widths {
    ($($($bits:literal)* => $scheme:ty),*) => {
        $($(impl Width for Affine<$bits> {
            type Scheme = $scheme;
        })*)*
    };
}
widths!(2 3 4 => AffinePairs<4>, 5 => AffinePairs<5>, 6 => AffinePairs<6>, 8 => SignedAffinePairs<8>);

impl<const BITS: u8> Quantised for Affine<BITS>
where
    Self: Width,
{
    type Scheme = <Self as Width>::Scheme;
    const FORMAT: Format = Format::affine(BITS, 32, Number::F32);

    #[inline(always)]
    fn unpack<I: Isa>(s: I, bytes: &[u8], place: Place) -> Unpacked<I> {
        let (weights, start) = (place.weights, (place.row, place.column));
        let scales = weights.apart.read(s, weights.scales, start);
        let minimums = -weights.apart.read(s, weights.biases, start);
        let codes = stream(s, bytes, BITS.into());
        if BITS == 8 {
            return Unpacked {
                minimums: scales.mul_add(-128.0, minimums),
                ..centred::<I, Self>(s, codes, 128, scales)
            };
        }
        Unpacked {
            codes: fours!(|four| codes[four] & (u8::MAX >> (8 - BITS))),
            scales,
            minimums,
        }
    }
}
