//! What `/metrics` reports.

use std::fmt;
use std::time::Duration;

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use rorqual_engine::Counters;

pub(crate) const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Clones count together.
#[derive(Clone)]
pub(crate) struct Metrics {
    responses: Family<[(&'static str, u16); 1], Counter>,
    ends: Family<[(&'static str, &'static str); 1], Counter>,
    first_token: Histogram,
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            responses: Family::default(),
            ends: Family::default(),
            first_token: Histogram::new(exponential_buckets(1.0 / 64.0, 2.0, 17)),
        }
    }
}

impl Metrics {
    pub fn count_response(&self, status: u16) {
        self.responses.get_or_create(&[("status", status)]).inc();
    }

    pub fn count_end(&self, how: &'static str) {
        self.ends.get_or_create(&[("end", how)]).inc();
    }

    pub fn time_first_token(&self, time: Duration) {
        self.first_token.observe(time.as_secs_f64());
    }

    pub fn report(&self, engine: Counters) -> Result<String, fmt::Error> {
        let Self {
            responses,
            ends,
            first_token,
        } = self.clone();
        let mut registry = Registry::with_prefix("rorqual");
        registry.register("http_responses", "Responses by status", responses);
        registry.register("replies", "Replies by how they ended", ends);
        registry.register(
            "first_token_seconds",
            "From a request to its first token",
            first_token,
        );
        for (name, help, value) in [
            (
                "prompt_tokens",
                "Prompt tokens computed",
                engine.prompt_tokens,
            ),
            (
                "cached_tokens",
                "Prompt tokens from the cache",
                engine.cached_tokens,
            ),
            (
                "generated_tokens",
                "Tokens of replies",
                engine.generated_tokens,
            ),
            (
                "decode_steps",
                "Steps over all running requests",
                engine.rounds,
            ),
            ("drafted_tokens", "Drafts verified", engine.drafted_tokens),
            (
                "accepted_tokens",
                "Drafts that were right",
                engine.accepted_tokens,
            ),
            (
                "preemptions",
                "Requests set aside for memory",
                engine.preemptions,
            ),
        ] {
            registry.register(name, help, ConstCounter::new(value));
        }
        for (name, help, value) in [
            (
                "requests_running",
                "Requests that hold a sequence",
                engine.running,
            ),
            ("requests_waiting", "Requests in the queue", engine.waiting),
            (
                "pages_in_use",
                "Pages of running requests",
                engine.pages_in_use,
            ),
            (
                "pages_cached",
                "Pages that only the cache holds",
                engine.pages_cached,
            ),
            (
                "snapshot_bytes",
                "Host memory of the cache",
                engine.snapshot_bytes as usize,
            ),
        ] {
            registry.register(name, help, ConstGauge::new(value as i64));
        }
        if let Some(traffic) = engine.traffic {
            for (name, help, value) in [
                ("hits", "Experts found in the cache", traffic.hits),
                ("foreseen", "Experts fetched ahead", traffic.foreseen),
                ("misses", "Experts fetched when needed", traffic.misses),
                ("on_cpu", "Experts of the CPU's share", traffic.on_cpu),
                ("read_bytes", "Bytes of experts fetched", traffic.bytes_read),
            ] {
                registry.register(format!("expert_{name}"), help, ConstCounter::new(value));
            }
            let needed = traffic.needed().max(1);
            let rate = ConstGauge::new(traffic.hits as f64 / needed as f64);
            registry.register("expert_hit_rate", "Hits among experts needed so far", rate);
        }
        let mut text = String::new();
        encode(&mut text, &registry).map(|()| text)
    }
}
