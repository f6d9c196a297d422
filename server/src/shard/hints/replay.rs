//! Sends one queue's files to their target, a few rows at a time, and removes each once the target
//! has synced it. The target's own speed is the pace.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use ringkv_env::{BLOCK_BYTES, Env, File};
use ringkv_wire::Row;
use ringkv_wire::message::{FailureKind, Health};
use ringkv_wire::peer::{ReplicaOperation, ReplicaRequest};

use super::Queue;
use super::file::{Batch, HintFile, Kind};
use crate::shard::Shard;
use crate::shard::outcome::{Inbox, Outcome};
use crate::shard::throttle::Throttle;
use crate::view::MemberIndex;

const ROWS_IN_FLIGHT_MAX: usize = 128;
const UNREADABLE_MAX: Duration = Duration::from_secs(30);
const RETRY_PAUSE: Duration = Duration::from_millis(200);

impl<E: Env> Shard<E> {
    pub(super) async fn replay_hints(self: Rc<Self>, queue: Rc<Queue>) {
        loop {
            let oldest = queue.changed.wait_for(|| queue.files.borrow().front().cloned());
            let file = match queue.has_lapsed.get() {
                false => oldest.await,
                true => match self.env.before(self.env.now() + RETRY_PAUSE, oldest).await {
                    Some(file) => file,
                    None => {
                        queue.has_lapsed.set(self.place_if_up(&queue).is_none());
                        continue;
                    }
                },
            };
            let writing = queue.writing.take(1).await;
            file.is_sealed.set(true);
            drop(writing);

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
            if let Some(target) = self.place_if_up(queue)
                && self.try_to_deliver(queue, target, rows).await
            {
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

    fn place_if_up(&self, queue: &Queue) -> Option<MemberIndex> {
        let routes = self.routes();
        routes
            .view
            .place_of(queue.target)
            .filter(|&at| routes.peer(at).health() < Health::Suspected)
    }

    async fn try_to_deliver(&self, queue: &Queue, target: MemberIndex, rows: &[Row]) -> bool {
        let (routes, inbox) = (self.routes(), Rc::<Inbox>::default());
        // The purge floor waits for sloppy hints alone, so the others are as subject to it as writes.
        let operation = match queue.kind {
            Kind::Ordinary => ReplicaOperation::Write,
            Kind::Sloppy => ReplicaOperation::Mend,
        };
        let request = ReplicaRequest { epoch: routes.view.cluster.epoch, operation };
        let wanted =
            rows.iter().map(Row::view).filter(|row| !routes.view.is_dropped(row.key().table()));
        for row in wanted.clone() {
            routes.peer(target).call(
                row.key().token().slice(),
                request,
                row.bytes(),
                inbox.caller(),
            );
        }
        let mut is_delivered = true;
        for _ in wanted {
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
