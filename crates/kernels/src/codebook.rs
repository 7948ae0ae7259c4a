//! The tables of the IQ formats, which a kernel copies to shared memory.

use std::ops::Range;
use std::sync::LazyLock;

use rorqual_ops::Format;
use rorqual_ops::decode::IQ4_LEVELS;

use crate::lanes::thread;
use crate::numbers::byte;
use crate::packing::SignOrder;
use crate::prelude::*;
use crate::ptx;
use crate::weights::{PackedMatrix, Weights};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Table {
    /// A byte for each weight.
    Magnitudes(Format),
    /// For PTX's byte permutes, a nibble for each weight, whose low bits pick one of IQ2's three
    /// magnitudes. That halves the instructions, which bound these formats.
    Selectors(Format),
    /// IQ1's eight levels: the first four in bits 3 and 4 of each byte, and the rest above them.
    Ternary,
    /// For a byte of IQ4 codes, the level of each nibble in its half of the word.
    Levels,
}

const ALL: [Table; 10] = [
    Table::Selectors(Format::Iq2Xxs),
    Table::Selectors(Format::Iq2Xs),
    Table::Selectors(Format::Iq2S),
    Table::Magnitudes(Format::Iq2Xxs),
    Table::Magnitudes(Format::Iq2Xs),
    Table::Magnitudes(Format::Iq2S),
    Table::Magnitudes(Format::Iq3Xxs),
    Table::Magnitudes(Format::Iq3S),
    Table::Ternary,
    Table::Levels,
];

static WORDS: LazyLock<[Vec<u32>; ALL.len()]> = LazyLock::new(|| ALL.map(Table::words));

pub fn all_tables() -> &'static [u32] {
    static JOINED: LazyLock<Vec<u32>> = LazyLock::new(|| WORDS.concat());
    &JOINED
}

/// How often a cube holds each word of its tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Copies {
    One,
    /// One in each bank of shared memory or in every other, where the device has room. Otherwise a
    /// plane's look-up takes three or four turns, as its lanes meet in the banks.
    Several,
}

const BANKS: usize = 32;

/// The most shared memory that the tables of these matrices take.
pub fn shared_bytes(
    first: PackedMatrix,
    second: Option<PackedMatrix>,
    copies: Copies,
    profile: Profile,
) -> usize {
    let formats = [first, second.unwrap_or(first)].map(|matrix| matrix.format);
    let tables = Tables::of(formats, copies, profile);
    4 * tables.words() * tables.copies + 16
}

fn book(format: Format) -> &'static rorqual_ops::decode::Codebook {
    format.codebook().expect("it is an IQ format")
}

/// Eight small numbers, each at the bit that `place` gives.
fn join(numbers: impl Fn(usize) -> usize, place: impl Fn(usize) -> usize) -> u32 {
    (0..8).map(|i| (numbers(i) as u32) << place(i)).sum()
}

impl Table {
    pub fn of(format: Format, profile: Profile) -> Option<Self> {
        use Format::*;
        let selectors = SignOrder::of(profile) == Some(SignOrder::Selectors);
        match format {
            Iq1S | Iq1M => Some(Self::Ternary),
            Iq2Xxs | Iq2Xs | Iq2S if selectors => Some(Self::Selectors(format)),
            Iq2Xxs | Iq2Xs | Iq2S | Iq3Xxs | Iq3S => Some(Self::Magnitudes(format)),
            Iq4Nl | Iq4Xs if !profile.ptx => Some(Self::Levels),
            _ => None,
        }
    }

    fn words(self) -> Vec<u32> {
        match self {
            Self::Magnitudes(format) => {
                let book = book(format);
                let words = |entry| [book.bytes(entry), book.bytes(entry) >> 32];
                let words = |entry| words(entry).into_iter().take(book.width / 4);
                let entries = 0..book.entries.len();
                entries.flat_map(words).map(|word| word as u32).collect()
            }
            Self::Selectors(format) => {
                let book = book(format);
                let selector = |entry| join(|i| book.level(entry, i), |i| 4 * i);
                (0..book.entries.len()).map(selector).collect()
            }
            Self::Ternary => {
                let book = book(Format::Iq1S);
                let levels = |entry| join(|i| book.level(entry, i), |i| i % 4 * 8 + 3 + i / 4 * 2);
                (0..book.entries.len()).map(levels).collect()
            }
            Self::Levels => {
                let level = |code: usize| u32::from(IQ4_LEVELS[code % 16] as u8);
                (0..256).map(|i| level(i) | level(i / 16) << 16).collect()
            }
        }
    }

    /// Its quads of words in [`all_tables`].
    fn quads(self) -> Range<usize> {
        let earlier = ALL.iter().take_while(|&&table| table != self).count();
        let start = WORDS[..earlier].iter().map(Vec::len).sum::<usize>() / 4;
        start..start + WORDS[earlier].len() / 4
    }

