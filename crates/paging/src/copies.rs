//! Copies of the weights that every step reads, which outlast any harm to their files.

use std::sync::Arc;

use memmap2::MmapMut;
use rayon::prelude::*;
use rorqual_ops::{Bytes, Error, Matrix, Result, Stored};

use crate::Files;
use crate::banks::SECTOR;
use crate::files::{pieces, readers};

/// The skew and the size of the whole sectors that hold an array, if that is in a file.
fn sectors(bytes: &Bytes) -> Option<(usize, usize)> {
    let (_, offset) = bytes.file().filter(|_| !bytes.is_empty())?;
    let skew = (offset % SECTOR as u64) as usize;
    Some((skew, (skew + bytes.len()).next_multiple_of(SECTOR)))
}

/// Reads matrices into the process's own memory, and leaves nothing in the system's cache. Arrays
/// that are in no file are shared. `progress` is told of all their bytes.
pub fn copy_matrices(
    matrices: &[&Arc<Matrix>],
    progress: &(dyn Fn(u64) + Sync),
) -> Result<Vec<Matrix>> {
    let files = Files::open(matrices.iter().map(|&matrix| &**matrix), true)?;
    let arrays = || {
        matrices
            .iter()
            .flat_map(|it| &it.stack)
            .flat_map(Stored::arrays)
    };
    let size = arrays().filter_map(sectors).map(|(_, size)| size).sum();
    let mut memory = MmapMut::map_anon(size).map_err(|why| {
        Error::Device(format!("cannot set aside {size} bytes for weights ({why})"))
    })?;
    // Only a hint: small pages work too.
    #[cfg(target_os = "linux")]
    memory.advise(memmap2::Advice::HugePage).ok();

    let (mut free, mut reads) = (&mut memory[..], Vec::new());
    for bytes in arrays() {
        let Some((skew, _)) = sectors(bytes) else {
            progress(bytes.len() as u64);
            continue;
        };
        for (piece, room, lead) in pieces(bytes, skew, SECTOR) {
            let target = free.split_off_mut(..room.len()).expect("it was counted");
            reads.push((piece, target, lead));
        }
    }
    let read = |(piece, target, lead): (Bytes, &mut [u8], usize)| {
        files
            .read(&piece, target, lead)
            .map(|()| progress(piece.len() as u64))
    };
    readers()?.install(|| reads.into_par_iter().try_for_each(read))?;

    let (memory, mut end) = (Bytes::new(memory), 0);
    let mut moved = |bytes: &Bytes| {
        let Some((skew, size)) = sectors(bytes) else {
            return bytes.clone();
        };
        let start = end + skew;
        end += size;
        memory
            .slice(start..start + bytes.len())
            .expect("it was counted")
    };
    Ok(Vec::from_iter(
        matrices.iter().map(|it| relocated(it, &mut moved)),
    ))
}

/// The same matrix, with each of its arrays, in order, replaced by what `moved` gives for it.
pub fn relocated(matrix: &Matrix, mut moved: impl FnMut(&Bytes) -> Bytes) -> Matrix {
    let stack = matrix.stack.iter().map(|stored| {
        let [values, scales, biases] = stored.arrays().map(&mut moved);
        Stored {
            values,
            scales,
            biases,
        }
    });
    Matrix {
        name: matrix.name.clone(),
        stack: stack.collect(),
        ..*matrix
    }
}
