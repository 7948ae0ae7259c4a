//! Reads matrices, for every kernel, in every format and layout.
//!
//! A thread fetches a [`Piece`] of a row, and decodes it into groups of 16 weights. Only the fetch
//! knows the layout, and only a decoder what the bytes mean.

mod floating;
mod groups;
mod indexed;
mod linear;
mod piece;
mod source;

pub use groups::{Floats, Integers};
pub use piece::Piece;
use rorqual_ops::Format;
pub use source::REACH;
use source::{Loaded, Source, SourceArg, Start};

use crate::MatrixUnit;
use crate::codebook::{self, Table};
use crate::numbers::byte;
use crate::packing::{Layout, Packing};
use crate::prelude::*;

/// The tables of all the formats that have one, as [`PackedMatrix::codebooks`] holds them.
pub fn codebooks() -> &'static [u32] {
    codebook::all_tables()
}

/// Rows that share an entry in the directory of several matrices.
pub const JOINED_ROWS: usize = 32;

/// Says where rows lie that do not follow one another.
#[derive(Clone, Copy, Debug)]
pub struct Directory {
    /// A list of [`Directory::entry`].
    pub place: Place,
    /// Whether there is an entry for each [`JOINED_ROWS`] rows, not for each expert.
    pub joined: bool,
}

impl Directory {
    /// For rows that start these many bytes into the three arrays.
    pub fn entry(starts: [usize; 3]) -> [u32; 4] {
        let [values, scales, biases] = starts.map(|start| (start / 4) as u32);
        [values, scales, biases, skews(starts)]
    }
}

/// How far into a word each of three arrays starts, a byte for each.
fn skews(starts: [usize; 3]) -> u32 {
    let [values, scales, biases] = starts.map(|start| (start % 4) as u8);
    u32::from_le_bytes([values, scales, biases, 0])
}

/// Rows of matrices in device memory.
#[derive(Clone, Copy, Debug)]
pub struct PackedMatrix {
    pub format: Format,
    /// Rows of one expert, or of all the matrices that are used as one.
    pub rows: usize,
    pub columns: usize,
    pub layout: Layout,
    /// The layout's first array.
    pub quants: Place,
    /// Its second and third.
    pub scales: Option<Place>,
    pub biases: Option<Place>,
    /// Rows of other matrices that come first in those arrays.
    pub first_row: usize,
    pub directory: Option<Directory>,
    pub codebooks: Place,
}

impl PackedMatrix {
    pub(crate) fn bytes(self) -> usize {
        let (format, rows, columns) = (self.format, self.rows, self.columns);
        rows * format.row_bytes(columns)
            + format.scale_bytes(rows, columns)
            + format.bias_bytes(rows, columns)
    }

    /// Whether each aligned run of `count` rows lies whole and evenly spaced, by whole words.
    pub(crate) fn keeps_together(self, count: usize) -> bool {
        let shapes = [0, 1, 2].map(|array| self.layout.shape(self.format, self.columns, array));
        (self.rows | self.first_row).is_multiple_of(count)
            && (shapes.iter()).all(|shape| shape.alignment >= 4)
    }

    fn arrays(self) -> [Option<Place>; 3] {
        [Some(self.quants), self.scales, self.biases]
    }

    pub(crate) fn weights(self, profile: Profile) -> WeightsArg {
        self.weights_or_none(Some(self), profile)
    }

    /// For a kernel that could take a second matrix, and may not.
    pub(crate) fn weights_or_none(self, other: Option<Self>, profile: Profile) -> WeightsArg {
        let matrix = other.unwrap_or(self);
        let arrays = other.map_or([None; 3], Self::arrays);
        let source = |array: usize| {
            let shape = (matrix.layout).shape(matrix.format, matrix.columns, array);
            SourceArg::new(arrays[array], shape)
        };
        let directory = other.and_then(|other| other.directory);
        let with_table = other.filter(|other| Table::of(other.format, profile).is_some());
        WeightsArg {
            quants: source(0),
            scales: source(1),
            biases: source(2),
            directory: Binding::read(directory.map(|directory| directory.place)),
            codebooks: Binding::read(with_table.map(|other| other.codebooks)),
            skews: skews(arrays.map(|place| place.map_or(0, |place| place.offset))) as usize,
            first_row: matrix.first_row,
            rows: matrix.rows,
            format: matrix.format,
            columns: matrix.columns,
            layout: matrix.layout,
            joined: directory.is_some_and(|directory| directory.joined),
            profile,
        }
    }
}

