//! One node's opinion of another, by phi accrual: a silence is judged against the usual gaps.

use std::time::Duration;

use ringkv_wire::status::Health;

use super::ROUND;

/// Phi is 8, one chance in 10^8 of a normal gap being longer, this many deviations above the mean.
const DEVIATIONS: f64 = 5.612;
/// A very regular peer must not be suspected for one late round.
const DEVIATION_SECONDS_MIN: f64 = 0.2;
/// A very irregular one must still be found dead in time.
const SILENCE_MAX: Duration = Duration::from_millis(3500);
const SUSPECTED_MAX: Duration = Duration::from_secs(4);
/// Time for the shards to say what hints they hold.
pub(super) const REJOINING_MIN: Duration = Duration::from_secs(1);
const WEIGHT_OF_NEWEST: f64 = 1.0 / 32.0;

#[derive(Clone, Debug)]
pub(super) struct Detector {
    pub(super) health: Health,
    since: Duration,
    heard_at: Duration,
    beat_at: Duration,
    /// Of the gaps between heartbeats, in seconds.
    mean: f64,
    variance: f64,
}

impl Detector {
    pub(super) fn new(health: Health, now: Duration) -> Self {
        let mean = ROUND.as_secs_f64();
        Self { health, since: now, heard_at: now, beat_at: now, mean, variance: 0.0 }
    }

    /// Any sign of life.
    pub(super) fn hear(&mut self, now: Duration) {
        self.heard_at = now;
        match self.health {
            Health::Suspected => self.enter(Health::Healthy, now),
            Health::Down => self.enter(Health::Rejoining, now),
            Health::Healthy | Health::Rejoining => {}
        }
    }

    /// Its heartbeat has risen.
    pub(super) fn beat(&mut self, now: Duration) {
        let gap = now.saturating_sub(std::mem::replace(&mut self.beat_at, now));
        if gap < SILENCE_MAX {
            let surprise = gap.as_secs_f64() - self.mean;
            self.mean += WEIGHT_OF_NEWEST * surprise;
            self.variance += WEIGHT_OF_NEWEST * (surprise * surprise - self.variance);
        }
        self.hear(now);
    }

    pub(super) fn enter(&mut self, health: Health, now: Duration) {
        if self.health != health {
            (self.health, self.since) = (health, now);
        }
    }

    /// The observer stood still for `pause`, which says nothing of its peer.
    pub(super) fn discount(&mut self, pause: Duration, now: Duration) {
        for time in [&mut self.since, &mut self.heard_at, &mut self.beat_at] {
            *time = now.min(*time + pause);
        }
    }

    pub(super) fn judge(&mut self, now: Duration, is_owed_hints: bool) {
        let deviation = self.variance.sqrt().max(DEVIATION_SECONDS_MIN);
        let usual = Duration::from_secs_f64(self.mean + DEVIATIONS * deviation).min(SILENCE_MAX);
        let (silence, stay) = (now - self.heard_at, now - self.since);
        let next = match self.health {
            Health::Healthy if silence > usual => Health::Suspected,
            Health::Suspected if stay >= SUSPECTED_MAX => Health::Down,
            Health::Rejoining if silence > SILENCE_MAX => Health::Down,
            Health::Rejoining if stay >= REJOINING_MIN && silence < usual && !is_owed_hints => {
                Health::Healthy
            }
            same => same,
        };
        self.enter(next, now);
    }
}
