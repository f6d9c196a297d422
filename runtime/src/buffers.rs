//! The buffers that the kernel picks from when bytes arrive on any of a core's sockets.
//!
//! Each is copied out and given back as soon as its completion is seen, so a slow connection can
//! never starve the others of buffers.

#![allow(unsafe_code, reason = "the kernel reads the ring and writes the buffers")]

use std::cell::Cell;
use std::io;
use std::sync::atomic::{AtomicU16, Ordering};

use io_uring::types::BufRingEntry;

use crate::ring::Ring;

pub(crate) const GROUP: u16 = 0;
const COUNT: u16 = 256;
/// One cache line past a power of two, so that short messages do not share one cache set.
const BYTES: usize = (16 << 10) + 64;

/// The kernel wants the entries at the start of a page, and a page may be this large.
#[repr(align(65536))]
struct Page(#[expect(dead_code, reason = "it is used through a pointer")] [u8; 1 << 16]);

/// Its memory is never freed, since the kernel may write to it for a while after the ring closes.
pub(crate) struct ReceiveBuffers {
    entries: *mut BufRingEntry,
    memory: *mut u8,
    tail: Cell<u16>,
}

impl ReceiveBuffers {
    pub(crate) fn register(ring: &Ring) -> io::Result<Self> {
        const { assert!(COUNT as usize * size_of::<BufRingEntry>() <= size_of::<Page>()) };
        let entries = Box::into_raw(Box::<Page>::new_zeroed()).cast::<BufRingEntry>();
        let memory = Box::leak(Box::<[u8]>::new_uninit_slice(usize::from(COUNT) * BYTES));

        ring.with_submitter(|submitter| {
            // SAFETY: `entries` is page-aligned, zeroed, `COUNT` entries long and never freed.
            unsafe { submitter.register_buf_ring_with_flags(entries as u64, COUNT, GROUP, 0) }
        })?;
        let buffers = Self { entries, memory: memory.as_mut_ptr().cast(), tail: Cell::new(0) };
        (0..COUNT).for_each(|id| buffers.offer(id));
        Ok(buffers)
    }

    /// Appends what a completion delivered to `into`, and gives the buffer back to the kernel.
    ///
    /// # Safety
    /// `id` and `length` must come from one completion, and be used once.
    pub(crate) unsafe fn consume(&self, id: u16, length: usize, into: &mut Vec<u8>) {
        assert!(id < COUNT && length <= BYTES);
        // SAFETY: the kernel wrote these bytes, and leaves the buffer alone until it is offered.
        into.extend_from_slice(unsafe { std::slice::from_raw_parts(self.start_of(id), length) });
        self.offer(id);
    }

    fn start_of(&self, id: u16) -> *mut u8 {
        self.memory.wrapping_add(usize::from(id) * BYTES)
    }

    fn offer(&self, id: u16) {
        let tail = self.tail.get();
        // SAFETY: the index is in bounds, and the kernel does not read an entry past the tail.
        let entry = unsafe { &mut *self.entries.add(usize::from(tail % COUNT)) };
        entry.set_addr(self.start_of(id) as u64);
        entry.set_len(BYTES as u32);
        entry.set_bid(id);

        self.tail.set(tail.wrapping_add(1));
        // SAFETY: the shared tail is an aligned u16 inside the first entry, which is never freed.
        let shared = unsafe { AtomicU16::from_ptr(BufRingEntry::tail(self.entries).cast_mut()) };
        shared.store(self.tail.get(), Ordering::Release);
    }
}
