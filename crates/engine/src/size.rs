use std::fmt;

/// A count of bytes, shown in binary units.
#[derive(Clone, Copy, Debug)]
pub struct Size(pub u64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];
        let power = (self.0.max(1).ilog(1024) as usize).min(UNITS.len() - 1);
        let value = self.0 as f64 / 1024f64.powi(power as i32);
        let decimals = usize::from(power > 0);
        f.pad(&format!("{value:.decimals$} {}", UNITS[power]))
    }
}
