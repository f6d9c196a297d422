//! Moves one queue's hints from memory to its newest file. Every batch is synced.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use ringkv_env::{Durability, Env, File, Tasks};

use super::file::{BATCH_BYTES, HintFile, Kind};
use super::{Hint, Queue};
use crate::error::unknown;
use crate::shard::Shard;
use crate::shard::outcome::Outcome;

/// How long ordinary hints gather, so that their syncs take little from the commit log.
const GATHER: Duration = Duration::from_millis(20);
/// Space comes back a file at a time.
const FILE_BYTES_MAX: u64 = 32 << 20;

impl Queue {
    fn next_batch(&self) -> Vec<Hint> {
        let (mut waiting, mut bytes) = (self.waiting.borrow_mut(), 0);
        let fits = |hint: &&Hint| {
            let length = hint.row.view().bytes().len();
            bytes += length;
            bytes - length < BATCH_BYTES
        };
        let count = waiting.iter().take_while(fits).count();
        waiting.drain(..count).collect()
    }
}

impl<E: Env> Shard<E> {
    pub(super) async fn write_hints(self: Rc<Self>, queue: Rc<Queue>, group: Tasks) {
        let has_hints = || !queue.waiting.borrow().is_empty();
        let mut open = None::<(Rc<HintFile>, E::File)>;
        while has_hints() || !group.is_stopping() {
            if !has_hints() {
                // A file's space comes back only once it is both removed and closed.
                let hints_or_close = || {
                    open.take_if(|(file, _)| file.is_sealed.get());
                    has_hints().then_some(())
                };
                group.unless_stopped(queue.changed.wait_for(hints_or_close)).await;
                if queue.kind == Kind::Ordinary {
                    group.unless_stopped(self.env.sleep(GATHER)).await;
                }
                continue;
            }
            let _writing = queue.writing.take(1).await;
            let batch = queue.next_batch();
            let written = self.append(&queue, &mut open, &batch).await;
            queue.changed.notify();
            for Hint { caller, .. } in batch {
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
        batch: &[Hint],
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
        let bytes = file.encode(offset, batch.iter().map(|hint| &hint.row));
        self.hints.count_in(&file, bytes.len() as u64);
        handle.write_at(offset, bytes, Durability::Synced).await.1?;
        *open = Some((file, handle));
        Ok(())
    }
}
