//! When the memory that a node frees goes back to the kernel.
//!
//! By default each memtable would go back after its flush, and the next one be faulted in again, a
//! huge page at a time, in the way of requests. So freed memory is kept. But its pieces may be too
//! small to use again, as when rows grow, so it is given back when the node nears `--memory`.
//! If that is not enough, the engines are told, and repack their caches.

#![allow(unsafe_code, reason = "the allocator's controls have only a C interface")]

use std::ffi::c_long;
use std::ptr::null_mut;
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use libmimalloc_sys::{
    mi_arenas_purge, mi_option_arena_purge_immediate_size, mi_option_arena_purge_min_size,
    mi_option_purge_delay, mi_option_set, mi_process_info,
};
use ringkv_server::Config;

/// The share of `--memory` from which freed memory goes back.
const NEAR_PERCENT: usize = 90;
/// About the rate at which the kernel can hand new memory to one shard.
const SHARD_GROWTH_BYTES_PER_SECOND: f64 = 2e9;
const PAUSE_MIN: Duration = Duration::from_millis(10);
/// Less than a huge page, which the allocator would otherwise give back only whole.
const PIECE_KIB_MIN: c_long = 64;

/// To be called before any other thread is started.
pub(crate) fn keep_within(memory_bytes: usize, config: &Config) {
    // SAFETY: they have no preconditions while this is the only thread.
    unsafe {
        // With no purging at all, which is -1, the allocator would not note what has been freed.
        mi_option_set(mi_option_purge_delay, c_long::MAX);
        mi_option_set(mi_option_arena_purge_immediate_size, c_long::MAX);
        // What was freed before now has set a time for a purge, which would take all else with it.
        mi_arenas_purge();
        mi_option_set(mi_option_arena_purge_min_size, PIECE_KIB_MIN);
    }
    let growth = SHARD_GROWTH_BYTES_PER_SECOND * f64::from(config.shards);
    let is_short = config.engine.is_memory_short.clone();
    let room_bytes = move || (memory_bytes / 100 * NEAR_PERCENT).saturating_sub(resident_bytes());
    std::thread::spawn(move || {
        loop {
            let mut room = room_bytes();
            if room == 0 {
                give_back();
                room = room_bytes();
            }
            is_short.store(room == 0, Relaxed);
            std::thread::sleep(Duration::from_secs_f64(room as f64 / growth).max(PAUSE_MIN));
        }
    });
}

fn give_back() {
    static FIRST: Once = Once::new();
    // Otherwise the kernel would fill the gaps again in time, to make new huge pages of them.
    FIRST.call_once(|| _ = rustix::thread::disable_transparent_huge_pages(true));
    // SAFETY: any thread may call it. It claims each free range before it gives it back.
    unsafe { mi_arenas_purge() };
}

fn resident_bytes() -> usize {
    let (mut resident, skip) = (0, null_mut());
    // SAFETY: it writes one number through each pointer that is not null.
    unsafe { mi_process_info(skip, skip, skip, &raw mut resident, skip, skip, skip, skip) };
    resident
}