arguments! {
    pub struct Weights from WeightsArg {
        quants: Source,
        scales: Source,
        biases: Source,
        directory: Box<[Words]>,
        codebooks: Box<[Words]>,
        skews: usize,
        first_row: usize,
        rows: usize,
    } const {
        format: Format,
        columns: usize,
        layout: Layout,
        joined: bool,
        profile: Profile,
    }
}

/// Where a row starts in each array.
#[derive(CubeType)]
pub struct Row {
    starts: Sequence<Start>,
    /// Rows between those starts and this one.
    #[cube(comptime)]
    below: usize,
}

#[cube]
impl Weights {
    fn source(&self, #[comptime] array: usize) -> &Source {
        if array == 0 {
            &self.quants
        } else if array == 1 {
            &self.scales
        } else {
            &self.biases
        }
    }

    /// Rows past the end repeat the last.
    pub fn row(&self, expert: usize, row: usize) -> Row {
        Row {
            starts: self.starts(expert, min(row, self.rows - 1)),
            below: 0usize,
        }
    }

    /// `count` neighbouring rows. `together` has them share their addresses, and is for a
    /// matrix that [keeps them together](PackedMatrix::keeps_together).
    pub fn rows(
        &self,
        expert: usize,
        first: usize,
        #[comptime] count: usize,
        #[comptime] together: bool,
    ) -> Sequence<Row> {
        let mut rows = Sequence::<Row>::new();
        #[unroll]
        for below in 0..count {
            if together {
                let starts = self.starts(expert, min(first, self.rows - count));
                rows.push(Row { starts, below });
            } else {
                rows.push(self.row(expert, first + below));
            }
        }
        rows
    }

    fn starts(&self, expert: usize, row: usize) -> Sequence<Start> {
        let row = self.first_row + row;
        let mut starts = Sequence::<Start>::new();
        #[unroll]
        for array in 0..3usize {
            let source = self.source(array);
            let sharing = comptime!(source.shape.sharing);
            if comptime!(self.directory.bound()) {
                let entry = if comptime!(self.joined) {
                    self.directory[row / JOINED_ROWS]
                } else {
                    self.directory[expert]
                };
                let row = if comptime!(self.joined) {
                    row % JOINED_ROWS
                } else {
                    row
                };
                let skew = byte(entry.extract(3usize), array);
                starts.push(source.start(entry.extract(array) as usize, skew, row / sharing));
            } else {
                let row = expert * ((self.rows + (sharing - 1)) / sharing) + row / sharing;
                starts.push(source.start(0usize, byte(self.skews as u32, array), row));
            }
        }
        starts
    }

    /// Which group of its row a part of a piece is.
    pub fn group(&self, piece: usize, part: usize) -> usize {
        let run = comptime!(Packing::of(self.format).interleave);
        let parts = comptime!(Packing::of(self.format).parts);
        piece / run * (run * parts) + part * run + piece % run
    }

    /// The piece that holds a group, and which part of it the group is.
    pub fn locate(&self, group: usize) -> (usize, usize) {
        let run = comptime!(Packing::of(self.format).interleave);
        let parts = comptime!(Packing::of(self.format).parts);
        (
            group / (run * parts) * run + group % run,
            group / run % parts,
        )
    }

    /// `once` says that the cube reads these quants no second time.
    pub fn fetch(&self, row: &Row, piece: usize, #[comptime] once: bool) -> Piece {
        let mut fields = Sequence::<Loaded>::new();
        #[unroll]
        for i in 0..comptime!(self.layout.fields(self.format).len()) {
            let field = comptime!(self.layout.fields(self.format)[i]);
            let array = comptime!(field.array);
            let source = self.source(array);
            let mma = comptime!(self.profile.matrix_unit == MatrixUnit::Mma);
            let stream = comptime!(once && mma && i == 0 && field.bytes == 16);
            fields.push(source.load(
                &row.starts[array],
                comptime!(row.below),
                piece,
                field,
                stream,
            ));
        }
        Piece {
            fields,
            index: piece,
            format: comptime!(self.format),
            profile: comptime!(self.profile),
        }
    }
}
