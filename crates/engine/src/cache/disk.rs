//! Prefixes on disk, where they outlive the process.
//!
//! A page's file is its bytes, named by their hash, so prefixes share pages here too. A prefix's
//! file is a checksum, its tokens, the keys of its pages and its rings. Every hash is seeded by
//! the format's version and by all that the bytes depend on, so another model's files never match.

use std::path::PathBuf;

use xxhash_rust::xxh3::{Xxh3, xxh3_64, xxh3_128_with_seed};

use super::folder::{Folder, Name};
use crate::pages::pages_for;
use crate::state::Snapshot;
use crate::{Engine, Error, Fit, Result};

const VERSION: u32 = 1;

/// Files are refused while this many bytes wait for a slow disk. They must be fewer where a cache
/// of experts has filled the host's memory.
const MOST_WAITING: u64 = 1 << 30;
const MOST_WAITING_IF_FULL: u64 = 128 << 20;

const SUBFOLDER: &str = "rorqual-prefixes";

pub(crate) type PageKey = u128;

/// Where to keep prefixes for later starts.
#[derive(Clone, Debug)]
pub struct CacheDir {
    /// Only a folder of Rorqual's own inside it is used.
    pub path: PathBuf,
    /// The most that the files may take.
    pub bytes: u64,
    /// Differs whenever the model's files, the drafter's or the program's do. The device and the
    /// precision are added to it.
    pub identity: String,
}

/// A prefix whose file was read. Its pages may still prove damaged.
pub(super) struct Stored {
    name: Name,
    pub at: Snapshot,
    pub keys: Vec<PageKey>,
}

pub(super) struct Disk {
    folder: Folder,
    identity: String,
    seed: u64,
    /// Known once a page has been written.
    page_bytes: usize,
    most_waiting: u64,
}

impl Disk {
    pub fn open(dir: &CacheDir, fit: &Fit) -> Result<Self> {
        let path = dir.path.join(SUBFOLDER);
        let folder = Folder::open(path.clone(), dir.bytes);
        Ok(Self {
            folder: folder.map_err(|cause| Error::CacheDir { path, cause })?,
            identity: format!("{VERSION} {:?}", dir.identity),
            seed: 0,
            page_bytes: 0,
            most_waiting: match fit.reserve > 0 && fit.streams_experts() {
                true => MOST_WAITING_IF_FULL,
                false => MOST_WAITING,
            },
        })
    }

    /// Comes before any other use. Only a loaded device knows which kernels it will run.
    pub fn key_to(&mut self, engine: &Engine) {
        let (device, precision) = (engine.device(), engine.model().precision());
        let (identity, caches) = (&self.identity, engine.layout.fingerprint);
        // The CPU rounds otherwise than a GPU, and saves the rows that it hosts after the GPU's.
        let on_cpu = (engine.fit().placement.hosted.len(), engine.cpu_percent());
        let key = format!("{identity} {device} {precision:?} {caches} {on_cpu:?}");
        self.seed = xxh3_64(key.as_bytes());
    }

    fn hash(&self, bytes: &[u8]) -> u128 {
        xxh3_128_with_seed(bytes, self.seed)
    }

    /// As [`super::tree::Tree::find`], for a start that is longer than `beyond`.
    pub fn find(&mut self, tokens: &[u32], prompt: usize, beyond: usize) -> Option<Stored> {
        let (mut hasher, mut hashed) = (Xxh3::with_seed(self.seed), 0);
        let mut matching = Vec::new();
        for name in self.folder.names() {
            match name {
                Name::Prefix {
                    length,
                    whole_from,
                    hash,
                } if length < tokens.len() => {
                    if length > beyond && whole_from <= prompt {
                        hasher.update(bytemuck::cast_slice(&tokens[hashed..length]));
                        hashed = length;
                        if hasher.digest128() == hash {
                            matching.push((name, length, whole_from));
                        }
                    }
                }
                _ => break,
            }
        }
        matching.into_iter().rev().find_map(|(name, length, from)| {
            let stored = self.read(name, &tokens[..length], from);
            if stored.is_none() {
                self.folder.remove(name);
            }
            stored
        })
    }

    fn read(&self, name: Name, tokens: &[u32], whole_from: usize) -> Option<Stored> {
        let bytes = self.folder.read(name)?;
        let (checksum, body) = bytes.split_first_chunk()?;
        let rest = body.strip_prefix(bytemuck::cast_slice::<_, u8>(tokens))?;
        let (keys, rings) =
            rest.split_at_checked(pages_for(tokens.len()) * size_of::<PageKey>())?;
        let keys: Vec<PageKey> = bytemuck::pod_collect_to_vec(keys);
        let whole = u128::from_ne_bytes(*checksum) == self.checksum(name, body)
            && keys.iter().all(|&key| self.has_page(key));
        let at = Snapshot {
            length: tokens.len(),
            whole_from,
            rings: rings.to_vec(),
        };
        whole.then_some(Stored { name, at, keys })
    }

    /// Covers the name too, which holds two of the numbers.
    fn checksum(&self, name: Name, body: &[u8]) -> u128 {
        self.hash(name.to_string().as_bytes()) ^ self.hash(body)
    }

    pub fn has_page(&self, key: PageKey) -> bool {
        self.folder.has(Name::Page(key))
    }

    /// A page that is damaged is removed, and with it every prefix that needs it.
    pub fn read_page(&mut self, key: PageKey) -> Option<Vec<u8>> {
        let bytes = self.folder.read(Name::Page(key));
        let bytes = bytes.filter(|bytes| self.hash(bytes) == key);
        if bytes.is_none() {
            self.folder.remove(Name::Page(key));
        }
        bytes
    }

    /// Whether it is worth writing more of a prefix now.
    pub fn takes(&self, at: &Snapshot) -> bool {
        let pages = pages_for(at.length);
        let each = self.page_bytes + size_of::<PageKey>();
        let bytes = pages * each + at.length * size_of::<u32>() + at.rings.len();
        self.folder.waiting() <= self.most_waiting
            && self.folder.could_hold(pages + 1, bytes as u64)
    }

    /// Saves a page that is about to be named again from the evictions that make room for others.
    pub fn keep_page(&mut self, key: PageKey) {
        self.folder.touch(Name::Page(key));
    }

    pub fn write_page(&mut self, bytes: Vec<u8>) -> PageKey {
        let key = self.hash(&bytes);
        self.page_bytes = bytes.len();
        self.folder.write(Name::Page(key), bytes);
        key
    }

    pub fn write(&mut self, tokens: &[u32], keys: &[PageKey], at: &Snapshot) {
        let tokens: &[u8] = bytemuck::cast_slice(&tokens[..at.length]);
        let name = Name::Prefix {
            length: at.length,
            whole_from: at.whole_from,
            hash: self.hash(tokens),
        };
        let mut bytes = [&[0; 16], tokens, bytemuck::cast_slice(keys), &at.rings].concat();
        let (checksum, body) = bytes.split_at_mut(size_of::<u128>());
        checksum.copy_from_slice(&self.checksum(name, body).to_ne_bytes());
        // An older file of this name may list pages that are gone.
        self.folder.remove(name);
        self.folder.write(name, bytes);
        self.touch_pages(keys);
    }

    pub fn touch(&mut self, stored: &Stored) {
        self.folder.touch(stored.name);
        self.touch_pages(&stored.keys);
    }

    /// From the last to the first, so that nothing is evicted before what depends on it.
    fn touch_pages(&mut self, keys: &[PageKey]) {
        keys.iter().rev().for_each(|&key| self.keep_page(key));
    }
}
