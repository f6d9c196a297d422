//! Sends one queue's files to their target, a few rows at a time, and removes each once the target
//! has synced it. The target's own speed is the pace.
//!
//! Rows go by their replicas of today. An ordinary hint for a node that no longer holds its row is
//! dropped, since the move has seen to it. A sloppy one may have been in no replica for the move to
//! find, so it follows the row.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use ringkv_env::{BLOCK_BYTES, Env, File};
use ringkv_wire::message::FailureKind;
use ringkv_wire::peer::{ReplicaOperation, ReplicaRequest};
use ringkv_wire::status::Health;
use ringkv_wire::{Replicas, Row, RowRef};

use super::Queue;
use super::file::{Batch, HintFile, Kind};
use crate::shard::Shard;
use crate::shard::outcome::{Inbox, Outcome};
use crate::shard::peers::Routes;
use crate::shard::throttle::Throttle;
use crate::view::MemberIndex;

const ROWS_IN_FLIGHT_MAX: usize = 128;
const UNREADABLE_MAX: Duration = Duration::from_secs(30);
const RETRY_PAUSE: Duration = Duration::from_millis(200);

fn is_up<E: Env>(routes: &Routes<E>, member: MemberIndex) -> bool {
    routes.peer(member).health() < Health::Suspected
}

/// It is being removed or replaced.
fn is_lost<E: Env>(routes: &Routes<E>, member: MemberIndex) -> bool {
    routes
        .view
        .cluster
        .moving
        .iter()
        .any(|step| step.casualty() == Some(routes.view.member(member).id))
}

fn place_of_target<E: Env>(routes: &Routes<E>, queue: &Queue) -> Option<MemberIndex> {
    routes.view.place_of(queue.target).filter(|&at| !is_lost(routes, at))
}

/// The nodes that must have the row before its hint may go, and others that may as well get it.
fn recipients<E: Env>(
    routes: &Routes<E>,
    kind: Kind,
    target: Option<MemberIndex>,
    row: RowRef<'_>,
) -> [Replicas; 2] {
    let (mut owners, mut gainers) = routes.view.holders(row.key()).unwrap_or_default();
    owners.retain(|owner| !is_lost(routes, *owner));
    let target = target.filter(|target| owners.contains(target) || gainers.contains(target));
    if kind == Kind::Ordinary {
        return [target.into_iter().collect(), Replicas::new()];
    }
    let is_needed = |owner: &MemberIndex| target.is_none_or(|target| target == *owner);
    gainers.extend(owners.iter().copied().filter(is_needed));
    owners.retain(|owner| !is_needed(owner) && is_up(routes, *owner));
    [gainers, owners]
}

impl<E: Env> Shard<E> {
    pub(super) async fn replay_hints(self: Rc<Self>, queue: Rc<Queue>) {
        loop {
            let oldest = queue.changed.wait_for(|| queue.files.borrow().front().cloned());
            let file = match queue.has_lapsed.get() {
                false => oldest.await,
                true => match self.env.before(self.env.now() + RETRY_PAUSE, oldest).await {
                    Some(file) => file,
                    None => {
                        let routes = self.routes();
                        queue.has_lapsed.set(
                            place_of_target(&routes, &queue).is_some_and(|at| !is_up(&routes, at)),
                        );
                        continue;
                    }
                },
            };
            let writing = queue.writing.take(1).await;
            file.is_sealed.set(true);
            drop(writing);
            queue.changed.notify();

            match self.replay_file(&queue, &file).await {
                Ok(()) => {}
                Err(error)
                    if queue.kind == Kind::Sloppy && error.kind() != io::ErrorKind::NotFound =>
                {
                    tracing::warn!("cannot read {}: {error}", file.path.display());
                    self.env.sleep(10 * RETRY_PAUSE).await;
                    continue;
                }
                Err(_) => self.hints.miss(queue.target),
            }
            // One that stays behind is replayed again after a restart, which does no harm.
            if self.env.remove(&file.path).await.is_ok() {
                _ = self.env.sync_dir(&self.hints.dir).await;
            }
            self.hints.stored_bytes.update(|bytes| bytes - file.bytes.get());
            queue.files.borrow_mut().pop_front();
        }
    }

