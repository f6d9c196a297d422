//! How many requests a link may have out, once its node has said that it is overloaded.
//!
//! Reading a request only to refuse it costs a node much of what serving it would. So the excess
//! waits here, and is refused here if it waits too long.

use std::time::Duration;

/// How long a request may wait for room.
const WAIT_MAX: Duration = Duration::from_millis(250);
const REQUESTS_MIN: usize = 8;
/// It grows by one request for so many that are served.
const ANSWERS_PER_REQUEST: usize = 256;

#[derive(Debug, Default)]
pub(super) struct Window {
    /// In answers, so that it can grow by one. `None` is no limit.
    size: Option<usize>,
    /// Requests that end before this place in the stream were sent under a wider window.
    narrowed_at: u64,
}

impl Window {
    pub(super) fn has_room(&self, unanswered: usize) -> bool {
        self.size.is_none_or(|size| unanswered < size / ANSWERS_PER_REQUEST)
    }

    pub(super) fn sheds(&self, waited: Duration) -> bool {
        self.size.is_some() && waited > WAIT_MAX
    }

    /// A request that ended at `stream_end` was refused, and all up to `stream_sent` are out.
    pub(super) fn narrow(&mut self, unanswered: usize, stream_end: u64, stream_sent: u64) {
        if stream_end > self.narrowed_at {
            self.size = Some((unanswered / 2).max(REQUESTS_MIN) * ANSWERS_PER_REQUEST);
            self.narrowed_at = stream_sent;
        }
    }

    /// A request was served. The limit is lifted once the link has nothing to do.
    #[inline]
    pub(super) fn widen(&mut self, load: usize) {
        self.size = self.size.filter(|_| load > 0).map(|size| size + 1);
    }
}
