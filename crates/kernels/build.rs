//! Fingerprints the sources that kernels are made from, so that kernels which were compiled from
//! other sources are never taken from the cache.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

fn hash_tree(path: &Path, hasher: &mut DefaultHasher) -> std::io::Result<()> {
    if path.is_file() {
        std::fs::read(path)?.hash(hasher);
        return Ok(());
    }
    let entries = path.read_dir()?.map(|entry| Ok(entry?.path()));
    let mut entries = entries.collect::<std::io::Result<Vec<_>>>()?;
    entries.sort();
    entries
        .iter()
        .try_for_each(|entry| hash_tree(entry, hasher))
}

fn main() -> std::io::Result<()> {
    let mut hasher = DefaultHasher::new();
    for path in [
        "src",
        "../ops/src/cache.rs",
        "../ops/src/format.rs",
        "../ops/src/rounding.rs",
    ] {
        println!("cargo::rerun-if-changed={path}");
        hash_tree(Path::new(path), &mut hasher)?;
    }
    println!("cargo::rustc-env=KERNEL_SOURCES={:016x}", hasher.finish());
    Ok(())
}
