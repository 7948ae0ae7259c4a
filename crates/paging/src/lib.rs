//! A bounded cache of routed experts, for any back end.
//!
//! [`Banks`] divides a budget into slots, and [`Slots`] decides which expert has each. Neither
//! touches a weight. A back end whose memory the host can write has a [`Loader`] fill the slots
//! from the files; any other copies what `Slots` tells it to.

mod banks;
mod copies;
mod files;
mod loader;
mod slots;

pub use banks::{Banks, Part, least_bytes};
pub use copies::{copy_matrices, relocated};
pub use files::Files;
pub use loader::Loader;
pub use slots::{Fetch, Slots};
