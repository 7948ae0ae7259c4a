//! A private folder of bounded size, written by a thread of its own.
//!
//! It touches only regular files whose names it could have made. A file appears whole or not at
//! all, and the least recently used go first.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::SystemTime;

/// Begins the name of a file that is being written.
const UNFINISHED: &str = "rorqual-unfinished-";

/// The least that a file takes on disk.
const BLOCK: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Name {
    Prefix {
        length: usize,
        whole_from: usize,
        hash: u128,
    },
    Page(u128),
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Page(hash) => write!(f, "{hash:032x}.page"),
            Self::Prefix {
                length,
                whole_from,
                hash,
            } => write!(f, "{hash:032x}.{length}.{whole_from}.prefix"),
        }
    }
}

impl Name {
    fn parse(text: &str) -> Option<Self> {
        let parts: Vec<&str> = text.split('.').collect();
        let hash = u128::from_str_radix(parts[0], 16).ok()?;
        let name = match parts[1..] {
            [length, whole_from, _] => Self::Prefix {
                length: length.parse().ok()?,
                whole_from: whole_from.parse().ok()?,
                hash,
            },
            _ => Self::Page(hash),
        };
        (name.to_string() == text).then_some(name)
    }
}

enum Task {
    Write(Name, Vec<u8>),
    Touch(Name),
    Remove(Name),
}

struct Entry {
    bytes: u64,
    used: usize,
}

pub(super) struct Folder {
    path: PathBuf,
    /// What the folder holds once the writer has caught up.
    entries: BTreeMap<Name, Entry>,
    bytes: u64,
    budget: u64,
    clock: usize,
    waiting: Arc<AtomicU64>,
    writer: Option<(mpsc::Sender<Task>, JoinHandle<()>)>,
}

impl Folder {
    pub fn open(path: PathBuf, budget: u64) -> io::Result<Self> {
        make_private(&path)?;
        let mut found = Vec::new();
        for file in fs::read_dir(&path)? {
            let file = file?;
            let Some(metadata) = file.metadata().ok().filter(fs::Metadata::is_file) else {
                continue;
            };
            let name = file.file_name().to_string_lossy().into_owned();
            if let Some(name) = Name::parse(&name) {
                found.push((metadata.modified()?, name, metadata.len()));
            } else if name.starts_with(UNFINISHED) {
                fs::remove_file(file.path()).ok();
            }
        }
        found.sort();

        let (waiting, (tasks, queue)) = (Arc::<AtomicU64>::default(), mpsc::channel());
        let thread = std::thread::Builder::new().name("cache writer".into());
        let (own_path, own_waiting) = (path.clone(), waiting.clone());
        let thread = thread.spawn(move || work(&own_path, queue, &own_waiting))?;
        let mut folder = Self {
            path,
            entries: BTreeMap::new(),
            bytes: 0,
            budget,
            clock: 0,
            waiting,
            writer: Some((tasks, thread)),
        };
        for (_, name, bytes) in found {
            folder.note(name, bytes);
        }
        folder.trim();
        Ok(folder)
    }

    /// Prefixes come first, in order of length.
    pub fn names(&self) -> impl Iterator<Item = Name> {
        self.entries.keys().copied()
    }

    pub fn has(&self, name: Name) -> bool {
        self.entries.contains_key(&name)
    }

    /// Whether the files of one prefix, of so many bytes in all, could stay together.
    pub fn could_hold(&self, files: usize, bytes: u64) -> bool {
        bytes + files as u64 * BLOCK <= self.trimmed_size()
    }

    /// Bytes that are still to be written.
    pub fn waiting(&self) -> u64 {
        self.waiting.load(Ordering::Relaxed)
    }