    fn entry_words(self) -> usize {
        match self {
            Self::Magnitudes(format) => book(format).width / 4,
            _ => 1,
        }
    }
}

/// What two matrices need, end to end in shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tables {
    tables: [Option<Table>; 2],
    /// Of each word, side by side.
    copies: usize,
    profile: Profile,
}

impl Tables {
    fn of(formats: [Format; 2], copies: Copies, profile: Profile) -> Self {
        let [first, second] = formats.map(|format| Table::of(format, profile));
        let once = Self {
            tables: [first, second.filter(|_| second != first)],
            copies: 1,
            profile,
        };
        // Several cubes must fit a multiprocessor, and leave most of this memory to its cache.
        let fits =
            |count: &usize| (1..=profile.shared_bytes / 6).contains(&(4 * once.words() * count));
        let several = [BANKS, BANKS / 2].into_iter().find(fits);
        Self {
            copies: several.filter(|_| copies == Copies::Several).unwrap_or(1),
            ..once
        }
    }

    fn quads(self, index: usize) -> Range<usize> {
        self.tables[index].map_or(0..0, Table::quads)
    }

    fn words(self) -> usize {
        4 * (self.quads(0).len() + self.quads(1).len())
    }

    fn table(self, format: Format) -> Table {
        let table =
            Table::of(format, self.profile).filter(|&table| self.tables.contains(&Some(table)));
        table.expect("the codebook was loaded for this format")
    }

    /// The first word of a format's table.
    fn start(self, format: Format) -> usize {
        4 * self.quads(0).len() * usize::from(self.tables[0] != Some(self.table(format)))
    }
}

#[derive(CubeType)]
pub struct Codebook {
    words: Shared<[u32]>,
    #[cube(comptime)]
    tables: Tables,
}

#[cube]
impl Codebook {
    /// Serves the formats of both matrices. The whole cube must call this.
    pub fn load(first: &Weights, second: &Weights, #[comptime] copies: Copies) -> Codebook {
        let tables = comptime!(Tables::of(
            [first.format, second.format],
            copies,
            first.profile
        ));
        let copies = comptime!(tables.copies);
        let length = comptime!((tables.words() * copies).max(1));
        let mut words = Shared::<[u32]>::new_aligned_slice(length, 16usize);
        // Each store is of 16 bytes: four words of a table, or four copies of one.
        let (run, runs) = comptime!((copies.min(4), copies.div_ceil(4)));
        #[unroll]
        for index in 0..2usize {
            let source = if index == 0 { first } else { second };
            let from = comptime!(tables.quads(index).start);
            let quads = comptime!(tables.quads(index).len());
            if quads > 0 {
                let start = comptime!(tables.start(source.format));
                for task in range_stepped(thread(), quads * runs, CUBE_DIM_X as usize) {
                    let (quad, first_copy) = (task / runs, task % runs * run);
                    let loaded = source.codebooks[from + quad];
                    #[unroll]
                    for i in 0..4 * run {
                        let word = start + 4 * quad + i / run;
                        words[word * copies + first_copy + i % run] = loaded.extract(i / run);
                    }
                }
            }
        }
        if comptime!(tables.words() > 0) {
            sync_cube();
        }
        Codebook { words, tables }
    }

    /// Where this lane's copy of a word lies.
    fn place(&self, index: u32, #[comptime] format: Format) -> usize {
        let (start, copies) = comptime!((self.tables.start(format), self.tables.copies));
        (start + index as usize) * copies + thread() % copies
    }

    pub fn word(&self, index: u32, #[comptime] format: Format) -> u32 {
        self.words[self.place(index, format)]
    }

    /// Appends the words of an entry.
    pub fn push(&self, words: &mut Sequence<u32>, index: u32, #[comptime] format: Format) {
        let count = comptime!(self.tables.table(format).entry_words() as u32);
        #[unroll]
        for i in 0..count {
            words.push(self.word(index * count + i, format));
        }
    }

    /// As [`Codebook::push`], for an index whose low bits are one byte of a word.
    pub fn push_for_byte(
        &self,
        words: &mut Sequence<u32>,
        high_bits: u32,
        indices: u32,
        which: usize,
        #[comptime] format: Format,
    ) {
        if comptime!(self.tables.profile.ptx && self.tables.table(format).entry_words() == 1) {
            let (first, step) = (
                self.place(high_bits << 8, format),
                comptime!(self.tables.copies),
            );
            words.push(ptx::look_up(&self.words, first, step, indices, which));
        } else {
            self.push(words, byte(indices, which) | (high_bits << 8), format);
        }
    }
}
