//! The hashes by which the hub names files.

use std::io::{self, Write};

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::client::RemoteFile;

/// A hash of the bytes written so far: SHA-256 for a large file, and Git's own for a small one.
pub struct Checksum(Context);

impl Checksum {
    pub fn new(file: &RemoteFile) -> Self {
        if file.hash.len() == 2 * SHA256.output_len() {
            return Self(Context::new(&SHA256));
        }
        let mut context = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
        context.update(format!("blob {}\0", file.size).as_bytes());
        Self(context)
    }

    pub fn add(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn matches(self, file: &RemoteFile) -> bool {
        let digest = self.0.finish();
        let digits = digest.as_ref().iter().map(|byte| format!("{byte:02x}"));
        String::from_iter(digits).eq_ignore_ascii_case(&file.hash)
    }
}

impl Write for Checksum {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.add(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
