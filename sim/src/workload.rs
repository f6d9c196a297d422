//! Clients that work on a few hot rows of an `lww` table, and write down all that they see.
//!
//! In half of the runs the rows share a partition and carry an index term. A batch then counts as a
//! write of each of its rows, and a scan or a lookup as a read of each row that it could have found.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use ringkv_client::core::{Output, Request, TIMEOUT_DEFAULT};
use ringkv_client::{
    BatchRow, Entry, Error, GetOptions, Level, PageOptions, Range, Rows, WriteOptions,
};
use ringkv_sim_world::World;

use crate::calls::{OPEN_DELETES_PER_KEY_MAX, key_bytes, outcome, term_of, value_bytes};
use crate::{Action, Client, History, Outcome, spread};

/// The table that random runs work on.
pub(crate) const TABLE: &str = "data";
const PARTITION: &[u8] = b"wide";
const INDEX: &str = "term";
/// Few keys make operations meet. Many make rows last until they are flushed and compacted.
const KEY_COUNTS: [usize; 6] = [1, 2, 3, 5, 8, 40];
const PAUSE_MIN: Duration = Duration::from_micros(20);
const TIMEOUT_MIN: Duration = Duration::from_millis(2);
const TIMEOUT_MAX: Duration = Duration::from_secs(1);

pub(crate) struct Workload<'a> {
    world: &'a World,
    keys: usize,
    is_ledger: bool,
    pause_max: Duration,
    /// With few writes a half-done one stays the newest for long, and with many they collide.
    calls_per_write: usize,
    history: RefCell<History>,
    values: Cell<u64>,
    /// By key: deletes that are out or ended as unknown.
    open_deletes: Vec<Cell<usize>>,
}

#[derive(Clone, Copy)]
struct Caller<'a> {
    number: usize,
    client: &'a Client,
    level: Option<Level>,
    timeout: Duration,
}

impl<'a> Workload<'a> {
    /// It is `slowness` times as slow as usual.
    pub(crate) fn new(world: &'a World, slowness: u32) -> Self {
        let random = world.random();
        let (keys, calls_per_write) = (*random.pick(&KEY_COUNTS), *random.pick(&[2, 2, 4, 12]));
        let pause_max = Duration::from_millis(*random.pick(&[100, 200, 400])) * slowness;
        let (history, values) = Default::default();
        let (is_ledger, open_deletes) = (random.one_in(2), vec![Cell::new(0); keys]);
        Self { world, keys, is_ledger, pause_max, calls_per_write, history, values, open_deletes }
    }

    pub(crate) fn into_history(self) -> History {
        self.history.into_inner()
    }

    /// The partition key and sort key of each row.
    pub(crate) fn addresses(&self) -> impl Iterator<Item = (Vec<u8>, Vec<u8>)> {
        (0..self.keys).map(|key| self.address(key))
    }

    fn address(&self, key: usize) -> (Vec<u8>, Vec<u8>) {
        if self.is_ledger {
            (PARTITION.into(), key_bytes(key))
        } else {
            (key_bytes(key), Vec::new())
        }
    }

    /// Makes random calls one after another, until `end`.
    pub(crate) async fn run(&self, number: usize, client: &Client, end: Duration) {
        let random = self.world.random();
        while self.world.now() < end {
            let level = Some(if random.one_in(8) { Level::All } else { Level::Quorum });
            let timeout = spread(random, TIMEOUT_MIN, TIMEOUT_MAX).max(self.pause_max);
            let (caller, key) =
                (Caller { number, client, level, timeout }, random.within(0..=self.keys - 1));
            let is_wide = self.is_ledger && random.one_in(3);
            _ = match (random.one_in(self.calls_per_write), is_wide) {
                (true, true) => self.write(caller, &Vec::from_iter((key..self.keys).take(3))).await,
                (true, false) => self.write(caller, &[key]).await,
                (false, true) => self.list(caller, key).await,
                (false, false) => self.get(caller, key).await,
            };
            self.world.sleep(spread(random, PAUSE_MIN, self.pause_max)).await;
        }
    }

