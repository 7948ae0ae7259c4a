//! Brings files into the cache, laid out as every hub client has it: `blobs/HASH`, with a link
//! to each from `snapshots/COMMIT/PATH`.

use std::fs::{self, File};
use std::io::{BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use indicatif::{DecimalBytes, ProgressBar, ProgressFinish, ProgressStyle};

use super::client::{self, Client, RemoteFile};
use crate::{Error, Result, gguf};

/// Enough for the header of a GGUF with its vocabulary.
const GGUF_START_BYTES: u64 = 12 << 20;
const WRITE_BYTES: usize = 1 << 20;

pub struct Download<'a> {
    pub model: &'a str,
    pub client: Client<'a>,
    /// The repository's folder in the cache, and that of its locks.
    pub folder: PathBuf,
    pub locks: PathBuf,
}

impl Download<'_> {
    pub fn snapshot(&self) -> PathBuf {
        self.folder.join("snapshots").join(&self.client.commit)
    }

    /// Fetches those of `files` that the cache lacks, once it is clear that they fit and can run.
    pub fn fetch(&self, files: &[&RemoteFile]) -> Result<()> {
        let blobs = self.folder.join("blobs");
        let mut missing = Vec::new();
        for &file in files {
            if !self.snapshot().join(&file.path).exists() {
                let hash = client::hash(file.hash.clone()).map_err(|why| self.failed(why))?;
                missing.push((file, blobs.join(hash)));
            }
        }
        let left = |(file, blob): &(&RemoteFile, PathBuf)| match blob.exists() {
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

        if bytes > GGUF_START_BYTES {
            tracing::info!("downloading {} of {}", DecimalBytes(bytes), self.model);
        }
        let template = "{msg} [{wide_bar}] {decimal_bytes}/{decimal_total_bytes}, {eta} left";
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        let bar = ProgressBar::new(bytes)
            .with_style(style.progress_chars("=> "))
            .with_finish(ProgressFinish::AndClear);
        for (file, blob) in &missing {
            bar.set_message(file.path.clone());
            self.fetch_blob(file, blob, &bar)?;
            self.link(file)?;
        }
        Ok(())
    }

    fn failed(&self, problem: String) -> Error {
        Error::Download {
            model: self.model.to_owned(),
            problem,
        }
    }

    fn check_space(&self, blobs: &Path, needed: u64) -> Result<()> {
        fs::create_dir_all(blobs).map_err(Error::io(blobs))?;
        let disk = rustix::fs::statvfs(blobs).map_err(|cause| Error::io(blobs)(cause.into()))?;
        let free = disk.f_bavail.saturating_mul(disk.f_frsize);
        if needed <= free {
            return Ok(());
        }
        Err(self.failed(format!(
            "it needs {} more, and the disk of {} has {} free. Make room, or set HF_HOME to a \
             folder on a larger disk",
            DecimalBytes(needed),
            self.folder.display(),
            DecimalBytes(free)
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

    fn fetch_blob(&self, file: &RemoteFile, blob: &Path, bar: &ProgressBar) -> Result<()> {
        let path = self.locks.join(format!("{}.lock", file.hash));
        let lock = fs::create_dir_all(&self.locks).and_then(|()| File::create(&path));
        let lock = lock.map_err(Error::io(&path))?;
        if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
            tracing::warn!("waiting for another download of {}", file.path);
            lock.lock().map_err(Error::io(&path))?;
        }
        if blob.exists() {
            return Ok(());
        }
        let partial = partial(blob);
        let output = File::options().create(true).append(true).open(&partial);
        let output = output.map_err(Error::io(&partial))?;
        if length(&partial) > file.size {
            output.set_len(0).map_err(Error::io(&partial))?;
        }
        // A connection that breaks is made again for as long as that gains bytes.
        while let have = length(&partial)
            && have < file.size
        {
            let (start, body) = self
                .client
                .read(file, have)
                .map_err(|why| self.failed(why))?;
            output.set_len(start).map_err(Error::io(&partial))?;
            let mut writer = BufWriter::with_capacity(WRITE_BYTES, &output);
            let copied = std::io::copy(&mut bar.wrap_read(body), &mut writer);
            writer.flush().map_err(Error::io(&partial))?;
            if length(&partial) <= have {
                let cause = copied.map_or_else(|cause| cause.to_string(), |_| "cut short".into());
                let name = &file.path;
                return Err(self.failed(format!("{name}: {cause}. Run it again to resume")));
            }
        }
        fs::rename(&partial, blob).map_err(Error::io(blob))
    }

    fn link(&self, file: &RemoteFile) -> Result<()> {
        let link = self.snapshot().join(&file.path);
        let depth = Path::new(&file.path).components().count() + 1;
        let target = format!("{}blobs/{}", "../".repeat(depth), file.hash);
        let made = fs::create_dir_all(link.parent().unwrap_or(&link))
            .and_then(|()| std::os::unix::fs::symlink(target, &link));
        match made {
            // Another download made it, or it had outlived its blob.
            Err(_) if link.exists() => Ok(()),
            made => made.map_err(Error::io(&link)),
        }
    }
}

fn partial(blob: &Path) -> PathBuf {
    blob.with_extension("incomplete")
}

fn length(path: &Path) -> u64 {
    path.metadata().map_or(0, |metadata| metadata.len())
}
