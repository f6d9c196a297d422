//! The task that owns the open segment.
//!
//! 1. Between bursts it ends full segments and freezes full memtables.
//! 2. A burst writes the oldest batch, and with it any later ones that are full or hold many writes.
//! 3. Batches are applied and resolved in order. A failure ends the segment, and fails every batch
//!    behind it that was already sent, since replay stops at the first gap.
//! 4. Once it is idle it writes an empty batch, which says that those before it were synced.
//!    Without that, damage to them would pass for a torn write after a crash.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use futures_util::future::{MaybeDone, maybe_done};
use ringkv_env::{AlignedBuf, Durability, File, PlantedBug};

use super::frame::{self, Witness};
use super::queue::Receipt;
use super::spare::Spare;
use super::{Segment, State};
use crate::memtable::{Memtable, Place};
use crate::shard::{Frozen, Shard};
use crate::{Error, Host, SyncMode};

const FLIGHTS_MAX: usize = 4;
const SYNC_PERIOD: Duration = Duration::from_millis(10);
const IDLE_BEFORE_WITNESS: Duration = Duration::from_secs(1);
/// Shorter delays are saved up, since timers are coarse.
const DELAY_MIN: Duration = Duration::from_micros(500);
const DELAY_MAX: Duration = Duration::from_millis(500);
/// Each start adds a segment, however little is written.
const SEGMENTS_MAX: usize = 32;

type Write<'a> = Pin<Box<dyn Future<Output = Result<AlignedBuf, Error>> + 'a>>;

/// A batch that is with the disk.
struct Flight<'a> {
    write: MaybeDone<Write<'a>>,
    receipt: Receipt,
    offset: u64,
}

struct OpenSegment<E: Host> {
    segment: Rc<Segment>,
    handle: Rc<E::File>,
    /// Its index in the memtable.
    index: u32,
    /// The last frame may run past this, so that no space is wasted.
    capacity: u64,
    sent: u64,
    written: u64,
    synced: u64,
}

struct Writer<'a, E: Host> {
    shard: &'a Shard<E>,
    open: Option<OpenSegment<E>>,
    previous_end: u64,
    /// The requests for a flush that a frozen memtable has answered.
    flush_ticket: u64,
    sync_due: Option<Duration>,
    /// Set while the newest frame has rows.
    witness_due: Option<Duration>,
    /// What back-pressure has charged and the writer has not yet waited.
    delay: Duration,
}

impl<E: Host> Shard<E> {
    pub(crate) async fn write_log(&self) {
        let mut writer = Writer {
            shard: self,
            open: None,
            previous_end: 0,
            flush_ticket: 0,
            sync_due: None,
            witness_due: None,
            delay: Duration::ZERO,
        };
        writer.run().await;
        self.log.state.set(State::Drained);
        self.notify();
    }
}

impl<'a, E: Host> Writer<'a, E> {
    async fn run(&mut self) {
        let shard = self.shard;
        loop {
            let work = shard
                .log
                .wake
                .wait_until(|| self.batches() > 0 || self.is_draining() || self.should_freeze());
            match self.sync_due.or(self.witness_due) {
                Some(due) => drop(shard.env.before(due, work).await),
                None => work.await,
            }
            if self.sync_due.is_some_and(|due| shard.env.now() >= due) {
                self.sync().await;
            }
            if self.witness_due.take_if(|due| shard.env.recent() >= *due).is_some() {
                // It is declined only if the disk is full or the shard is closing.
                _ = shard.write(&[]);
            }
            if self.is_segment_spent() {
                self.end_segment().await;
            }
            if self.should_freeze() {
                self.freeze().await;
            }
            if self.batches() > 0 {
                match self.make_room().await {
                    Ok(()) => self.burst().await,
                    Err(error) => self.fail_queued(&error),
                }
            } else if self.is_draining() {
                return self.end_segment().await;
            }
        }
    }

    fn batches(&self) -> usize {
        self.shard.log.queue.borrow().batches.len()
    }

    fn is_draining(&self) -> bool {
        self.shard.log.state.get() != State::Open
    }

    fn is_segment_spent(&self) -> bool {
        let is_spent =
            |open: &OpenSegment<E>| open.sent >= open.capacity || open.segment.has_failed.get();
        self.open.as_ref().is_some_and(is_spent)
    }

