//! Spreading news of epochs.

use std::rc::Rc;
use std::time::Duration;

use ringkv_env::Env;
use ringkv_wire::Member;
use ringkv_wire::peer::{ControlReply, ControlRequest};
use ringkv_wire::status::Health;

use super::Control;

/// The least time between two rounds, however many requests ask for one.
const ROUND_PAUSE: Duration = Duration::from_millis(20);

impl<E: Env> Control<E> {
    pub(super) fn notice_other_epoch(&self) {
        self.epochs_differ.set(true);
        self.upkeep_due.notify();
    }

    pub(super) async fn keep_up(self: Rc<Self>) {
        loop {
            self.upkeep_due.wait_until(|| self.epochs_differ.take()).await;
            let view = self.view();
            self.compare_epochs(
                view.cluster.members.iter().filter(|it| self.health(it.id) != Health::Down),
            )
            .await;
            self.env.sleep(ROUND_PAUSE).await;
        }
    }

    /// Catches up with those of `members` that are ahead, and brings the others up to date. Says how
    /// many are then known to have stored this node's epoch as it was, or a later one.
    pub(super) async fn compare_epochs<'a>(
        self: &Rc<Self>,
        members: impl Iterator<Item = &'a Member>,
    ) -> usize {
        let replies = self.ask_all(members, &ControlRequest::Compare(self.view().cluster.epoch));
        let (mut lessons, mut level) = (Vec::new(), 0);
        while let Ok((member, reply)) = replies.recv().await {
            match reply {
                ControlReply::Decided(cluster) => {
                    level += 1;
                    if let Err(error) = self.learn(cluster).await {
                        tracing::error!("cannot store a new epoch: {error}");
                    }
                }
                ControlReply::At(epoch) if epoch < self.view().cluster.epoch => {
                    lessons.push(
                        self.ask_all([&member].into_iter(), &ControlRequest::Learn(self.cluster())),
                    );
                }
                ControlReply::At(_) => level += 1,
                _ => {}
            }
        }
        for lesson in lessons {
            level += usize::from(matches!(lesson.recv().await, Ok((_, ControlReply::At(_)))));
        }
        level
    }
}
