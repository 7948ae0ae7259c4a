//! IQ2_XXS's table of eight magnitudes for each code, in shared memory.

use rorqual_ops::decode::IQ2_XXS_GRID;

use crate::lanes::thread;
use crate::numbers::{ONES, WordPair, byte, two};
use crate::prelude::*;
use crate::ptx;
use crate::weights::Weights;

const CODES: usize = 256;
const SIGNS: usize = 128;

/// The most shared memory that a codebook takes.
pub const CODEBOOK_BYTES: usize = 8 * CODES + 4 * SIGNS;

/// With PTX, the table holds byte selectors: a nibble for each weight, whose low bits pick its
/// magnitude and whose third bit its sign. That halves the instructions, which bound this format.
#[derive(CubeType)]
pub struct Codebook {
    table: Shared<[u32]>,
    signs: Shared<[u32]>,
    /// The three magnitudes. As a constant, this would be moved to a register before each use.
    positive: u32,
    #[cube(comptime)]
    selectors: bool,
}

/// The eighth sign makes the number of negative weights even.
#[cube]
fn eight_signs(seven: u32) -> u32 {
    seven | (seven.count_ones() << 7)
}

#[cube]
impl Codebook {
    /// Serves both matrices. The whole cube must call this.
    pub fn load(first: &Weights, second: &Weights) -> Codebook {
        let needed = comptime!(first.grid.bound() || second.grid.bound());
        let selectors = comptime!(first.profile.ptx);
        let mut table = Shared::<[u32]>::new_aligned_slice(
            comptime!(if needed { 2 * CODES } else { 1 }),
            8usize,
        );
        let mut signs =
            Shared::<[u32]>::new_slice(comptime!(if needed && selectors { SIGNS } else { 1 }));
        let mut positive = 0u32;
        if needed {
            let source = if comptime!(first.grid.bound()) {
                first
            } else {
                second
            };
            for code in range_stepped(thread(), CODES, CUBE_DIM_X as usize) {
                let (low, high) = (source.grid[2 * code], source.grid[2 * code + 1]);
                if selectors {
                    let eight = eight_signs(code as u32);
                    let mut magnitudes = 0u32;
                    let mut negatives = 0u32;
                    #[unroll]
                    for i in 0..8u32 {
                        // The magnitudes 8, 25 and 43 have the high nibbles 0, 1 and 2.
                        let word = if i < 4 { low } else { high };
                        magnitudes |= ((word >> (i % 4 * 8 + 4)) & 3) << (4 * i);
                        negatives |= ((eight >> i) & 1) << (4 * i + 2);
                    }
                    table[code] = magnitudes;
                    if code < SIGNS {
                        signs[code] = negatives;
                    }
                } else {
                    table[2 * code] = low;
                    table[2 * code + 1] = high;
                }
            }
            // The index is always 0. Going through memory hides the constant from the compiler.
            positive =
                source.grid[thread() / 1024] ^ comptime!(IQ2_XXS_GRID[0] as u32 ^ 0x002b_1908);
            sync_cube();
        }
        Codebook {
            table,
            signs,
            positive,
            selectors,
        }
    }

    /// One of the four octets of 32 weights, as signed bytes.
    pub fn octet(&self, codes: u32, sign_bits: u32, octet: usize) -> WordPair {
        let seven_signs = (sign_bits >> (octet * 7) as u32) & 0x7f;
        if comptime!(self.selectors) {
            let selector =
                ptx::look_up(&self.table, codes, octet) | self.signs[seven_signs as usize];
            let (positive, negative) = (self.positive, 0x00d5_e7f8u32);
            two::<u32>(
                ptx::permute(positive, negative, selector),
                ptx::permute(positive, negative, selector >> 16),
            )
        } else {
            let (code, signs) = (byte(codes, octet), eight_signs(seven_signs));
            let magnitudes = two::<u32>(
                self.table[2 * code as usize],
                self.table[2 * code as usize + 1],
            );
            // The product puts each of four bits at the bottom of a byte.
            let nibbles = two::<u32>(signs & 0xf, (signs >> 4) & 0xf);
            let negative = (nibbles * WordPair::new(0x0020_4081u32)) & WordPair::new(ONES);
            // No magnitude is zero, so no negation carries into the next byte.
            (magnitudes ^ (negative * WordPair::new(0xffu32))) + negative
        }
    }
}
