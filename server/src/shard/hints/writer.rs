//! Moves one queue's hints from memory to its newest file. Every write is synced, and takes
//! as many batches as are waiting, so a slow disk gets larger writes and not a longer queue.

use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use ringkv_env::{AlignedBuf, Durability, Env, File, Tasks};
use ringkv_wire::Row;

use super::file::{BATCH_BYTES, HintFile, Kind};
use super::{Hint, Queue};
use crate::error::unknown;
use crate::shard::Shard;
use crate::shard::outcome::Outcome;

/// How long ordinary hints gather, so that their syncs take little from the commit log.
const GATHER: Duration = Duration::from_millis(20);
/// A write ends with the row that takes it to this size.
const WRITE_BYTES: usize = 4 << 20;
/// Space comes back a file at a time.
const FILE_BYTES_MAX: u64 = 32 << 20;

/// The number of rows up to the one that brings them to `bytes_max`.
fn count_up_to<'a>(rows: impl Iterator<Item = &'a Row>, bytes_max: usize) -> usize {
    let mut bytes = 0;
    let fits = |row: &&Row| {
        let has_room = bytes < bytes_max;
        bytes += row.view().bytes().len();
        has_room
    };
    rows.take_while(fits).count()
}

impl Queue {
    fn next_write(&self) -> Vec<Hint> {
        let mut waiting = self.waiting.borrow_mut();
        let count = count_up_to(waiting.iter().map(|hint| &hint.row), WRITE_BYTES);
        waiting.drain(..count).collect()
    }
}

impl<E: Env> Shard<E> {
    pub(super) async fn write_hints(self: Rc<Self>, queue: Rc<Queue>, group: Tasks) {
        let has_hints = || !queue.waiting.borrow().is_empty();
        let mut open = None::<(Rc<HintFile>, E::File)>;
        loop {
            // A file's space comes back only once it is both removed and closed.
            let hints_or_close = || {
                open.take_if(|(file, _)| file.is_sealed.get());
                has_hints()
            };
            group.unless_stopped(queue.changed.wait_until(hints_or_close)).await;
            if !has_hints() {
                return;
            }
            if queue.kind == Kind::Ordinary {
                let crowded = queue.changed.wait_until(|| self.hints.is_crowded());
                group.unless_stopped(self.env.before(self.env.now() + GATHER, crowded)).await;
            }
            let _writing = queue.writing.take(1).await;
            let hints = queue.next_write();
            let (rows, waiters): (_, Vec<_>) =
                hints.into_iter().map(|hint| (hint.row, (hint.caller, hint.room))).unzip();
            let written = self.append(&queue, &mut open, rows).await;
            queue.changed.notify();
            for (caller, _room) in waiters {
                match (caller, &written) {
                    (Some(caller), Ok(())) => caller.answer(Outcome::Stored),
                    (Some(caller), Err(error)) => {
                        let dir = self.hints.dir.display();
                        caller.answer(unknown(format!("cannot write hints to {dir}: {error}")));
                    }
                    (None, Ok(())) => {}
                    (None, Err(_)) => self.hints.miss(queue.target),
                }
            }
        }
    }

    /// After an error the file is never written again.
    async fn append(
        &self,
        queue: &Queue,
        open: &mut Option<(Rc<HintFile>, E::File)>,
        mut rows: VecDeque<Row>,
    ) -> io::Result<()> {
        // What room is left belongs to this node's own rows.
        if self.engine.is_short_of_space() {
            return Err(io::ErrorKind::StorageFull.into());
        }
        let has_room = |file: &HintFile| !file.is_sealed.get() && file.bytes.get() < FILE_BYTES_MAX;
        let (file, handle) = match open.take().filter(|(file, _)| has_room(file)) {
            Some(open) => open,
            None => {
                let dir = &self.hints.dir;
                let file = Rc::new(HintFile::new(dir, queue.target, queue.kind, self.env.random()));
                queue.files.borrow_mut().push_back(file.clone());
                let handle = self.env.create(&file.path).await?;
                self.env.sync_dir(dir).await?;
                (file, handle)
            }
        };
        let offset = file.bytes.get();
        let mut bytes = AlignedBuf::default();
        while !rows.is_empty() {
            let count = count_up_to(rows.iter(), BATCH_BYTES);
            bytes.extend_from_slice(&file.encode(offset + bytes.len() as u64, rows.range(..count)));
            rows.drain(..count);
            self.env.pace().await;
        }
        self.hints.count_in(&file, bytes.len() as u64);
        handle.write_at(offset, bytes, Durability::Synced).await.1?;
        *open = Some((file, handle));
        Ok(())
    }
}