    fn is_memtable_full(&self) -> bool {
        let (active, options) = (self.shard.active.borrow(), &self.shard.options);
        active.memory_bytes >= options.memtable_bytes
            || self.open.is_none()
                && (active.log_bytes() >= options.log_bytes_max()
                    || active.segments.len() >= SEGMENTS_MAX)
    }

    fn should_freeze(&self) -> bool {
        let shard = self.shard;
        // Freezing ends the segment, so it is best done early and between two of them.
        let is_nearly_full = || {
            let limit = shard.options.memtable_bytes;
            self.open.is_none() && shard.active.borrow().memory_bytes >= limit - limit / 4
        };
        shard.frozen.borrow().is_none()
            && !self.is_draining()
            && (shard.chores.flush.ticket() > self.flush_ticket
                || (self.is_memtable_full() || is_nearly_full()) && shard.has_room_for_a_run())
    }

    async fn freeze(&mut self) {
        self.end_segment().await;
        let shard = self.shard;
        (self.flush_ticket, self.witness_due) = (shard.chores.flush.ticket(), None);
        let rows = shard.active.replace(Memtable::new(&shard.options)).into();
        shard.frozen.replace(Some(Frozen { rows, ticket: self.flush_ticket }));
        shard.freezes.set(shard.freezes.get() + 1);
        shard.notify();
    }

    /// Waits for room in the memtable and for a segment.
    async fn make_room(&mut self) -> Result<(), Error> {
        let shard = self.shard;
        if self.delay >= DELAY_MIN {
            self.sync().await;
            shard.env.sleep(std::mem::take(&mut self.delay).min(DELAY_MAX)).await;
        }
        if self.is_memtable_full() && !self.is_draining() {
            self.sync().await;
            let freed = shard.log.wake.wait_for(|| {
                if self.should_freeze() || self.is_draining() {
                    return Some(Ok(()));
                }
                let in_the_way = if shard.has_room_for_a_run() {
                    &shard.chores.flush
                } else {
                    &shard.chores.compaction
                };
                in_the_way.failure().map(Err)
            });
            freed.await?;
            if self.should_freeze() {
                self.freeze().await;
            }
        }
        if self.open.as_ref().is_some_and(|open| open.segment.has_failed.get()) {
            self.end_segment().await;
        }
        if self.open.is_none() {
            let Spare { segment, handle, capacity } = shard.take_spare().await?;
            let index = shard.active.borrow_mut().attach(segment.clone());
            let (sent, written, synced) = (0, 0, 0);
            self.open =
                Some(OpenSegment { segment, handle, index, capacity, sent, written, synced });
        }
        Ok(())
    }

    fn fail_queued(&self, error: &Error) {
        let batches = std::mem::take(&mut self.shard.log.queue.borrow_mut().batches);
        for batch in batches {
            self.shard.resolve(batch.receipt, Err(error.clone()));
        }
    }

    async fn burst(&mut self) {
        let shard = self.shard;
        if self.batches() == 1 {
            shard.env.end_of_turn().await;
        }
        let mut flights = VecDeque::from([self.send()]);
        let mut failure = None;
        while !flights.is_empty() {
            let written = poll_fn(|cx| {
                while flights.len() < FLIGHTS_MAX && self.may_send_another() {
                    flights.push_back(self.send());
                }
                for flight in &mut flights {
                    let _ = Pin::new(&mut flight.write).poll(cx);
                }
                shard.log.wake.register(cx);
                Pin::new(&mut flights[0].write).take_output().map_or(Poll::Pending, Poll::Ready)
            })
            .await;
            let Flight { receipt, offset, .. } = flights.pop_front().expect("it was just polled");
            let written = failure.clone().map_or(written, Err);
            match &written {
                Ok(buffer) => self.land(buffer, offset).await,
                Err(error) if failure.is_none() => {
                    self.fail_segment(error);
                    failure = Some(error.clone());
                }
                Err(_) => {}
            }
            shard.resolve(receipt, written);
        }
    }

    fn may_send_another(&self) -> bool {
        self.shard.log.queue.borrow().has_ripe_batch()
            && self.delay < DELAY_MIN
            && !self.is_segment_spent()
            && !self.is_memtable_full()
            && self.sync_due.is_none_or(|due| self.shard.env.now() < due)
    }

