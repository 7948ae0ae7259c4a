//! The prefix cache, which all requests share.
//!
//! Pages stay on the device and are shared by reference. A model with rings can be resumed only
//! where a snapshot of them was taken, and those are kept in the host's memory.

mod disk;
mod folder;
mod tree;

use std::sync::Arc;

use rorqual_ops::PAGE_TOKENS;

pub use self::disk::CacheDir;
use self::disk::{Disk, Stored};
use self::tree::Tree;
pub(crate) use self::tree::{Hit, common_prefix};
use crate::pages::pages_for;
use crate::state::Snapshot;
use crate::{Engine, Error, Result, SequenceId};

pub(crate) struct PrefixCache {
    tree: Tree,
    disk: Option<Disk>,
}

impl PrefixCache {
    pub fn new(engine: &Engine, snapshot_bytes: u64, dir: Option<&CacheDir>) -> Result<Self> {
        let pages = engine.fit().capacity.pages;
        Ok(Self {
            tree: Tree::new(pages, engine.layout.has_rings(), snapshot_bytes),
            disk: dir.map(|dir| Disk::open(dir, engine.fit())).transpose()?,
        })
    }

    pub fn snapshot_bytes(&self) -> u64 {
        self.tree.snapshot_bytes
    }

    /// The longest start of `tokens`, short of the last, that is on the device. The first `prompt`
    /// of them are a prompt.
    pub fn find(&self, tokens: &[u32], prompt: usize) -> Hit {
        self.tree.find(tokens, prompt)
    }

    /// Gives up every page that no sequence uses.
    pub fn clear(&mut self, engine: &mut Engine) {
        self.tree.make_room(usize::MAX, &mut engine.sequences.pages);
    }

    /// Takes the pages for a sequence to reach `end`, from the cache if none are free. If there
    /// are too few, nothing changes.
    pub fn reserve(&mut self, engine: &mut Engine, id: SequenceId, end: usize) -> Result<()> {
        let (lacking, sequences) = (engine.sequences.lacking(id, end), &mut engine.sequences);
        if lacking > sequences.pages.available() {
            return Err(Error::Full("cache page"));
        }
        self.tree.make_room(lacking, &mut sequences.pages);
        sequences.reserve(id, end)
    }

    /// Brings an empty sequence as far through `tokens` as `hit` or the disk allows.
    pub fn resume(
        &mut self,
        engine: &mut Engine,
        id: SequenceId,
        (tokens, prompt): (&[u32], usize),
        mut hit: Hit,
    ) -> Result<()> {
        if let Some(disk) = &mut self.disk {
            disk.key_to(engine);
        }
        while let Some(disk) = &mut self.disk
            && let Some(stored) = disk.find(tokens, prompt, hit.at.length)
        {
            if self.load(engine, id, tokens, stored, &hit)? {
                return Ok(());
            }
            engine.rewind(id, 0);
            hit = self.find(tokens, prompt);
        }
        self.tree.touch(&hit);
        let length = hit.at.length;
        let (full, partial) = hit.pages.split_at(length / PAGE_TOKENS);
        engine.sequences.share(id, full);
        if let &[page] = partial {
            let in_use = engine.sequences.pages.is_in_use(page);
            if !in_use && self.tree.filled(page) == length % PAGE_TOKENS {
                engine.sequences.share(id, partial);
            } else {
                // Its later rows are another's. By way of the host, it may even replace itself.
                let bytes = engine.save_page(page)?;
                self.reserve(engine, id, length)?;
                engine.restore_page(engine.sequences[id].pages[full.len()], &bytes)?;
            }
        }
        engine.resume(id, tokens, &hit.at)
    }

    /// Resumes from disk, reading only pages that `hit` lacks. Gives `false` if one is damaged.
    fn load(
        &mut self,
        engine: &mut Engine,
        id: SequenceId,
        tokens: &[u32],
        stored: Stored,
        hit: &Hit,
    ) -> Result<bool> {
        let pairs = hit.pages[..hit.at.length / PAGE_TOKENS].iter();
        let pairs = pairs.zip(&stored.keys);
        let same = pairs.take_while(|&(&page, &key)| *self.tree.key(page) == Some(key));
        let shared = same.count();
        engine.sequences.share(id, &hit.pages[..shared]);
        self.reserve(engine, id, stored.at.length)?;
        let disk = self.disk.as_mut().expect("it came from the disk");
        for (index, &key) in stored.keys.iter().enumerate().skip(shared) {
            let Some(bytes) = disk.read_page(key) else {
                return Ok(false);
            };
            engine.restore_page(engine.sequences[id].pages[index], &bytes)?;
        }
        disk.touch(&stored);
        engine.resume(id, tokens, &stored.at)?;
        self.add_pages(engine, id);
        let pages = &engine.sequences[id].pages;
        for (&page, &key) in pages
            .iter()
            .zip(&stored.keys[..stored.at.length / PAGE_TOKENS])
        {
            *self.tree.key(page) = Some(key);
        }
        self.tree.add_snapshot(Arc::new(stored.at), pages);
        Ok(true)
    }

    /// Offers a sequence's pages to others. It must never again go back from its present length.
    pub fn add_pages(&mut self, engine: &mut Engine, id: SequenceId) {
        let (sequence, pages) = engine.sequences.with_pages(id);
        self.tree.add(&sequence.tokens, &sequence.pages, pages);
    }

    /// As [`Self::add_pages`], and lets others resume at `length`, which the sequence could still
    /// go back to.
    pub fn save(&mut self, engine: &mut Engine, id: SequenceId, length: usize) {
        self.add_pages(engine, id);
        let saved = engine.snapshot(id, length).map(Arc::new).and_then(|at| {
            (self.tree).add_snapshot(at.clone(), &engine.sequences[id].pages);
            self.store(engine, id, &at)
        });
        // The request itself has lost nothing.
        if let Err(cause) = saved {
            tracing::warn!("cannot keep a prefix: {cause}");
        }
    }

    fn store(&mut self, engine: &mut Engine, id: SequenceId, at: &Snapshot) -> Result<()> {
        let Some(disk) = &mut self.disk else {
            return Ok(());
        };
        let mut keys = Vec::new();
        for index in 0..pages_for(at.length) {
            if !disk.takes(at) {
                return Ok(());
            }
            let page = engine.sequences[id].pages[index];
            let key = match self.tree.key(page).filter(|&key| disk.has_page(key)) {
                Some(key) => key,
                None => disk.write_page(engine.save_page(page)?),
            };
            disk.keep_page(key);
            if self.tree.filled(page) == PAGE_TOKENS {
                *self.tree.key(page) = Some(key);
            }
            keys.push(key);
        }
        disk.write(engine.tokens(id), &keys, at);
        Ok(())
    }
}
