//! For tests that need a device or data which a machine may lack.

use std::io::Write;
use std::path::PathBuf;

/// Says that the calling test is about to return without having run.
///
/// # Panics
///
/// When `CI` is set, since there everything must run.
pub fn skip(reason: impl std::fmt::Display) {
    let thread = std::thread::current();
    let test = thread.name().unwrap_or("a test");
    assert!(
        std::env::var_os("CI").is_none(),
        "{test} may not be skipped in CI: {reason}"
    );
    // Unlike `eprintln!`, this gets past the harness, which hides what passing tests print.
    writeln!(std::io::stderr(), "skipped {test}: {reason}").ok();
}

/// A file or folder under `$RORQUAL_TEST_DATA`. If it is absent, this calls [`skip`].
pub fn data(relative: &str) -> Option<PathBuf> {
    let path = std::env::var_os("RORQUAL_TEST_DATA")
        .map(|root| PathBuf::from(root).join(relative))
        .filter(|path| path.exists());
    if path.is_none() {
        skip(format_args!("$RORQUAL_TEST_DATA has no {relative}"));
    }
    path
}
