//! Has the shards delete the slices that this node has given up.
//!
//! The release is stored with the epoch that caused it, so it outlasts a crash. Until it ends the
//! node takes in no slices and the cluster's purge floor stands still, so what is left of a slice
//! can never bring a deleted row back.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use ringkv_env::Env;

use crate::NodeError;
use crate::control::Control;
use crate::control::state::Release;
use crate::mail::Duty;
use crate::view::View;

const RETRY_PAUSE: Duration = Duration::from_millis(500);

impl<E: Env> Control<E> {
    pub(super) async fn keep_releasing(self: Rc<Self>) {
        loop {
            let kept = self.installed.wait_for(|| self.view().releasing.clone()).await;
            if let Err(error) = self.release(&kept).await {
                tracing::warn!("cannot delete released slices yet: {error}");
                self.env.sleep(RETRY_PAUSE).await;
            }
        }
    }

    async fn release(&self, kept: &View) -> Result<(), NodeError> {
        let tokens =
            Arc::<[_]>::from_iter(self.state.get().release.iter().flat_map(|it| it.tokens.clone()));
        self.moves.moved.take();
        self.shards.work(|reply| Duty::Release(tokens.clone(), reply)).await?;

        let _voting = self.voting.take(1).await;
        let next = Release::between(self.identity.node, kept, &self.view());
        self.state
            .update(|state| (state.release, state.moved) = (next, Default::default()))
            .await?;
        let view = self.state.get().view();
        self.install(view).await;
        Ok(())
    }
}
