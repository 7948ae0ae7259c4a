//! Finds the weights that are in the host's memory before any is read.

use std::collections::HashMap;
use std::path::Path;

use rorqual_ops::Plan;

/// Bytes of the matrices whose files are in tmpfs. The system counts those as taken, whereas the
/// cached pages of any other file count as available.
pub(super) fn bytes_in_tmpfs(plan: &Plan) -> u64 {
    let mut known = HashMap::new();
    let matrices = plan.matrices().into_iter().filter(|matrix| {
        let file = matrix.stack.first().and_then(|first| first.values.file());
        file.is_some_and(|(path, _)| *known.entry(path).or_insert_with(|| is_in_tmpfs(path)))
    });
    matrices.map(|matrix| matrix.bytes() as u64).sum()
}

fn is_in_tmpfs(path: &Path) -> bool {
    // Linux's `TMPFS_MAGIC`. macOS numbers its file systems from 1.
    rustix::fs::statfs(path).is_ok_and(|system| system.f_type == 0x0102_1994)
}