    /// `None` unless the file is still as long as it was.
    pub fn read(&self, name: Name) -> Option<Vec<u8>> {
        let path = self.path.join(name.to_string());
        let bytes = fs::symlink_metadata(&path).ok()?.len();
        let unchanged = bytes.next_multiple_of(BLOCK) == self.entries.get(&name)?.bytes;
        unchanged.then(|| fs::read(path).ok())?
    }

    pub fn write(&mut self, name: Name, bytes: Vec<u8>) {
        if self.has(name) {
            return self.touch(name);
        }
        self.note(name, bytes.len() as u64);
        // Room is made first, so that the budget holds at every moment.
        self.trim();
        if self.has(name) {
            self.waiting
                .fetch_add(bytes.len() as u64, Ordering::Relaxed);
            self.send(Task::Write(name, bytes));
        }
    }

    pub fn touch(&mut self, name: Name) {
        if let Some(entry) = self.entries.get_mut(&name) {
            self.clock += 1;
            entry.used = self.clock;
            self.send(Task::Touch(name));
        }
    }

    pub fn remove(&mut self, name: Name) {
        if let Some(entry) = self.entries.remove(&name) {
            self.bytes -= entry.bytes;
            self.send(Task::Remove(name));
        }
    }

    fn note(&mut self, name: Name, bytes: u64) {
        self.clock += 1;
        let (bytes, used) = (bytes.next_multiple_of(BLOCK), self.clock);
        self.bytes += bytes;
        self.entries.insert(name, Entry { bytes, used });
    }

    /// Under the budget, so that one sort serves many writes.
    fn trimmed_size(&self) -> u64 {
        self.budget - self.budget / 16
    }

    fn trim(&mut self) {
        if self.bytes <= self.budget {
            return;
        }
        let mut names: Vec<Name> = self.names().collect();
        names.sort_by_cached_key(|name| self.entries[name].used);
        for name in names {
            if self.bytes > self.trimmed_size() {
                self.remove(name);
            }
        }
    }

    fn send(&self, task: Task) {
        if let Some((tasks, _)) = &self.writer {
            tasks.send(task).ok();
        }
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        if let Some((tasks, thread)) = self.writer.take() {
            drop(tasks);
            thread.join().ok();
        }
    }
}

fn make_private(path: &Path) -> io::Result<()> {
    let mut builder = fs::DirBuilder::new();
    builder.recursive(true).mode(0o700).create(path)?;
    // A file of our own shows that we can write here, and who we are.
    let user = tempfile::tempfile_in(path)?.metadata()?.uid();
    let found = fs::symlink_metadata(path)?;
    if !found.is_dir() || found.uid() != user {
        return Err(io::Error::other("it is a link, or another user's"));
    }
    fs::set_permissions(path, fs::Permissions::from_mode(0o700))
}

fn work(folder: &Path, queue: mpsc::Receiver<Task>, waiting: &AtomicU64) {
    let path = |name: Name| folder.join(name.to_string());
    // A file's checksum covers a crash of the machine, so there is no need to wait for the disk.
    let write = |name, bytes: &[u8]| -> io::Result<()> {
        let mut builder = tempfile::Builder::new();
        let mut file = builder.prefix(UNFINISHED).tempfile_in(folder)?;
        file.write_all(bytes)?;
        file.persist(path(name))?;
        Ok(())
    };
    let mut failing = false;
    for task in queue {
        match task {
            Task::Write(name, bytes) => {
                let written = write(name, &bytes);
                waiting.fetch_sub(bytes.len() as u64, Ordering::Relaxed);
                if let (Err(cause), false) = (&written, failing) {
                    let folder = folder.display();
                    tracing::warn!("cannot write to {folder}: {cause}; check --cache-dir");
                }
                failing = written.is_err();
            }
            // These fail if the file is gone, which the next read of it finds out.
            Task::Touch(name) => {
                let file = File::open(path(name));
                drop(file.and_then(|file| file.set_modified(SystemTime::now())));
            }
            Task::Remove(name) => drop(fs::remove_file(path(name))),
        }
    }
}
