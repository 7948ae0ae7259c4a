//! Brings files into the cache, laid out as every hub client has it: `blobs/HASH`, with a link
//! to each from `snapshots/COMMIT/PATH`.

use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use super::Progress;
use super::checksum::Checksum;
use super::client::{self, Client, RemoteFile};
use super::snapshot::Snapshot;
use crate::{Error, Result, gguf};

/// Enough for the header of a GGUF with its vocabulary.
const GGUF_START_BYTES: u64 = 12 << 20;
const BLOCK_BYTES: usize = 1 << 20;

const MAKE_ROOM: &str = "Make room, or set HF_HOME to a folder on a larger disk";

pub struct Download<'a> {
    pub model: &'a str,
    pub client: Client<'a>,
    /// The repository's folder in the cache, and that of its locks.
    pub folder: PathBuf,
    pub locks: PathBuf,
    pub snapshot: Snapshot,
    pub progress: Progress<'a>,
}

impl Download<'_> {
    /// Fetches those of `files` that the cache lacks, once it is clear that they fit and can run.
    pub fn fetch(&self, files: &[&RemoteFile]) -> Result<()> {
        let blobs = self.folder.join("blobs");
        let mut missing = Vec::new();
        for &file in files {
            if !is_whole(&self.snapshot.path.join(&file.path), file) {
                let hash = client::hash(file.hash.clone()).map_err(|why| self.failed(why))?;
                missing.push((file, blobs.join(hash)));
            }
        }
        let left = |(file, blob): &(&RemoteFile, PathBuf)| match is_whole(blob, file) {
            true => 0,
            false => file.size.saturating_sub(length(&partial(blob))),
        };
        let bytes = missing.iter().map(left).fold(0, u64::saturating_add);
        self.check_space(&blobs, bytes)?;
        for entry @ (file, _) in &missing {
            if file.path.ends_with(".gguf") && left(entry) == file.size {
                self.check_gguf(file)?;
            }
        }

        let mut done = 0;
        let mut gained = |more: u64| {
            done = bytes.min(done + more);
            (self.progress)(done, bytes);
        };
        for (file, blob) in &missing {
            self.fetch_blob(file, blob, &mut gained)?;
            self.link(file)?;
        }
        Ok(())
    }

    pub fn failed(&self, problem: String) -> Error {
        Error::download(self.model, problem)
    }

    fn check_space(&self, blobs: &Path, needed: u64) -> Result<()> {
        fs::create_dir_all(blobs).map_err(Error::io(blobs))?;
        let disk = rustix::fs::statvfs(blobs).map_err(|cause| Error::io(blobs)(cause.into()))?;
        let free = disk.f_bavail.saturating_mul(disk.f_frsize);
        if needed <= free {
            return Ok(());
        }
        let [needed, free] = [needed, free].map(|bytes| bytes as f64 / 1e9);
        Err(self.failed(format!(
            "it needs {needed:.2} GB more, and the disk of {} has {free:.2} GB free. {MAKE_ROOM}",
            self.folder.display(),
        )))
    }

    fn check_gguf(&self, file: &RemoteFile) -> Result<()> {
        let (_, body) = self.client.read(file, 0).map_err(|why| self.failed(why))?;
        let mut start = Vec::new();
        // A broken connection leaves less to check, and the download itself will report it.
        match body.take(GGUF_START_BYTES).read_to_end(&mut start) {
            Ok(_) => gguf::check_start(Path::new(&file.path), &start),
            Err(_) => Ok(()),
        }
    }

    fn fetch_blob(
        &self,
        file: &RemoteFile,
        blob: &Path,
        gained: &mut impl FnMut(u64),
    ) -> Result<()> {
        let path = self.locks.join(format!("{}.lock", file.hash));
        let lock = fs::create_dir_all(&self.locks).and_then(|()| File::create(&path));
        let lock = lock.map_err(Error::io(&path))?;
        if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
            tracing::warn!("waiting for another download of {}", file.path);
            lock.lock().map_err(Error::io(&path))?;
        }
        if is_whole(blob, file) {
            return Ok(());
        }
        let partial = partial(blob);
        let disk = |cause: io::Error| match cause.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
                let folder = self.folder.display();
                self.failed(format!("the disk of {folder} is full. {MAKE_ROOM}"))
            }
            _ => Error::io(&partial)(cause),
        };
        let mut options = File::options();
        let output = options.create(true).read(true).append(true).open(&partial);
        let mut output = output.map_err(disk)?;
        if length(&partial) > file.size {
            output.set_len(0).map_err(disk)?;
        }
        let mut checksum = Checksum::new(file);
        let kept = (&output).take(length(&partial));
        let mut kept = BufReader::with_capacity(BLOCK_BYTES, kept);
        let mut have = io::copy(&mut kept, &mut checksum).map_err(disk)?;

        // A connection that breaks is made again for as long as that gains bytes.
        let mut block = Vec::with_capacity(BLOCK_BYTES);
        while have < file.size {
            let (before, reply) = (have, self.client.read(file, have));
            let (start, mut body) = reply.map_err(|why| self.failed(why))?;
            if start < have {
                output.set_len(0).map_err(disk)?;
                (have, checksum) = (0, Checksum::new(file));
            }
            let cause = loop {
                block.clear();
                let read = (&mut body).take(BLOCK_BYTES as u64).read_to_end(&mut block);
                output.write_all(&block).map_err(disk)?;
                checksum.add(&block);
                have += block.len() as u64;
                gained(block.len() as u64);
                match read {
                    Ok(BLOCK_BYTES) => {}
                    Ok(_) => break "cut short".to_owned(),
                    Err(cause) => break cause.to_string(),
                }
            };
            if have <= before {
                let name = &file.path;
                return Err(self.failed(format!("{name}: {cause}. Run it again to resume")));
            }
        }
        if !checksum.matches(file) {
            fs::remove_file(&partial).map_err(disk)?;
            let name = &file.path;
            return Err(self.failed(format!(
                "{name} arrived damaged: its hash is not the hub's. Run it again to fetch it afresh"
            )));
        }
        // Otherwise a power cut could leave a blob of the right length with holes in it.
        output.sync_data().map_err(disk)?;
        fs::rename(&partial, blob).map_err(Error::io(blob))
    }

    fn link(&self, file: &RemoteFile) -> Result<()> {
        let link = self.snapshot.path.join(&file.path);
        let depth = Path::new(&file.path).components().count() + 1;
        let target = format!("{}blobs/{}", "../".repeat(depth), file.hash);
        // What is there may be a damaged copy, or a link that has outlived its blob.
        fs::remove_file(&link).ok();
        let made = fs::create_dir_all(link.parent().unwrap_or(&link))
            .and_then(|()| std::os::unix::fs::symlink(target, &link));
        match made {
            // Another download has just made it.
            Err(_) if link.exists() => Ok(()),
            made => made.map_err(Error::io(&link)),
        }
    }
}

fn is_whole(path: &Path, file: &RemoteFile) -> bool {
    path.exists() && length(path) == file.size
}

fn partial(blob: &Path) -> PathBuf {
    blob.with_extension("incomplete")
}

fn length(path: &Path) -> u64 {
    path.metadata().map_or(0, |metadata| metadata.len())
}
