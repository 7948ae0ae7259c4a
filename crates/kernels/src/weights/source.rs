//! Loads fields from an array, as widely as its alignment allows.
//!
//! Every load is aligned and holds a byte of its field, so none passes the end of a mapped file.

use crate::numbers::WordPair;
use crate::packing::{Field, Shape};
use crate::pointers::neighbour;
use crate::prelude::*;
use crate::ptx;

/// The most bytes in an array. Kernels count its words in 32 bits.
pub const REACH: usize = 4 * u32::MAX as usize;

arguments! {
    /// At most one of the buffers is bound: that of the shape's unit.
    pub struct Source from SourceArg {
        singles: Box<[u32]>,
        pairs: Box<[WordPair]>,
        quads: Box<[Words]>,
    } const {
        shape: Shape,
    }
}

impl SourceArg {
    /// Binds the array from the word that holds its first byte.
    pub fn new(place: Option<Place>, shape: Shape) -> Self {
        let place = place.map(|place| Place {
            offset: place.offset / 4 * 4,
            ..place
        });
        let bind = |unit| Binding::read(place.filter(|_| shape.unit == unit));
        Self {
            singles: bind(4),
            pairs: bind(8),
            quads: bind(16),
            shape,
        }
    }
}

impl Bound for Source {
    fn bound(&self) -> bool {
        cubecl::unexpanded!()
    }
}

impl Bound for SourceExpand {
    fn bound(&self) -> bool {
        self.singles.bound() || self.pairs.bound() || self.quads.bound()
    }
}

/// Where a row starts: in which unit, and how many bytes into it.
#[derive(CubeType)]
pub struct Start {
    unit: usize,
    skew: usize,
}

/// The words that hold a field. They are shifted only when read, so that a fetch can be started
/// long before its result is needed.
#[derive(CubeType)]
pub struct Loaded {
    pub words: Sequence<u32>,
    /// Bytes before the field in the first word.
    skew: u32,
    #[cube(comptime)]
    alignment: usize,
}

/// How far into a row a field lies, in units of `unit` bytes.
#[cube]
fn offset(piece: usize, #[comptime] field: Field, #[comptime] unit: usize) -> usize {
    let mut offset = comptime!(field.start / unit).runtime();
    #[unroll]
    for i in 0..comptime!(field.step_count) {
        let step = comptime!(field.steps[i]);
        let moves = piece / comptime!(step.every);
        if comptime!(step.count == 0) {
            offset += moves * comptime!(step.stride / unit);
        } else {
            offset += moves % comptime!(step.count) * comptime!(step.stride / unit);
        }
    }
    offset
}

#[cube]
impl Source {
    /// For rows that begin `skew` bytes into word `word`.
    pub fn start(&self, word: usize, skew: u32, row: usize) -> Start {
        let shape = comptime!(self.shape);
        if comptime!(shape.alignment >= 4) {
            Start {
                unit: word / comptime!(shape.unit / 4)
                    + row * comptime!(shape.row_bytes / shape.unit),
                skew: 0usize,
            }
        } else {
            let rest = skew as usize + row * comptime!(shape.row_bytes % 4);
            Start {
                unit: word + row * comptime!(shape.row_bytes / 4) + rest / 4,
                skew: rest % 4,
            }
        }
    }

    /// Loads from `below` rows after `row`; for any but 0, rows must be whole words. With
    /// `stream`, a load of 16 bytes leaves the caches to others.
    pub fn load(
        &self,
        row: &Start,
        #[comptime] below: usize,
        piece: usize,
        #[comptime] field: Field,
        #[comptime] stream: bool,
    ) -> Loaded {
        let unit = comptime!(self.shape.unit);
        let alignment = comptime!(field.alignment().min(self.shape.alignment));
        let loads = comptime!(field.bytes.div_ceil(unit));
        let skip = comptime!(below / self.shape.sharing * self.shape.row_bytes / unit);
        let byte = row.skew + offset(piece, field, 1usize);
        let first = if alignment >= 4 {
            row.unit + offset(piece, field, unit)
        } else {
            row.unit + byte / 4
        };
        let mut words = Sequence::<u32>::new();
        #[unroll]
        for i in skip..skip + loads {
            if unit == 4 {
                words.push(neighbour::<u32>(&self.singles, first, i));
            } else if unit == 8 {
                let pair = neighbour::<WordPair>(&self.pairs, first, i);
                words.push(pair.extract(0usize));
                words.push(pair.extract(1usize));
            } else {
                let quad = if stream {
                    ptx::stream(&self.quads, first, i)
                } else {
                    neighbour::<Words>(&self.quads, first, i)
                };
                #[unroll]
                for j in 0..4usize {
                    words.push(quad.extract(j));
                }
            }
        }
        // A field that may reach into one more word. When it does not, this is its last again.
        if comptime!(alignment < 4 && field.bytes + 4 - alignment > 4 * loads) {
            let last = row.unit + (byte + comptime!(field.bytes - 1)) / 4;
            words.push(neighbour::<u32>(&self.singles, last, skip));
        }
        Loaded {
            words,
            skew: (byte % 4) as u32,
            alignment,
        }
    }
}

#[cube]
impl Loaded {
    /// Bytes past the end of the field are arbitrary.
    pub fn word(&self, #[comptime] index: usize) -> u32 {
        let low = self.words[index];
        if comptime!(self.alignment >= 4) {
            low
        } else if comptime!(index + 1 == self.words.len()) {
            low >> (8 * self.skew)
        } else if comptime!(self.alignment == 2) {
            let shifted = (low >> 16) | (self.words[index + 1] << 16);
            select(self.skew == 0, low, shifted)
        } else {
            // A shift by 32 is undefined, but a product with 2^32 is zero.
            let factor = 0x100u32 << (24 - 8 * self.skew);
            (low >> (8 * self.skew)) + self.words[index + 1] * factor
        }
    }
}
