//! A file as readers see it, and as it is on the device.

use std::mem::take;
use std::rc::Rc;

use ringkv_env::{AlignedBuf, BLOCK_BYTES, Durability};

use super::Survival;
use crate::Random;

/// Shared between versions and images. `None` reads as zeros.
type Block = Option<Rc<[u8]>>;

#[derive(Clone, Default)]
struct Contents {
    blocks: Vec<Block>,
    length: usize,
}

#[derive(Clone)]
struct Dirty {
    write_number: u64,
    index: usize,
    block: Block,
}

/// What a sync covers: the state when it began.
#[derive(Clone, Copy)]
pub(super) struct Mark {
    writes: u64,
    length: usize,
}

#[derive(Clone, Default)]
pub(super) struct Inode {
    pub(super) number: u64,
    visible: Contents,
    durable: Contents,
    /// Oldest first.
    dirty: Vec<Dirty>,
    writes: u64,
}

impl Contents {
    fn extend_to(&mut self, length: usize) {
        self.length = self.length.max(length);
    }

    fn get(&self, index: usize) -> Block {
        self.blocks.get(index).cloned().flatten()
    }

    fn set(&mut self, index: usize, block: Block) {
        if self.blocks.len() <= index {
            self.blocks.resize(index + 1, None);
        }
        self.blocks[index] = block;
    }

    fn flip(&mut self, offset: usize, bit: u8) {
        let index = offset / BLOCK_BYTES;
        let mut bytes = self.get(index).map_or_else(|| vec![0; BLOCK_BYTES], |old| old.to_vec());
        bytes[offset % BLOCK_BYTES] ^= 1 << bit;
        self.set(index, Some(bytes.into()));
    }
}

impl Inode {
    /// A file whose bytes are all durable.
    pub(super) fn new(number: u64, bytes: &[u8]) -> Self {
        let mut padded = bytes.to_vec();
        padded.resize(bytes.len().next_multiple_of(BLOCK_BYTES), 0);
        let blocks = padded.chunks(BLOCK_BYTES).map(|block| Some(block.into())).collect();
        let contents = Contents { blocks, length: bytes.len() };
        Self { number, visible: contents.clone(), durable: contents, ..Self::default() }
    }

    pub(super) fn length(&self) -> usize {
        self.visible.length
    }

    pub(super) fn read(&self, offset: usize, length: usize) -> AlignedBuf {
        let length = length.min(self.length().saturating_sub(offset));
        let mut buffer = AlignedBuf::with_capacity(length);
        for index in (offset / BLOCK_BYTES..).take(length.div_ceil(BLOCK_BYTES)) {
            match self.visible.get(index) {
                Some(block) => buffer.extend_from_slice(&block),
                None => buffer.resize(buffer.len() + BLOCK_BYTES),
            }
        }
        buffer.resize(length);
        buffer
    }

    pub(super) fn write_block(&mut self, index: usize, bytes: &[u8], durability: Durability) {
        let (block, end) = (Some(Rc::from(bytes)), (index + 1) * BLOCK_BYTES);
        self.visible.set(index, block.clone());
        self.visible.extend_to(end);
        match durability {
            Durability::Unsynced => {
                self.dirty.push(Dirty { write_number: self.writes, index, block });
                self.writes += 1;
            }
            Durability::Synced => {
                self.dirty.retain(|dirty| dirty.index != index);
                self.durable.set(index, block);
                self.durable.extend_to(end);
            }
        }
    }

    pub(super) fn extend_to(&mut self, length: usize) {
        self.visible.extend_to(length);
    }

    pub(super) fn mark(&self) -> Mark {
        Mark { writes: self.writes, length: self.length() }
    }

    pub(super) fn sync(&mut self, mark: Mark) {
        let covered = self.dirty.partition_point(|dirty| dirty.write_number < mark.writes);
        for dirty in self.dirty.drain(..covered) {
            self.durable.set(dirty.index, dirty.block);
        }
        self.durable.extend_to(mark.length);
    }

    /// Forgets that some blocks are dirty. Readers lose them now, or at the next power cut.
    pub(super) fn fail_sync(&mut self, random: &Random) {
        let (survival, vanish_now) = (Survival::draw(random), random.one_in(2));
        for dirty in take(&mut self.dirty) {
            if survival.spares(random) {
                self.visible.set(dirty.index, dirty.block.clone());
                self.dirty.push(dirty);
            } else if vanish_now {
                self.visible.set(dirty.index, self.durable.get(dirty.index));
            }
        }
    }

    pub(super) fn lose_power(&mut self, random: &Random) {
        let survival = Survival::draw(random);
        if survival.spares(random) {
            self.durable.extend_to(self.visible.length);
        } else if random.one_in(2) {
            self.durable.extend_to(random.within(0..=self.length() / BLOCK_BYTES) * BLOCK_BYTES);
        }
        for dirty in take(&mut self.dirty) {
            if survival.spares(random) {
                self.durable.set(dirty.index, dirty.block);
            }
        }
        self.durable.blocks.truncate(self.durable.length.div_ceil(BLOCK_BYTES));
        self.visible = self.durable.clone();
    }

    pub(super) fn flip_bit(&mut self, offset: usize, bit: u8) {
        assert!(offset < self.length(), "byte {offset} is past the end of the file");
        self.visible.flip(offset, bit);
        self.durable.flip(offset, bit);
        let index = offset / BLOCK_BYTES;
        if let Some(dirty) = self.dirty.iter_mut().rfind(|dirty| dirty.index == index) {
            dirty.block = self.visible.get(index);
        }
    }
}
