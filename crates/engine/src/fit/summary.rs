//! A fit in words.

use std::fmt;

use rorqual_ops::{ExpertSource, Paging};

use super::{Fit, Residence};
use crate::Size;

impl Fit {
    /// What goes where, a line for each place. A model that is whole needs none.
    pub fn placement_lines(&self) -> Vec<String> {
        if self.residence() == Residence::Whole {
            return Vec::new();
        }
        let mut lines = vec![format!("on the device: {self}")];
        if self.residence() == Residence::Hosted {
            let cache = self.placement.hosted_paging.map(|it| it.cache_bytes);
            let experts = cache.unwrap_or(self.experts);
            let parts = [
                (self.hosted_weights - experts, "dense weights"),
                (experts, "routed experts"),
                (self.hosted_caches, "caches"),
            ];
            lines.push(format!("on the CPU: {}", list(&parts)));
        }
        if let Some(Paging {
            cache_bytes,
            source,
        }) = self.paging()
        {
            let (all, percent) = (Size(self.experts), 100 * cache_bytes / self.experts.max(1));
            let place = match source {
                ExpertSource::Disk => "on disk",
                ExpertSource::Memory { .. } => "in host memory",
            };
            lines.push(format!(
                "{place}: all {all} of routed experts, of which about {}% are cached at a time",
                percent.min(100)
            ));
        }
        lines
    }
}

/// Such as `1.0 GiB of this, 2.0 MiB of that and 3 B of the other`, less any part that is empty.
fn list(parts: &[(u64, &str)]) -> String {
    let parts = parts.iter().filter(|(bytes, _)| *bytes > 0);
    let parts = Vec::from_iter(parts.map(|&(bytes, what)| format!("{} of {what}", Size(bytes))));
    match &parts[..] {
        [first @ .., last] if !first.is_empty() => format!("{} and {last}", first.join(", ")),
        _ => parts.concat(),
    }
}

/// What is on the device.
impl fmt::Display for Fit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cache = self.placement.paging.map_or(0, |it| it.cache_bytes);
        let weights = match self.residence() {
            Residence::Whole => "weights",
            _ => "dense weights",
        };
        let parts = list(&[
            (self.weights - cache, weights),
            (cache, "routed experts"),
            (self.caches, &format!("caches for {} tokens", self.context)),
            (self.scratch + self.reserve, "working memory"),
        ]);
        write!(f, "{} ({parts})", Size(self.total()))
    }
}
