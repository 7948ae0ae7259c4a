//! Code that needs no more than every machine of its architecture has.

use half::f16;

use super::*;

#[cfg(target_arch = "x86_64")]
pub type Baseline = fearless_simd::Sse2;
#[cfg(not(target_arch = "x86_64"))]
pub type Baseline = fearless_simd::Fallback;

pub fn token() -> Token {
    #[cfg(target_arch = "x86_64")]
    let baseline = (fearless_simd::Level::baseline().as_sse2()).expect("x86-64 includes SSE2");
    #[cfg(not(target_arch = "x86_64"))]
    let baseline = Baseline::new();
    Token::Portable(baseline)
}

// Inlined into every unrolled kernel, these loops would take most of the crate's build time.
impl Isa for Baseline {
    const TILE_TOKENS: usize = 2;
    const FUSES: bool = false;

    #[inline(never)]
    fn dot(
        self,
        _: CodeRange,
        mut sums: i32x16<Self>,
        codes: u8x64<Self>,
        inputs: u8x64<Self>,
    ) -> i32x16<Self> {
        let signed = |byte: u8| i16::from(byte as i8);
        let products: [i16; 64] = std::array::from_fn(|i| signed(codes[i]) * signed(inputs[i]));
        for (sum, four) in sums.iter_mut().zip(products.as_chunks::<4>().0) {
            *sum += four.iter().copied().map(i32::from).sum::<i32>();
        }
        sums
    }

    #[inline(never)]
    fn widen_f16(self, halves: u16x16<Self>) -> f32x16<Self> {
        f32x16::from_fn(self, |lane| f16::from_bits(halves[lane]).to_f32_const())
    }

    #[inline(never)]
    fn shuffle(self, bytes: u8x64<Self>, sources: u8x64<Self>) -> u8x64<Self> {
        u8x64::from_fn(self, |i| bytes[i / 16 * 16 + usize::from(sources[i] % 16)])
    }

    #[inline(never)]
    fn permute(self, bytes: u8x64<Self>, sources: u8x64<Self>) -> u8x64<Self> {
        u8x64::from_fn(self, |i| bytes[usize::from(sources[i] % 64)])
    }

    #[inline(never)]
    fn look_up<const N: usize>(self, table: &[u16; N], indices: u16x32<Self>) -> u16x32<Self> {
        isa::look_up_each(table, indices)
    }
}
