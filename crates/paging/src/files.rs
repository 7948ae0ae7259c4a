//! Reads weights from their files. Through a mapping, a read that fails would end the process.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rayon::{ThreadPool, ThreadPoolBuilder};
use rorqual_ops::{Bytes, Error, Matrix, Result};

/// Reads in flight. A solid-state disk needs several to reach its speed.
const READERS: usize = 4;

/// The most in one read, and so in what each reader still does for a forecast that proved wrong.
const READ_BYTES: usize = 4 << 20;

pub(crate) fn readers() -> Result<ThreadPool> {
    let builder = ThreadPoolBuilder::new().num_threads(READERS);
    let builder = builder.thread_name(|number| format!("rorqual-read-{number}"));
    (builder.build()).map_err(|why| Error::Device(format!("cannot start threads: {why}")))
}

/// Cuts `bytes`, which go `skew` into some room, into aligned reads: each one's bytes, its range of
/// the room, and their lead in that.
pub(crate) fn pieces(
    bytes: &Bytes,
    skew: usize,
    alignment: usize,
) -> impl Iterator<Item = (Bytes, Range<usize>, usize)> {
    let end = skew + bytes.len();
    (0..end).step_by(READ_BYTES).map(move |from| {
        let (first, last) = (from.max(skew), end.min(from + READ_BYTES));
        let piece = bytes
            .slice(first - skew..last - skew)
            .expect("it is inside");
        (piece, from..last.next_multiple_of(alignment), first - from)
    })
}

/// The files behind some matrices.
pub struct Files {
    /// By the address of its mapping, each with some of its bytes.
    open: HashMap<usize, (File, Bytes)>,
}

fn unreadable(path: &Path, cause: &io::Error) -> Error {
    let path = path.display();
    Error::Device(match cause.kind() {
        ErrorKind::UnexpectedEof => format!("cannot read {path}: it was cut short while in use"),
        _ => format!("cannot read {path}: {cause}"),
    })
}

/// Only a wish: a file system that cannot do it reads through its cache.
fn bypass_cache(file: &File) {
    #[cfg(target_os = "linux")]
    rustix::fs::fcntl_setfl(file, rustix::fs::OFlags::DIRECT).ok();
    #[cfg(target_os = "macos")]
    rustix::fs::fcntl_nocache(file, true).ok();
}

impl Files {
    /// With `direct`, reads bypass the system's cache, and must be of whole, aligned sectors.
    pub fn open<'a>(matrices: impl IntoIterator<Item = &'a Matrix>, direct: bool) -> Result<Self> {
        let mut open = HashMap::new();
        let stored = matrices.into_iter().flat_map(|matrix| &matrix.stack);
        for bytes in stored.flat_map(|stored| stored.arrays()) {
            let key = bytes.whole().as_ptr().addr();
            if let Some((path, _)) = bytes.file().filter(|_| !open.contains_key(&key)) {
                let file = File::open(path).map_err(|cause| unreadable(path, &cause))?;
                if direct {
                    bypass_cache(&file);
                }
                open.insert(key, (file, bytes.clone()));
            }
        }
        Ok(Self { open })
    }

    fn find<'a>(&'a self, bytes: &'a Bytes) -> Option<(&'a File, &'a Path, u64)> {
        let (path, offset) = bytes.file()?;
        let (file, _) = self.open.get(&bytes.whole().as_ptr().addr())?;
        Some((file, path, offset))
    }

    /// Copies `bytes` into `target`, from `lead` on. The rest of it may get their neighbours.
    pub fn read(&self, bytes: &Bytes, target: &mut [u8], lead: usize) -> Result<()> {
        let Some((file, path, offset)) = self.find(bytes) else {
            target[lead..][..bytes.len()].copy_from_slice(bytes);
            return Ok(());
        };
        let mut done = 0;
        // The last sector may reach past the file's end.
        while done < lead + bytes.len() {
            match file.read_at(&mut target[done..], offset - lead as u64 + done as u64) {
                Ok(0) => return Err(unreadable(path, &ErrorKind::UnexpectedEof.into())),
                Ok(more) => done += more,
                Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
                // After a short read, a direct one is refused for its alignment.
                Err(cause) => return self.check().and(Err(unreadable(path, &cause))),
            }
        }
        Ok(())
    }

    /// Asks the system to start reading `bytes` into its cache.
    pub fn announce(&self, bytes: &Bytes) {
        #[cfg(target_os = "linux")]
        if let Some((file, _, offset)) = self.find(bytes) {
            // Linux starts no more for one call than the disk takes in one request.
            const ADVICE_BYTES: usize = 256 << 10;
            for (start, piece) in (offset..)
                .step_by(ADVICE_BYTES)
                .zip(bytes.chunks(ADVICE_BYTES))
            {
                let length = std::num::NonZero::new(piece.len() as u64);
                rustix::fs::fadvise(file, start, length, rustix::fs::Advice::WillNeed).ok();
            }
        }
        #[cfg(target_os = "macos")]
        if let Some((file, _, offset)) = self.find(bytes) {
            rustix::fs::fcntl_rdadvise(file, offset, bytes.len() as u64).ok();
        }
    }

    /// Fails if a file has become shorter than its mapping.
    pub fn check(&self) -> Result<()> {
        for (file, bytes) in self.open.values() {
            let whole = |it: std::fs::Metadata| match it.len() < bytes.whole().len() as u64 {
                true => Err(ErrorKind::UnexpectedEof.into()),
                false => Ok(()),
            };
            if let (Err(cause), Some((path, _))) = (file.metadata().and_then(whole), bytes.file()) {
                return Err(unreadable(path, &cause));
            }
        }
        Ok(())
    }
}
