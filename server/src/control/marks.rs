//! The durable side of [`crate::lineage`].

use std::time::Duration;

use ringkv_env::Env;

use super::Control;
use crate::NodeError;

const MARK_PERIOD: Duration = Duration::from_secs(60);

impl<E: Env> Control<E> {
    /// If the disk fails or is full, the last mark stands.
    pub(super) async fn store_mark(&self) {
        let lineage = &self.identity.lineage;
        let stored = self.state.update(|state| {
            lineage.get().forget_all_but(&state.cluster);
            lineage.get().has_news = false;
            state.lineage = lineage.get().clone();
            state.lineage.advance(self.run);
        });
        if stored.await.is_ok() {
            lineage.get().advance(self.run);
        }
    }

    /// Returns only if the directory turns out to be an old copy.
    pub(super) async fn keep_marking(&self) -> Result<(), NodeError> {
        let lineage = || self.identity.lineage.get();
        while !lineage().is_old_copy {
            let is_due = || Some(lineage()).is_some_and(|it| it.is_old_copy || it.has_news);
            self.env.before(self.env.now() + MARK_PERIOD, self.gossiped.wait_until(is_due)).await;
            self.store_mark().await;
        }
        Err(NodeError::OldCopy)
    }
}
