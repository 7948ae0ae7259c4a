//! Shares the device between prompts and the replies that are streaming.

use std::time::Duration;

/// How long a chunk should take while replies stream, and while none does.
const IN_COMPANY: Duration = Duration::from_millis(250);
const ALONE: Duration = Duration::from_secs(2);

/// During a long prompt, replies get the time of each chunk divided by this.
const REPLIES_SHARE: u32 = 4;

pub(super) struct Pace {
    longest: usize,
    /// Whether a short chunk takes nearly as long as a long one, as when each fetches most experts.
    streams_experts: bool,
    /// Of the last chunk that was long enough to tell.
    rows_per_second: Option<f64>,
    /// Time that replies are to have before the next chunk.
    owed: Duration,
    chunks: usize,
}

impl Pace {
    pub fn new(longest: usize, streams_experts: bool) -> Self {
        Self {
            longest,
            streams_experts,
            rows_per_second: None,
            owed: Duration::ZERO,
            chunks: 0,
        }
    }

    /// The most rows in the next chunk. Short chunks are slow, so there is a least.
    pub fn rows(&self, in_company: bool) -> usize {
        let (time, least) = match (in_company, self.streams_experts) {
            (true, false) => (IN_COMPANY, self.longest / 16),
            (true, true) => (IN_COMPANY, self.longest / 2),
            (false, false) => (ALONE, self.longest / 2),
            (false, true) => (ALONE, self.longest),
        };
        let unmeasured = if in_company { least } else { self.longest };
        let rows = |rate: f64| (rate * time.as_secs_f64()) as usize;
        match self.rows_per_second.map_or(unmeasured, rows) {
            rows if rows >= self.longest => self.longest,
            rows => least.max(1 << rows.max(1).ilog2()),
        }
    }

    pub fn prompt_is_due(&self) -> bool {
        self.owed.is_zero()
    }

    /// Chunks go in turn to the oldest prompt, so that none starves, and to the one nearest its
    /// end, so that a short one need not wait for a long one.
    pub fn is_turn_of_oldest(&self) -> bool {
        self.chunks.is_multiple_of(2)
    }

    /// After a prompt's last chunk, replies get one round: the next prompt will only add to it.
    pub fn note_chunk(&mut self, rows: usize, time: Duration, last: bool) {
        if rows >= self.longest / 16 && !last {
            self.rows_per_second = Some(rows as f64 / time.as_secs_f64());
        }
        self.owed = Duration::from_nanos(1) + time / REPLIES_SHARE * u32::from(!last);
        self.chunks += 1;
    }

    pub fn note_round(&mut self, time: Duration) {
        self.owed = self.owed.saturating_sub(time.max(Duration::from_nanos(1)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_shorten_for_streams_and_on_slow_devices() {
        let rows = |longest, milliseconds, streams_experts| {
            let mut pace = Pace::new(longest, streams_experts);
            pace.note_chunk(longest, Duration::from_millis(milliseconds), false);
            [false, true].map(|in_company| pace.rows(in_company))
        };
        assert_eq!(rows(4096, 540, false), [4096, 1024]);
        assert_eq!(rows(512, 1000, false), [512, 128]);
        assert_eq!(rows(512, 60_000, false), [256, 32]);
        assert_eq!(rows(4096, 60_000, true), [4096, 2048]);
    }
}
