//! What the control core does unasked: spreading news of epochs, and ending abandoned joins.

use std::rc::Rc;
use std::time::Duration;

use ringkv_env::Env;
use ringkv_wire::message::Health;
use ringkv_wire::peer::{ControlReply, ControlRequest};
use ringkv_wire::{Epoch, Member};

use super::Control;
use super::change::Change;
use super::sponsor::STEP_TIMEOUT;

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// The least time between two rounds, however many requests ask for one.
const ROUND_PAUSE: Duration = Duration::from_millis(20);
/// A joiner holds every empty shard still, so one whose sponsor has gone must not stay for long.
const JOINING_MAX: Duration = Duration::from_secs(4);

impl<E: Env> Control<E> {
    pub(super) fn notice_other_epoch(&self) {
        self.epochs_differ.set(true);
        self.upkeep_due.notify();
    }

    pub(super) async fn keep_up(self: Rc<Self>) {
        let mut joining_since: Option<(Epoch, Duration)> = None;
        loop {
            let asked = self.upkeep_due.wait_until(|| self.epochs_differ.get());
            self.env.before(self.env.now() + LOOK_EVERY, asked).await;

            if self.epochs_differ.take() {
                let view = self.view();
                let is_asked = |id| id != self.identity.node && self.health(id) != Health::Down;
                self.compare_epochs(view.cluster.full_members().filter(|it| is_asked(it.id))).await;
            }

            let (cluster, now) = (&self.view().cluster, self.env.now());
            joining_since = joining_since.filter(|(epoch, _)| *epoch == cluster.epoch);
            if let Some(joiner) = cluster.joiner()
                && now - joining_since.get_or_insert((cluster.epoch, now)).1 > JOINING_MAX
                && let Err(failure) =
                    self.propose(&Change::Dismiss { joiner: joiner.id }, now + STEP_TIMEOUT).await
            {
                tracing::warn!("cannot end the stalled join of {}: {failure}", joiner.address);
            }
            self.env.sleep(ROUND_PAUSE).await;
        }
    }

    /// Catches up with those of `members` that are ahead, and brings the others up to date.
    pub(super) async fn compare_epochs<'a>(
        self: &Rc<Self>,
        members: impl Iterator<Item = &'a Member>,
    ) {
        let replies = self.ask_all(members, &ControlRequest::Compare(self.view().cluster.epoch));
        let mut lessons = Vec::new();
        while let Ok((member, reply)) = replies.recv().await {
            match reply {
                ControlReply::Decided(cluster) => {
                    if let Err(error) = self.learn(cluster).await {
                        tracing::error!("cannot store a new epoch: {error}");
                    }
                }
                ControlReply::At(epoch) if epoch < self.view().cluster.epoch => {
                    lessons.push(
                        self.ask_all([&member].into_iter(), &ControlRequest::Learn(self.cluster())),
                    );
                }
                _ => {}
            }
        }
        for lesson in lessons {
            let _ = lesson.recv().await;
        }
    }
}
