//! A growable byte buffer whose start suits direct I/O.

#![allow(unsafe_code, reason = "views blocks as bytes without zeroing them first")]

use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};
use std::{fmt, ptr, slice};

/// The unit of direct I/O. It suits drives with 512-byte and with 4 KiB sectors.
pub const BLOCK_BYTES: usize = 4096;

#[repr(C, align(4096))]
struct Block([u8; BLOCK_BYTES]);

#[derive(Default)]
pub struct AlignedBuf {
    blocks: Box<[MaybeUninit<Block>]>,
    /// The first `length` bytes of `blocks` are initialised.
    length: usize,
}

impl AlignedBuf {
    pub fn with_capacity(bytes: usize) -> Self {
        Self { blocks: Box::new_uninit_slice(bytes.div_ceil(BLOCK_BYTES)), length: 0 }
    }

    pub fn capacity(&self) -> usize {
        self.blocks.len() * BLOCK_BYTES
    }

    pub fn reserve(&mut self, additional: usize) {
        let needed = self.length.checked_add(additional).expect("buffer length overflow");
        if needed > self.capacity() {
            let mut grown = Self::with_capacity(needed.max(2 * self.capacity()));
            grown.extend_from_slice(self);
            *self = grown;
        }
    }

    #[inline]
    pub fn extend_from_slice(&mut self, bytes: &[u8]) {
        self.reserve(bytes.len());
        // SAFETY: the room was just reserved, and `&mut self` rules out an overlap.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.spare_mut_ptr(), bytes.len()) };
        self.length += bytes.len();
    }

    /// Truncates, or extends with zeros.
    pub fn resize(&mut self, length: usize) {
        if let Some(additional) = length.checked_sub(self.length) {
            self.reserve(additional);
            // SAFETY: the room was just reserved.
            unsafe { ptr::write_bytes(self.spare_mut_ptr(), 0, additional) };
        }
        self.length = length;
    }

    /// Extends with zeros to a whole number of blocks.
    pub fn pad_to_block(&mut self) {
        self.resize(self.length.next_multiple_of(BLOCK_BYTES));
    }

    pub fn clear(&mut self) {
        self.length = 0;
    }

    /// Where the next appended byte goes.
    pub fn spare_mut_ptr(&mut self) -> *mut u8 {
        self.blocks.as_mut_ptr().cast::<u8>().wrapping_add(self.length)
    }

    /// Counts `bytes` more as part of the buffer.
    ///
    /// # Safety
    /// That many bytes must have been written at [`Self::spare_mut_ptr`].
    pub unsafe fn advance(&mut self, bytes: usize) {
        assert!(bytes <= self.capacity() - self.length);
        self.length += bytes;
    }
}

impl Deref for AlignedBuf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the first `length` bytes are allocated and initialised.
        unsafe { slice::from_raw_parts(self.blocks.as_ptr().cast(), self.length) }
    }
}

impl DerefMut for AlignedBuf {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the first `length` bytes are allocated and initialised.
        unsafe { slice::from_raw_parts_mut(self.blocks.as_mut_ptr().cast(), self.length) }
    }
}

impl AsRef<[u8]> for AlignedBuf {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for AlignedBuf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AlignedBuf({} bytes)", self.length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn growing_keeps_contents_and_alignment() {
        let mut buffer = AlignedBuf::default();
        let mut model = Vec::new();
        for step in 0..40_u8 {
            let bytes = vec![step; usize::from(step) * 37];
            buffer.extend_from_slice(&bytes);
            model.extend_from_slice(&bytes);
            assert_eq!(buffer.as_ptr() as usize % BLOCK_BYTES, 0);
        }
        buffer.pad_to_block();
        model.resize(model.len().next_multiple_of(BLOCK_BYTES), 0);
        assert_eq!(*buffer, *model);
    }
}
