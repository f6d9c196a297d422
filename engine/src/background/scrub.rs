//! Reads every page and every live large row, slowly, so that damage is found before it matters.

use std::time::Duration;

use futures_lite::future::or;
use ringkv_wire::Token;

use super::collect::Fetch;
use crate::merge::Sweep;
use crate::shard::Shard;
use crate::table::{Entry, Start};
use crate::version::ScrubProgress;
use crate::{Error, Host};

/// How much work a restart may make a scrub repeat.
const PROGRESS_PERIOD: Duration = Duration::from_secs(600);

impl<E: Host> Shard<E> {
    pub(super) async fn keep_scrubbing(&self) {
        let chore = &self.chores.scrub;
        let scrub = async |_| {
            let ScrubProgress { ended_micros, next } = self.version.borrow().scrub;
            if next == Token(0) && chore.failure().is_none() {
                let since =
                    Duration::from_micros(self.env.wall_micros().saturating_sub(ended_micros));
                self.rest(self.options.scrub_interval.saturating_sub(since), || chore.is_asked())
                    .await?;
            }
            let ticket = chore.ticket();
            if chore.is_asked() {
                self.scrub(Token(0), false).await?;
            } else {
                // Only reads are dropped if a request cuts in.
                or(self.wait_until(|| chore.is_asked()), self.scrub(next, true)).await?;
            }
            Ok(ticket)
        };
        self.serve(chore, |_| true, scrub).await;
    }

    async fn scrub(&self, token: Token, is_slow: bool) -> Result<(), Error> {
        let start = Start { token, checks_filters: true, ..Start::default() };
        let mut sweep = Sweep::open(self, start).await?;
        let mut fetch = Fetch::default();
        let (mut unpaid_bytes, mut noted_at) = (0, self.env.now());
        while sweep.advance().await? {
            let entry = sweep.merge.entry();
            unpaid_bytes += entry.encoded_bytes();
            if let Entry::Pointer(key, pointer) = entry {
                unpaid_bytes += pointer.span.length as usize;
                if fetch.add(&sweep, key, pointer) {
                    fetch.read(self).await?;
                }
            }
            if is_slow && unpaid_bytes >= self.options.chunk_bytes {
                fetch.read(self).await?;
                let seconds =
                    unpaid_bytes as f64 / self.options.scrub_bytes_per_second.max(1) as f64;
                unpaid_bytes = 0;
                self.rest(Duration::from_secs_f64(seconds), || false).await?;
                if self.env.now() >= noted_at + PROGRESS_PERIOD {
                    noted_at = self.env.now();
                    self.edit(|version| version.scrub.next = entry.key().token());
                }
            }
        }
        fetch.read(self).await?;
        self.edit(|version| {
            version.scrub = ScrubProgress { ended_micros: self.env.wall_micros(), next: Token(0) };
            // Estimates can miss garbage, such as a dropped table's. Now and then it is counted.
            version.usage.suspect_bytes = version.usage.suspect_bytes.max(version.value_bytes / 2);
        });
        Ok(())
    }
}
