//! Keeping repair and hints out of the way of requests, without slowing them on an idle shard.

use std::time::Duration;

use ringkv_env::Env;

use super::Shard;

/// While requests arrive, the work rests this many times as long as it ran or waited for I/O.
const REST_FACTOR: u32 = 4;
const STRETCH_MIN: Duration = Duration::from_micros(250);
/// A longer stretch was a wait for something that hung.
const STRETCH_MAX: Duration = Duration::from_millis(100);

pub(super) struct Throttle<'a, E: Env> {
    shard: &'a Shard<E>,
    stretch_start: Duration,
    requests_seen: u64,
}

impl<'a, E: Env> Throttle<'a, E> {
    pub(super) fn new(shard: &'a Shard<E>) -> Self {
        Self { shard, stretch_start: shard.env.now(), requests_seen: shard.requests_seen.get() }
    }

    pub(super) async fn rest(&mut self) {
        let env = &self.shard.env;
        let stretch = env.now() - self.stretch_start;
        if stretch < STRETCH_MIN {
            return;
        }
        // Requests that arrive during the rest count toward the next one.
        let seen = std::mem::replace(&mut self.requests_seen, self.shard.requests_seen.get());
        if seen != self.requests_seen {
            env.sleep(REST_FACTOR * stretch.min(STRETCH_MAX)).await;
        }
        self.stretch_start = env.now();
    }
}
