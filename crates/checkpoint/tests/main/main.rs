mod folders;
mod gguf;
mod hub;

use std::path::Path;

use rorqual_checkpoint::Checkpoint;

/// Opening `path` must fail with a message that has each of `parts`.
#[track_caller]
fn assert_refused(path: &Path, parts: &[&str]) {
    let message = Checkpoint::open(path).unwrap_err().to_string();
    for part in parts {
        assert!(message.contains(part), "no {part:?} in: {message}");
    }
}
