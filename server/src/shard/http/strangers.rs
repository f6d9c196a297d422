//! Bounds on the connections to a secure node that have not shown a token yet.

use std::time::Duration;

use ringkv_env::{Budget, Permit};

use super::HEAD_BYTES_MAX;

const STRANGERS_MAX: usize = 1024;
/// For the head of a first request to arrive in.
pub(super) const PATIENCE: Duration = Duration::from_secs(5);

pub(in crate::shard) struct Strangers {
    seats: Budget,
    head_bytes: Budget,
}

impl Strangers {
    pub(in crate::shard) fn new(bytes_max: usize) -> Self {
        Self { seats: Budget::new(STRANGERS_MAX), head_bytes: Budget::new(bytes_max) }
    }

    /// Waits until there is room to read one more head. `None` if too many are waiting.
    pub(super) async fn admit(&self) -> Option<[Permit; 2]> {
        Some([self.seats.try_take(1)?, self.head_bytes.take(HEAD_BYTES_MAX).await])
    }
}
