//! Two-dimensional views of memory, and the carving of scratch into them.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;

use crate::simd::{Due, prefetch};

/// Scratch is handed out in cache lines, so that vectors are aligned and threads share no line.
pub const CACHE_LINE: usize = 64;

/// Rows of equal width, a fixed distance apart.
#[derive(Clone, Copy)]
pub struct Grid<'a, T> {
    start: *const T,
    stride: usize,
    rows: usize,
    width: usize,
    memory: PhantomData<&'a [T]>,
}

// SAFETY: a grid is a shared borrow of its values, like a slice.
unsafe impl<T: Sync> Sync for Grid<'_, T> {}

impl<'a, T: Pod> Grid<'a, T> {
    pub fn new(values: &'a [T], width: usize) -> Self {
        Self::over(values, width)
    }

    fn over(values: *const [T], width: usize) -> Self {
        Self {
            start: values.cast(),
            stride: width,
            rows: values.len().checked_div(width).unwrap_or(0),
            width,
            memory: PhantomData,
        }
    }

    pub fn height(self) -> usize {
        self.rows
    }

    pub fn width(self) -> usize {
        self.width
    }

    #[inline(always)]
    pub fn row(self, row: usize) -> &'a [T] {
        assert!(row < self.rows);
        // SAFETY: the row is inside the borrowed memory.
        unsafe { std::slice::from_raw_parts(self.start.add(row * self.stride), self.width) }
    }

    #[inline(always)]
    pub fn rows(mut self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.rows);
        self.start = self.start.wrapping_add(rows.start * self.stride);
        self.rows = rows.len();
        self
    }

    #[inline(always)]
    pub fn columns(mut self, columns: Range<usize>) -> Self {
        assert!(columns.start <= columns.end && columns.end <= self.width);
        self.start = self.start.wrapping_add(columns.start);
        self.width = columns.len();
        self
    }

    /// Hints that part of a row, which need not exist, will soon be used.
    #[inline(always)]
    pub fn prefetch(self, row: usize, columns: Range<usize>) {
        let start = self.start.wrapping_add(row * self.stride + columns.start);
        prefetch(Due::Soon, start.cast(), columns.len() * size_of::<T>());
    }

    /// One of `parts` equal runs of columns.
    pub fn part(self, part: usize, parts: usize) -> Self {
        self.columns(nth(part, self.width / parts))
    }
}

/// The `index`th of the consecutive ranges of `length`.
#[inline(always)]
pub fn nth(index: usize, length: usize) -> Range<usize> {
    index * length..(index + 1) * length
}

/// As [`nth`], but cut short at `end`.
#[inline(always)]
pub fn nth_below(index: usize, length: usize, end: usize) -> Range<usize> {
    index * length..end.min((index + 1) * length)
}

/// A grid that its owner may write, or that tasks may write in separate places.
pub struct GridMut<'a, T>(Grid<'a, T>);

impl<'a, T: Pod> GridMut<'a, T> {
    pub fn new(values: &'a mut [T], width: usize) -> Self {
        Self(Grid::over(std::ptr::from_mut(values), width))
    }

    /// # Safety
    ///
    /// `values` must be valid for `'a`, and nothing else may use what is written through this.
    pub unsafe fn from_raw(values: *mut [T], width: usize) -> Self {
        Self(Grid::over(values, width))
    }

    #[inline(always)]
    pub fn view(&self) -> Grid<'_, T> {
        self.0
    }

    pub fn into_view(self) -> Grid<'a, T> {
        self.0
    }

    #[inline(always)]
    pub fn row(&mut self, row: usize) -> &mut [T] {
        // SAFETY: the grid is borrowed uniquely.
        unsafe { self.claim(row, 0..self.0.width) }
    }

    /// Part of a row, for the one task that writes it.
    ///
    /// # Safety
    ///
    /// Nothing else may read or write that part while the slice lives.
    #[inline(always)]
    #[expect(
        clippy::mut_from_ref,
        reason = "tasks share the grid but not its parts"
    )]
    pub unsafe fn claim(&self, row: usize, columns: Range<usize>) -> &mut [T] {
        let part = self.0.rows(row..row + 1).columns(columns);
        // SAFETY: the part is inside the grid, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(part.start.cast_mut(), part.width) }
    }
}

/// Scratch that is being handed out.
///
/// One function says what an operation needs, by taking it. Run on [`Space::measuring`], that
/// function also tells how much to set aside.
pub struct Space<'a> {
    free: Option<&'a mut [u8]>,
    taken: usize,
}

impl<'a> Space<'a> {
    /// `bytes` starts on a cache line.
    pub fn new(bytes: &'a mut [u8]) -> Self {
        let free = Some(bytes);
        Self { free, taken: 0 }
    }

    /// A space that only counts, and hands out empty slices.
    pub fn measuring() -> Self {
        let free = None;
        Self { free, taken: 0 }
    }

    /// What is left, to be handed out for a while and then again.
    pub fn again(&mut self) -> Space<'_> {
        let free = self.free.as_deref_mut();
        Space { free, taken: 0 }
    }

    pub fn taken(&self) -> usize {
        self.taken
    }

    /// `count` values, holding whatever was there before.
    pub fn take<T: Pod>(&mut self, count: usize) -> &'a mut [T] {
        let bytes = count * size_of::<T>();
        if bytes == 0 {
            return &mut [];
        }
        let padded = bytes.next_multiple_of(CACHE_LINE);
        self.taken += padded;
        let Some(free) = self.free.take() else {
            return &mut [];
        };
        let (taken, rest) = free.split_at_mut(padded);
        self.free = Some(rest);
        bytemuck::cast_slice_mut(&mut taken[..bytes])
    }

    pub fn grid<T: Pod>(&mut self, rows: usize, width: usize) -> GridMut<'a, T> {
        GridMut::new(self.take(rows * width), width)
    }
}
