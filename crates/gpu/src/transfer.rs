//! Moves bytes between host and device, a staging buffer at a time.

use std::ops::Range;

use rayon::prelude::*;
use rorqual_kernels::{Profile, packing};
use rorqual_ops::{Bytes, Matrix, Result};
use rorqual_paging::Files;

use crate::device::{Address, Device, STAGING_BYTES, Transfer};

/// Small enough that a staging buffer's worth keeps every core busy.
const PARCEL_BYTES: usize = 1 << 20;

/// Copies beside kernels are waited for, so the first must start soon.
const BESIDE_BYTES: usize = 16 << 20;

pub fn upload(device: &mut dyn Device, to: Address, bytes: &[u8]) -> Result<()> {
    send(device, Parcel::copying(bytes, to), &|_| {})
}

pub fn download(device: &mut dyn Device, from: Address, mut bytes: &mut [u8]) -> Result<()> {
    receive(device, [(from, bytes.len())], |received| {
        let target = bytes.split_off_mut(..received.len());
        target.expect("no more comes").copy_from_slice(received);
    })
}

/// Fetches runs of bytes, with one wait for each staging buffer's worth. `take` gets all of
/// them, end to end, in as many calls.
pub fn receive(
    device: &mut dyn Device,
    runs: impl IntoIterator<Item = (Address, usize)>,
    mut take: impl FnMut(&[u8]),
) -> Result<()> {
    let (mut copies, mut used) = (Vec::new(), 0);
    for (mut from, mut left) in runs {
        while left > 0 {
            let bytes = left.min(STAGING_BYTES - used);
            copies.push((used..used + bytes, from));
            (from, left, used) = (from.advanced(bytes), left - bytes, used + bytes);
            if used == STAGING_BYTES {
                take(device.receive(&std::mem::take(&mut copies))?);
                used = 0;
            }
        }
    }
    if used > 0 {
        take(device.receive(&copies)?);
    }
    Ok(())
}

/// What one core puts in a staging buffer at a time.
pub struct Parcel<'a> {
    source: Source<'a>,
    /// The size and the destination of each part. Only packing has a second: the headers.
    parts: [(usize, Address); 2],
}

enum Source<'a> {
    Bytes(&'a [u8]),
    File(&'a Files, Bytes),
    /// Rows of one entry of a stack.
    Packed(&'a Matrix, usize, Range<usize>, Profile),
}

impl<'a> Parcel<'a> {
    pub fn copying(bytes: &'a [u8], to: Address) -> impl Iterator<Item = Self> + use<'a> {
        let parcel = move |(index, bytes): (usize, &'a [u8])| Self {
            source: Source::Bytes(bytes),
            parts: [(bytes.len(), to.advanced(index * PARCEL_BYTES)), (0, to)],
        };
        bytes.chunks(PARCEL_BYTES).enumerate().map(parcel)
    }

    /// As [`Self::copying`], but with reads that can fail.
    pub fn reading(
        files: &'a Files,
        bytes: &'a Bytes,
        to: Address,
    ) -> impl Iterator<Item = Self> + use<'a> {
        (0..bytes.len()).step_by(PARCEL_BYTES).map(move |start| {
            let size = PARCEL_BYTES.min(bytes.len() - start);
            let part = bytes.slice(start..start + size).expect("it is inside");
            Self {
                source: Source::File(files, part),
                parts: [(size, to.advanced(start)), (0, to)],
            }
        })
    }

    /// The quants and the headers go to `targets`, one entry of the stack after another.
    pub fn packing(
        matrix: &'a Matrix,
        profile: Profile,
        targets: [Address; 2],
    ) -> impl Iterator<Item = Self> {
        let (quants, headers) = packing::row_bytes(matrix.format, matrix.columns);
        let step = PARCEL_BYTES.div_ceil(quants + headers);
        (0..matrix.stack.len()).flat_map(move |entry| {
            (0..matrix.rows).step_by(step).map(move |start| {
                let rows = start..(start + step).min(matrix.rows);
                let (first, count) = (entry * matrix.rows + start, rows.len());
                let part = |bytes: usize, to: Address| (count * bytes, to.advanced(first * bytes));
                Self {
                    source: Source::Packed(matrix, entry, rows, profile),
                    parts: [part(quants, targets[0]), part(headers, targets[1])],
                }
            })
        })
    }

    /// Returns the bytes of the file that this stands for. Rows that share scales get shares of
    /// them that add up exactly.
    fn fill(self, [first, second]: [&mut [u8]; 2]) -> Result<u64> {
        Ok(match self.source {
            Source::File(files, bytes) => {
                files.read(&bytes, first, 0)?;
                bytes.len() as u64
            }
            Source::Bytes(bytes) => {
                first.copy_from_slice(bytes);
                bytes.len() as u64
            }
            Source::Packed(matrix, entry, rows, profile) => {
                packing::pack(matrix, entry, rows.clone(), profile, [first, second]);
                let before = |row| (matrix.bytes_each() * row / matrix.rows) as u64;
                before(rows.end) - before(rows.start)
            }
        })
    }
}

/// All cores fill one staging buffer while the other is on its way.
pub fn send<'a>(
    device: &mut dyn Device,
    parcels: impl IntoIterator<Item = Parcel<'a>>,
    progress: &(dyn Fn(u64) + Sync),
) -> Result<()> {
    let start = |device: &mut dyn Device, copies: &_| device.send(copies);
    send_in_batches(device, parcels, STAGING_BYTES, start, progress)
}

/// As [`send`], with [`Device::send_beside`].
pub fn send_beside<'a>(
    device: &mut dyn Device,
    parcels: impl IntoIterator<Item = Parcel<'a>>,
) -> Result<()> {
    let start = |device: &mut dyn Device, copies: &_| device.send_beside(copies);
    send_in_batches(device, parcels, BESIDE_BYTES, start, &|_| {})
}

fn send_in_batches<'a>(
    device: &mut dyn Device,
    parcels: impl IntoIterator<Item = Parcel<'a>>,
    batch_bytes: usize,
    start: fn(&mut dyn Device, &[Transfer]) -> Result<()>,
    progress: &(dyn Fn(u64) + Sync),
) -> Result<()> {
    let mut parcels = parcels.into_iter().peekable();
    while parcels.peek().is_some() {
        let mut free = &mut device.staging()?[..batch_bytes];
        let (mut jobs, mut copies, mut used) = (Vec::new(), Vec::new(), 0);
        while let Some(parcel) =
            parcels.next_if(|next| next.parts[0].0 + next.parts[1].0 <= free.len())
        {
            let targets = parcel.parts.map(|(bytes, to)| {
                copies.extend((bytes > 0).then_some((used..used + bytes, to)));
                used += bytes;
                free.split_off_mut(..bytes).expect("the parcel fits")
            });
            jobs.push((parcel, targets));
        }
        let filled = jobs.into_par_iter();
        let stored: Result<u64> = filled.map(|(parcel, targets)| parcel.fill(targets)).sum();
        progress(stored?);
        start(device, &copies)?;
    }
    Ok(())
}
