//! A second attempt for a request that a responsive node holds for too long.
//!
//! A node whose own links to the other replicas are slow or cut still answers pings. So does one
//! that is merely busy, and asking twice would make that worse. Hedges therefore spend from a budget.

use std::time::Duration;

use super::link::Ping;
use super::operation::declined_bit;
use super::operation::{Refresh, Work};
use super::{Core, Now};

/// No younger attempt is hedged. Older ones are looked at this often.
pub(super) const LAG_MIN: Duration = Duration::from_millis(100);
const LAG_PATIENCES: u32 = 4;

impl<T> Core<T> {
    /// Returns whether the operation may need this again later.
    pub(super) fn hedge_if_lagging(&mut self, now: Now, key: usize) -> bool {
        let operation = &mut self.operations[key];
        let repeatable = matches!(operation.work, Work::Get { replica: None, .. } | Work::Write(_))
            && !operation.work.is_unrepeatable();
        if !repeatable || operation.attempts.is_empty() {
            return false;
        }
        let [attempt] = operation.attempts[..] else { return true };
        let link = &self.links[attempt.link];
        let (node, age) = (link.node, now.monotonic.saturating_sub(attempt.started_at));
        let in_transit = link.ping != Ping::None || !link.inbox.is_empty();
        let lagging = age >= LAG_MIN.max(LAG_PATIENCES * self.nodes[node].patience());
        let worthwhile = now.monotonic + age < operation.deadline
            && operation.objection.is_none()
            && operation.refresh != Refresh::Wanted;
        if lagging && worthwhile && !in_transit && self.hedge_budget.allows_one() {
            operation.declined |= declined_bit(node);
            if let Some(other) = self.choose_link(now, key) {
                self.hedge_budget.spend();
                self.nodes[node].record_decline();
                self.start_attempt(now, key, other);
            }
        }
        true
    }
}
