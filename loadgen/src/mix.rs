//! The requests of each workload's timed run.

use std::collections::VecDeque;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rand_distr::Zipf;

use crate::layout::STATEMENT_ROWS;
use crate::options::{Distribution, KEYS_MAX, Options, Workload};
use crate::value::Key;

const ZIPF_EXPONENT: f64 = 0.99;
/// A prime above any number of keys, so multiplying by it permutes them. Hot keys would otherwise
/// be neighbours, and share blocks in a store that sorts by key.
const ZIPF_SCATTER: u64 = 2_654_435_761;
const _: () = assert!(ZIPF_SCATTER > KEYS_MAX);
const SCAN_ROWS_MAX: u32 = 100;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Request {
    Read(Key),
    Scan { key: u64, rows: u32 },
    Write(u64),
}

pub(crate) struct Mix {
    workload: Workload,
    random: SmallRng,
    keys: u64,
    zipf: Option<Zipf<f64>>,
    reads: f64,
    read_key: fn(u64) -> Key,
    /// They go to one key after another, and start again once they have used as many as there are.
    inserts: u64,
    /// Keys that have been read and are now to be written.
    to_modify: VecDeque<u64>,
}

impl Mix {
    pub(crate) fn new(options: &Options) -> Self {
        let zipf = || Zipf::new(options.keys as f64, ZIPF_EXPONENT).expect("there is a key");
        Self {
            workload: options.workload,
            random: SmallRng::seed_from_u64(options.seed),
            keys: options.keys,
            zipf: matches!(options.distribution, Distribution::Zipf).then(zipf),
            reads: options.reads,
            read_key: if options.absent { Key::Absent } else { Key::Stored },
            inserts: 0,
            to_modify: VecDeque::new(),
        }
    }

    pub(crate) fn next_request(&mut self) -> Request {
        if let Some(key) = self.to_modify.pop_front() {
            return Request::Write(key);
        }
        let (rank, key) = match self.zipf.map(|zipf| self.random.sample(zipf) as u64) {
            Some(rank) => (rank, rank * ZIPF_SCATTER % self.keys),
            None => {
                let key = self.random.random_range(0..self.keys);
                (key + 1, key)
            }
        };
        let inserted = self.inserts % self.keys;
        match (self.workload, self.random.random::<f64>() < self.reads) {
            (Workload::Ledger, true) => Request::Scan { key, rows: STATEMENT_ROWS },
            (Workload::YcsbE, true) => {
                Request::Scan { key, rows: self.random.random_range(1..=SCAN_ROWS_MAX) }
            }
            (Workload::YcsbD, true) => Request::Read((self.read_key)(self.keys + inserted - rank)),
            (_, true) => Request::Read((self.read_key)(key)),
            (Workload::Ledger | Workload::YcsbD | Workload::YcsbE, false) => {
                self.inserts += 1;
                Request::Write(
                    inserted + if self.workload == Workload::Ledger { 0 } else { self.keys },
                )
            }
            (_, false) => Request::Write(key),
        }
    }

    pub(crate) fn note_read(&mut self, key: u64) {
        if self.workload == Workload::YcsbF && self.random.random() {
            self.to_modify.push_back(key);
        }
    }
}