    async fn replay_file(&self, queue: &Queue, file: &HintFile) -> io::Result<()> {
        let handle = self.env.open(&file.path).await?;
        let (mut offset, mut throttle) = (0, Throttle::new(self));
        while !queue.has_lapsed.get() {
            match self.read_patiently(queue, file, &handle, offset).await? {
                Batch::End => return Ok(()),
                Batch::Bad => {
                    self.hints.miss(queue.target);
                    offset += BLOCK_BYTES as u64;
                }
                Batch::Rows { rows, bytes } => {
                    for rows in rows.chunks(ROWS_IN_FLIGHT_MAX) {
                        self.deliver(queue, rows).await;
                        throttle.rest().await;
                    }
                    offset += bytes;
                }
            }
        }
        Err(io::ErrorKind::TimedOut.into())
    }

    /// A sloppy hint may be one of only two copies, so its block is given up late, and alone.
    async fn read_patiently(
        &self,
        queue: &Queue,
        file: &HintFile,
        handle: &E::File,
        offset: u64,
    ) -> io::Result<Batch> {
        let deadline = self.env.now() + UNREADABLE_MAX;
        loop {
            match file.read(handle, offset).await {
                Err(_) if queue.kind == Kind::Sloppy && self.env.now() < deadline => {
                    self.env.sleep(RETRY_PAUSE).await
                }
                Err(error) if queue.kind == Kind::Sloppy => {
                    tracing::error!(
                        "{} is unreadable at offset {offset}: {error}",
                        file.path.display()
                    );
                    return Ok(if offset < handle.size().await? { Batch::Bad } else { Batch::End });
                }
                read => return read,
            }
        }
    }

    /// Tries until the target has the rows, or the queue lapses.
    async fn deliver(&self, queue: &Queue, rows: &[Row]) {
        let start = self.env.now();
        while !queue.has_lapsed.get() {
            if self.try_to_deliver(queue, rows).await {
                return self.hints.delivered.update(|count| count + rows.len() as u64);
            }
            self.env.sleep(RETRY_PAUSE).await;
            if queue.kind == Kind::Ordinary && self.env.now() - start > self.hints.window {
                tracing::warn!(
                    "node {} took no hints within the window; repair takes over",
                    queue.target
                );
                queue.has_lapsed.set(true);
            }
        }
    }

    async fn try_to_deliver(&self, queue: &Queue, rows: &[Row]) -> bool {
        let (routes, [inbox, unread]) = (self.routes(), <[Rc<Inbox>; 2]>::default());
        let target = place_of_target(&routes, queue);
        let sends = Vec::from_iter(
            rows.iter()
                .map(|row| (row.view(), recipients(&routes, queue.kind, target, row.view()))),
        );
        let needed = sends.iter().flat_map(|(_, [needed, _])| needed);
        if !needed.clone().all(|&member| is_up(&routes, member)) {
            return false;
        }
        // The purge floor waits for sloppy hints alone, so the others are as subject to it as writes.
        let operation = match queue.kind {
            Kind::Ordinary => ReplicaOperation::Write,
            Kind::Sloppy => ReplicaOperation::Mend,
        };
        let request = ReplicaRequest::new(&routes.view.cluster, operation);
        for (row, lists) in &sends {
            for (members, inbox) in lists.iter().zip([&inbox, &unread]) {
                for &member in members {
                    routes.peer(member).call(
                        row.key().token().slice(),
                        request,
                        row.bytes(),
                        inbox.caller(),
                    );
                }
            }
        }
        let mut is_delivered = true;
        for _ in needed {
            match inbox.next().await {
                Outcome::Stored => {}
                Outcome::Failed(failure) if failure.kind == FailureKind::Invalid => {
                    self.hints.miss(queue.target);
                }
                _ => is_delivered = false,
            }
        }
        is_delivered
    }
}
