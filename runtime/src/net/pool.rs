//! Byte buffers shared by a core's sockets, so that an idle connection holds none and a busy one
//! gets memory that is still in the CPU's cache.

use std::cell::{Cell, RefCell};

const POOLED_BYTES_MAX: usize = 8 << 20;
const POOLED_BUFFERS_MAX: usize = 512;

#[derive(Default)]
pub(super) struct Pool {
    buffers: RefCell<Vec<Vec<u8>>>,
    bytes: Cell<usize>,
}

impl Pool {
    /// Gives `buffer` pooled memory if it has none.
    #[inline]
    pub(super) fn lend(&self, buffer: &mut Vec<u8>) {
        if buffer.capacity() == 0
            && let Some(pooled) = self.buffers.borrow_mut().pop()
        {
            self.bytes.set(self.bytes.get() - pooled.capacity());
            *buffer = pooled;
        }
    }

    /// Empties `buffer` and takes its memory away.
    #[inline]
    pub(super) fn reclaim(&self, buffer: &mut Vec<u8>) {
        let mut buffer = std::mem::take(buffer);
        let mut buffers = self.buffers.borrow_mut();
        let bytes = self.bytes.get() + buffer.capacity();
        if buffer.capacity() > 0 && bytes <= POOLED_BYTES_MAX && buffers.len() < POOLED_BUFFERS_MAX
        {
            buffer.clear();
            buffers.push(buffer);
            self.bytes.set(bytes);
        }
    }
}
