//! Whether this node's wall clock can be believed, going by its peers'.
//!
//! Their clocks are kept as offsets from this node's monotonic one, so a jump here shows at once.

use std::time::Duration;

use ringkv_wire::message::Failure;
use ringkv_wire::{NodeId, Timestamp};

use crate::error::unavailable;

const PEERS_MAX: usize = 8;
/// A wider tolerance allows more.
const SLACK_MAX: Duration = Duration::from_millis(500);
/// Monotonic clocks drift, so an older reading says too little.
const AGE_MAX: Duration = Duration::from_secs(600);

#[derive(Clone, Debug)]
pub(crate) struct Clocks {
    pub(crate) tolerance: Duration,
    /// Oldest first.
    readings: Vec<Reading>,
    /// Set once the clock needs a reading. With none, it is believed only from this time on, and
    /// only for requests that need no peer.
    doubted_until: Option<Duration>,
}

#[derive(Clone, Copy, Debug)]
struct Reading {
    peer: NodeId,
    clock: Timestamp,
    taken_at: Duration,
    /// How far `taken_at` may be off.
    slack: Duration,
}

impl Clocks {
    pub(crate) fn new(tolerance: Duration, doubted_until: Option<Duration>) -> Self {
        Self { tolerance, readings: Vec::new(), doubted_until }
    }

    /// `clock` was read some time between `asked_at` and `now`.
    pub(crate) fn record(
        &mut self,
        peer: NodeId,
        clock: Timestamp,
        asked_at: Duration,
        now: Duration,
    ) {
        let slack = (now - asked_at) / 2;
        if slack <= SLACK_MAX.max(self.tolerance / 10) {
            self.readings.retain(|reading| reading.peer != peer);
            self.readings.drain(..self.readings.len().saturating_sub(PEERS_MAX - 1));
            self.readings.push(Reading { peer, clock, taken_at: now - slack, slack });
            self.doubted_until = Some(Duration::ZERO);
        }
    }

    pub(crate) fn forget_old(&mut self, now: Duration) {
        self.readings.retain(|reading| now - reading.taken_at < AGE_MAX);
    }

    pub(crate) fn witnesses(&self) -> usize {
        self.readings.len()
    }

    /// Gives `wall` back if most clocks agree with it, itself included.
    #[inline]
    pub(crate) fn vouch(
        &self,
        wall: Timestamp,
        now: impl FnOnce() -> Duration,
        needs_a_peer: impl FnOnce() -> bool,
    ) -> Result<Timestamp, Failure> {
        if self.readings.is_empty() {
            return match self.doubted_until.is_some_and(|until| needs_a_peer() || now() < until) {
                true => Err(unavailable(
                    "this node has reached none of its peers yet, and so cannot check its clock",
                )),
                false => Ok(wall),
            };
        }
        let now = now();
        let distances = self.readings.iter().map(|reading| {
            let passed = now.saturating_sub(reading.taken_at).as_micros() as u64;
            let distance = reading.clock.0.saturating_add(passed).abs_diff(wall.0);
            distance.saturating_sub(reading.slack.as_micros() as u64)
        });
        let dissents = distances.filter(|&micros| u128::from(micros) > self.tolerance.as_micros());
        if 2 * dissents.clone().count() <= self.readings.len() {
            return Ok(wall);
        }
        let distance = Duration::from_micros(dissents.min().unwrap_or_default());
        Err(unavailable(format!(
            "this node's clock is {distance:.1?} or more from its peers', so it does not stamp, expire or purge rows; set the clocks right"
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn trusts(own: u64, peers: &[u64]) -> bool {
        let mut clocks = Clocks::new(5 * SECOND, None);
        for (peer, seconds) in (0..).zip(peers) {
            clocks.record(NodeId(peer), Timestamp(seconds * 1_000_000), SECOND, SECOND);
        }
        clocks.vouch(Timestamp((own + 60) * 1_000_000), || 61 * SECOND, || true).is_ok()
    }

    #[test]
    fn a_clock_is_believed_only_with_a_majority() {
        assert!(trusts(100, &[]) && trusts(100, &[104]) && trusts(100, &[96, 900]));
        assert!(!trusts(100, &[106]) && !trusts(100, &[94, 900]) && !trusts(100, &[99, 7, 7]));
    }

    #[test]
    fn a_clock_whose_readings_have_lapsed_serves_only_what_needs_no_peer() {
        let mut clocks = Clocks::new(5 * SECOND, None);
        clocks.record(NodeId(1), Timestamp(0), SECOND, SECOND);
        clocks.forget_old(2 * AGE_MAX);
        let is_believed = |needs_a_peer| clocks.vouch(Timestamp(0), || AGE_MAX, || needs_a_peer);
        assert!(is_believed(false).is_ok() && is_believed(true).is_err());
    }

    #[test]
    fn a_slow_answer_is_no_evidence() {
        let mut clocks = Clocks::new(5 * SECOND, None);
        clocks.record(NodeId(1), Timestamp(0), SECOND, 9 * SECOND);
        assert_eq!(clocks.witnesses(), 0);
        clocks.tolerance = 40 * SECOND;
        clocks.record(NodeId(1), Timestamp(0), SECOND, 9 * SECOND);
        assert_eq!(clocks.witnesses(), 1);
    }
}
