//! The partitions that a shard is asked for most, from a sample of its requests.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use ringkv_wire::vitals::{HotKey, KEY_BYTES_SHOWN};
use ringkv_wire::{KeyRef, TableId, Token};
use xxhash_rust::xxh3::xxh3_64;

/// Any key with more than one part in so many of the samples is found.
const CANDIDATES_MAX: usize = 64;
const REPORTED_MAX: usize = 5;
const WINDOW: Duration = Duration::from_secs(5);
/// After so many requests in a window, the mean gap between samples grows by one.
const REQUESTS_PER_GAP: u64 = 256;
const GAP_MAX: u64 = 256;

#[derive(Default)]
pub(super) struct HotKeys {
    /// The requests that pass before the next sample.
    skips: Cell<u64>,
    /// This window and the last.
    windows: RefCell<[Window; 2]>,
}

/// The summary of Misra and Gries, with each sample weighing as much as the gap after it.
#[derive(Default)]
struct Window {
    start: Duration,
    requests: u64,
    candidates: Vec<Candidate>,
}

#[derive(Clone)]
struct Candidate {
    id: (TableId, Token),
    key: Vec<u8>,
    requests: u64,
}

impl Window {
    fn count(&mut self, id: (TableId, Token), key: &[u8], requests: u64) {
        if let Some(known) = self.candidates.iter_mut().find(|it| it.id == id) {
            known.requests += requests;
            return;
        }
        self.candidates.push(Candidate {
            id,
            key: key[..key.len().min(KEY_BYTES_SHOWN)].into(),
            requests,
        });
        if self.candidates.len() > CANDIDATES_MAX {
            let least = self.candidates.iter().map(|it| it.requests).fold(requests, u64::min);
            self.candidates.iter_mut().for_each(|it| it.requests -= least);
            self.candidates.retain(|it| it.requests > 0);
        }
    }
}

impl HotKeys {
    #[inline]
    pub(super) fn note(&self, key: KeyRef<'_>) {
        match self.skips.get() {
            0 => self.sample(key),
            skips => self.skips.set(skips - 1),
        }
    }

    /// Gaps vary, so that keys that come in a cycle are all seen.
    #[cold]
    fn sample(&self, key: KeyRef<'_>) {
        let [window, last] = &mut *self.windows.borrow_mut();
        let mean = (window.requests.max(last.requests) / REQUESTS_PER_GAP).min(GAP_MAX);
        self.skips.set(xxh3_64(&window.requests.to_le_bytes()) % (2 * mean + 1));
        window.requests += self.skips.get() + 1;
        window.count((key.table(), key.token()), key.partition(), self.skips.get() + 1);
    }

    pub(super) fn age(&self, now: Duration) {
        let [window, last] = &mut *self.windows.borrow_mut();
        if now >= window.start + WINDOW {
            *last = std::mem::replace(window, Window { start: now, ..Window::default() });
        }
    }

    pub(super) fn hottest(&self, now: Duration) -> Vec<HotKey> {
        let ([window, last], mut both) = (&*self.windows.borrow(), Window::default());
        for it in window.candidates.iter().chain(&last.candidates) {
            both.count(it.id, &it.key, it.requests);
        }
        both.candidates.sort_by_key(|it| std::cmp::Reverse(it.requests));
        let start = if last.requests == 0 { window.start } else { last.start };
        let (of_requests, during) = (window.requests + last.requests, now - start);
        let hot = |Candidate { id, key, requests }| HotKey {
            table: id.0,
            key,
            requests,
            of_requests,
            during,
        };
        both.candidates.into_iter().take(REPORTED_MAX).map(hot).collect()
    }
}
