//! Accepted writes, copied straight into the buffers that go to the disk.

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use ringkv_env::{AlignedBuf, BLOCK_BYTES, Signal};
use ringkv_wire::limits::BATCH_BYTES_MAX;
use ringkv_wire::{RowRef, Timestamp};

use super::State;
use super::frame::{HEADER_BYTES, TRAILER_BYTES};
use crate::shard::Shard;
use crate::{Error, Host};

const RECORD_BYTES_MAX: usize = 4 * BATCH_BYTES_MAX;
/// So many writes are worth a sync of their own while an earlier batch is still with the disk.
const RIPE_WRITES: usize = 24;
const IDLE_BUFFERS_MAX: usize = 8;

/// Resolves to `Ok` once a write is synced and readable. After an error the write may or may not
/// survive. Dropping it does not cancel the write.
#[derive(Clone, Debug)]
pub struct Commit(Rc<Outcome>);

/// Shared by all the writes of a batch.
#[derive(Debug, Default)]
struct Outcome {
    result: OnceCell<Result<(), Error>>,
    resolved: Signal,
}

impl Commit {
    /// Whether the two are one batch, and so resolve together and alike.
    #[inline]
    pub fn is_with(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}

impl Future for Commit {
    type Output = Result<(), Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match self.0.result.get() {
            Some(result) => Poll::Ready(result.clone()),
            None => {
                self.0.resolved.register(cx);
                Poll::Pending
            }
        }
    }
}

/// What is left of a batch while its buffer is with the disk.
pub(super) struct Receipt {
    outcome: Rc<Outcome>,
    pub record_bytes: usize,
}

pub(super) struct Batch {
    pub buffer: AlignedBuf,
    pub highest: Timestamp,
    writes: usize,
    pub receipt: Receipt,
}

#[derive(Default)]
pub(super) struct Queue {
    /// Only the last one takes more rows.
    pub batches: VecDeque<Batch>,
    pub unresolved_bytes: usize,
    /// Batches are resolved in order, so this one stands for all.
    pub newest: Option<Commit>,
    idle_buffers: Vec<AlignedBuf>,
}

impl Queue {
    pub(super) fn has_ripe_batch(&self) -> bool {
        self.batches.len() > 1 || self.batches.front().is_some_and(|it| it.writes >= RIPE_WRITES)
    }
}

impl<E: Host> Shard<E> {
    pub(crate) fn write(&self, rows: &[RowRef<'_>]) -> Result<Commit, Error> {
        let bytes: usize = rows.iter().map(|row| 4 + row.bytes().len()).sum();
        let mut queue = self.log.queue.borrow_mut();
        let waiting = queue.unresolved_bytes;
        if self.log.state.get() != State::Open {
            return Err(Error::Closed);
        } else if self.log.is_disk_full.get() {
            return Err(self.disk_full());
        } else if bytes > RECORD_BYTES_MAX {
            return Err(Error::TooLarge(bytes));
        } else if waiting > 0 && waiting + bytes > self.options.write_queue_bytes {
            return Err(Error::Overloaded);
        }

        let has_room =
            |batch: &Batch| batch.buffer.len() + bytes + TRAILER_BYTES <= batch.buffer.capacity();
        if !queue.batches.back().is_some_and(has_room) {
            let needed = HEADER_BYTES + bytes + TRAILER_BYTES;
            let idle = queue.idle_buffers.pop_if(|buffer| needed <= buffer.capacity());
            let capacity = needed.max(self.options.batch_bytes);
            let mut buffer = idle.unwrap_or_else(|| AlignedBuf::with_capacity(capacity));
            buffer.resize(HEADER_BYTES);
            let receipt = Receipt { outcome: Rc::default(), record_bytes: 0 };
            queue.newest = Some(Commit(receipt.outcome.clone()));
            queue.batches.push_back(Batch {
                buffer,
                highest: Timestamp::default(),
                writes: 0,
                receipt,
            });
            self.log.wake.notify();
        }
        queue.unresolved_bytes += bytes;
        let batch = queue.batches.back_mut().expect("one was just made");
        batch.receipt.record_bytes += bytes;
        for row in rows {
            debug_assert!(self.home.tokens().contains(row.key().token()), "another shard's row");
            batch.buffer.extend_from_slice(&(row.bytes().len() as u32).to_le_bytes());
            batch.buffer.extend_from_slice(row.bytes());
            batch.highest = batch.highest.max(row.timestamp());
        }
        batch.writes += 1;
        if batch.writes == RIPE_WRITES {
            self.log.wake.notify();
        }
        Ok(Commit(batch.receipt.outcome.clone()))
    }

    /// Tells a batch's writers how it went. `result` has its buffer if it was committed.
    pub(super) fn resolve(&self, receipt: Receipt, result: Result<AlignedBuf, Error>) {
        let mut queue = self.log.queue.borrow_mut();
        queue.unresolved_bytes -= receipt.record_bytes;
        self.log.failures.update(|count| count + u64::from(result.is_err()));
        let result = result.map(|buffer| {
            let is_usual =
                buffer.capacity() == self.options.batch_bytes.next_multiple_of(BLOCK_BYTES);
            if is_usual && queue.idle_buffers.len() < IDLE_BUFFERS_MAX {
                queue.idle_buffers.push(buffer);
            }
        });
        receipt.outcome.result.set(result).expect("a batch is resolved once");
        receipt.outcome.resolved.notify();
    }
}