    /// Seals the oldest batch and gives its write, which starts when polled.
    fn send(&mut self) -> Flight<'a> {
        let (shard, log) = (self.shard, &self.shard.log);
        let open = self.open.as_mut().expect("room was made");
        let mut batch = log.queue.borrow_mut().batches.pop_front().expect("a batch is waiting");
        let witness = Witness {
            synced: open.synced as u32,
            previous_end: self.previous_end as u32,
            highest_before: log.highest.replace(log.highest.get().max(batch.highest)),
        };
        let (name, offset) = (open.segment.file.name, open.sent);
        frame::seal(&mut batch.buffer, log.salt ^ name.id, offset, witness);
        open.sent += batch.buffer.len() as u64;
        log.written_bytes.set(log.written_bytes.get() + batch.buffer.len() as u64);
        let delay = shard.delay_for(batch.receipt.record_bytes);
        self.delay += delay;
        shard.stalled.update(|total| total + delay);
        if shard.is_settling.replace(false) {
            shard.changed.notify();
        }

        let syncs =
            shard.options.sync == SyncMode::Group && !shard.env.has_bug(PlantedBug::SkipLogSync);
        let durability = if syncs { Durability::Synced } else { Durability::Unsynced };
        let handle = open.handle.clone();
        let write: Write<'a> = Box::pin(async move {
            shard.files.write((name, &*handle), offset, batch.buffer, durability).await
        });
        Flight { write: maybe_done(write), receipt: batch.receipt, offset }
    }

    /// Takes in a frame that has been written, as have all before it.
    async fn land(&mut self, buffer: &[u8], offset: u64) {
        let shard = self.shard;
        let open = self.open.as_mut().expect("a segment outlasts its writes");
        open.written = offset + buffer.len() as u64;
        self.witness_due =
            frame::rows(buffer).next().map(|_| shard.env.recent() + IDLE_BEFORE_WITNESS);
        match shard.options.sync {
            SyncMode::Group => open.mark_synced(shard),
            SyncMode::Periodic => {
                self.sync_due.get_or_insert_with(|| shard.env.now() + SYNC_PERIOD);
                shard.log.owes_sync.set(true);
            }
        }
        shard
            .apply(frame::rows(buffer), Place { segment: open.index, offset: offset as u32 })
            .await;
    }

    /// Syncs what the periodic mode has left unsynced.
    async fn sync(&mut self) {
        let (Some(_), Some(open)) = (self.sync_due.take(), &mut self.open) else { return };
        let (start, synced) = (self.shard.env.now(), open.handle.sync().await);
        self.shard.files.synced_writes.borrow_mut().record(self.shard.env.now() - start);
        match self.shard.files.check("sync", open.segment.file.name, synced) {
            Ok(()) => open.mark_synced(self.shard),
            Err(error) => {
                self.fail_segment(&error);
                // Committed rows may now be in memory alone.
                self.shard.ask(&self.shard.chores.flush);
            }
        }
        self.shard.log.owes_sync.set(false);
        self.shard.changed.notify();
    }

    fn fail_segment(&self, error: &Error) {
        tracing::error!("the commit log goes on in a new file: {error}");
        let segment = &self.open.as_ref().expect("a segment outlasts its writes").segment;
        segment.has_failed.set(true);
        segment.file.recyclable.set(false);
    }

    async fn end_segment(&mut self) {
        self.sync().await;
        if let Some(open) = self.open.take() {
            open.segment.end.set(Some(open.synced));
            self.previous_end = open.synced;
            self.shard.log.spares.borrow_mut().holds_large_rows =
                self.shard.active.borrow().segments[open.index as usize].large_bytes
                    > open.sent / 4;
            self.shard.notify();
        }
    }
}

impl<E: Host> OpenSegment<E> {
    fn mark_synced(&mut self, shard: &Shard<E>) {
        self.synced = self.written;
        // The manifest must never give a size that a power cut could take back.
        let bytes = &self.segment.file.bytes;
        bytes.set(bytes.get().max(self.synced));
        shard.log.syncs.set(shard.log.syncs.get() + 1);
    }
}