    /// Reads, writes and reads every key at ALL. Each step may be repeated until `deadline`.
    pub(crate) async fn visit_every_key(
        &self,
        client: &Client,
        deadline: Duration,
    ) -> Result<(), Error> {
        let caller =
            Caller { number: 0, client, level: Some(Level::All), timeout: TIMEOUT_DEFAULT };
        for (key, step) in (0..self.keys).flat_map(|key| (0..4).map(move |step| (key, step))) {
            let attempt = async || match step {
                0 if self.is_ledger && key < 6 => self.list(caller, key).await,
                0 => Ok(()),
                2 => self.write(caller, &[key]).await,
                _ => self.get(caller, key).await,
            };
            while let Err(error) = attempt().await {
                if self.world.now() > deadline {
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    fn begin(&self, caller: Caller<'_>, key: usize, action: Action) -> usize {
        self.history.borrow_mut().call(self.world.now(), caller.number, key, action)
    }

    fn finish(&self, call: usize, outcome: Outcome) {
        self.history.borrow_mut().finish(self.world.now(), call, outcome);
    }

    async fn get(&self, caller: Caller<'_>, number: usize) -> Result<(), Error> {
        let ((key, sort), call) = (self.address(number), self.begin(caller, number, Action::Get));
        let options =
            GetOptions { table: TABLE, sort: &sort, level: caller.level, ..Default::default() };
        let result =
            caller.client.call_within(caller.timeout, Request::Get { key: &key, options }).await;
        let result = result.map(Output::into_entry);
        self.finish(
            call,
            outcome(Action::Get, result.as_ref().map(|it| it.as_ref().map(|it| &it.value[..]))),
        );
        result.map(drop)
    }

    async fn write(&self, caller: Caller<'_>, keys: &[usize]) -> Result<(), Error> {
        let draw = |&key: &usize| {
            if self.open_deletes[key].get() < OPEN_DELETES_PER_KEY_MAX
                && self.world.random().one_in(3)
            {
                self.open_deletes[key].update(|open| open + 1);
                return (Action::Delete, None, [0]);
            }
            let value = self.values.replace(self.values.get() + 1);
            (Action::Put(value), Some(value_bytes(value)), [term_of(value) as u8])
        };
        let (writes, addresses) = (
            Vec::from_iter(keys.iter().map(draw)),
            Vec::from_iter(keys.iter().map(|&key| self.address(key))),
        );
        let terms: Vec<_> = writes
            .iter()
            .map(|(_, value, term)| {
                (self.is_ledger && value.is_some()).then_some((INDEX, &term[..]))
            })
            .collect();
        let row = |at: usize| BatchRow {
            sort: &addresses[at].1,
            value: writes[at].1.as_deref(),
            index: terms[at].as_slice(),
        };
        let (key, rows) = (&addresses[0].0, Vec::from_iter((0..keys.len()).map(row)));
        let options = WriteOptions { table: TABLE, level: caller.level, ..Default::default() };
        let request = match rows[..] {
            [BatchRow { sort, value: Some(value), index }] => {
                Request::Put { key, value, options: WriteOptions { sort, index, ..options } }
            }
            [BatchRow { sort, .. }] => {
                Request::Delete { key, options: WriteOptions { sort, ..options } }
            }
            _ => Request::Batch { key, rows: &rows, options },
        };

        let calls: Vec<_> = keys
            .iter()
            .zip(&writes)
            .map(|(&key, write)| self.begin(caller, key, write.0))
            .collect();
        let result = caller.client.call_within(caller.timeout, request).await;
        for ((&key, (action, ..)), call) in keys.iter().zip(&writes).zip(calls) {
            let outcome = outcome(*action, result.as_ref().map(|_| None));
            self.finish(call, outcome);
            if *action == Action::Delete && outcome != Outcome::Unknown {
                self.open_deletes[key].update(|open| open - 1);
            }
        }
        result.map(drop)
    }

    /// A lookup, or a scan to one side of `key`, in small pages.
    async fn list(&self, caller: Caller<'_>, key: usize) -> Result<(), Error> {
        let (random, bound) = (self.world.random(), key_bytes(key));
        let (term, reverse) = (random.one_in(2).then(|| term_of(key as u64)), random.one_in(2));
        let range = *random.pick(&[
            Range { from: &bound, to: None, reverse },
            Range { from: &[], to: Some(&bound), reverse },
        ]);
        let term_bytes = [term.unwrap_or_default() as u8];
        let rows = if term.is_some() {
            Rows::Term { name: INDEX, term: &term_bytes }
        } else {
            Rows::Partition { key: PARTITION, range }
        };
        let is_covered = |sort: &[u8]| {
            term.is_some() || range.from <= sort && range.to.is_none_or(|to| sort < to)
        };
        let covered = (0..self.keys).filter(|&key| is_covered(&key_bytes(key)));
        let calls: Vec<_> =
            covered.map(|key| (key_bytes(key), self.begin(caller, key, Action::Get))).collect();

        let options = PageOptions {
            table: TABLE,
            level: caller.level,
            limit: *random.pick(&[2, 7, 100]),
            cursor: None,
        };
        let result = caller.client.list(caller.timeout, rows, options).await;
        for (sort, call) in &calls {
            let found =
                result.as_ref().map(|entries| entries.iter().find(|entry| entry.sort() == sort));
            self.finish(
                *call,
                match (term, outcome(Action::Get, found.map(|it| it.map(|it| &it.value[..])))) {
                    (Some(term), Outcome::Read(None)) => Outcome::Unmatched(term),
                    (Some(term), Outcome::Read(Some(value))) if term_of(value) != term => {
                        panic!("{value} does not match")
                    }
                    (_, outcome) => outcome,
                },
            );
        }
        let entries = result?;
        let mut sorts: Vec<_> = entries.iter().map(Entry::sort).collect();
        match (term, reverse) {
            (Some(_), _) => sorts.sort_unstable(),
            (None, true) => sorts.reverse(),
            (None, false) => {}
        }
        assert!(
            sorts.is_sorted_by(|a, b| a < b) && sorts.iter().all(|sort| is_covered(sort)),
            "{sorts:?}"
        );
        Ok(())
    }
}
