//! What launches read and write, and which of that must be kept in order.

use rorqual_kernels::{Binding, Launch, Place};

#[derive(Clone, Copy)]
pub struct Access {
    pub place: Place,
    pub writes: bool,
    /// As [`Launch::writes_apart`].
    apart: bool,
}

impl Access {
    pub fn all(launch: &Launch) -> impl Iterator<Item = Self> {
        launch.buffers.iter().filter_map(|binding| {
            let writes = matches!(binding, Binding::Write(_));
            Some(Self {
                place: binding.place()?,
                writes,
                apart: writes && launch.writes_apart,
            })
        })
    }

    /// Whether one must wait for the other, if their blocks share memory.
    pub fn conflicts(self, other: Self) -> bool {
        let apart = self.apart && other.apart && self.place.block == other.place.block;
        (self.writes || other.writes) && !apart
    }
}
