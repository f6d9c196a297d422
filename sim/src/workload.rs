//! Clients that put, get and delete a few hot keys, and write down all that they see.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use ringkv_client::core::{Output, Request, TIMEOUT_DEFAULT};
use ringkv_client::{Error, GetOptions, Level, WriteOptions};
use ringkv_sim_world::World;

use crate::calls::{OPEN_DELETES_PER_KEY_MAX, key_bytes, outcome, value_bytes};
use crate::{Action, Client, History, Outcome, spread};

/// The table that random runs work on.
pub(crate) const TABLE: &str = "data";

/// Few keys make operations meet. Many make rows last until they are flushed and compacted.
const KEY_COUNTS: [usize; 6] = [1, 2, 3, 5, 8, 40];
const PAUSE_MIN: Duration = Duration::from_micros(20);
const TIMEOUT_MIN: Duration = Duration::from_millis(2);
const TIMEOUT_MAX: Duration = Duration::from_secs(1);

pub(crate) struct Workload<'a> {
    world: &'a World,
    keys: usize,
    pause_max: Duration,
    /// With few writes a half-done one stays the newest for long, and with many they collide.
    calls_per_write: usize,
    history: RefCell<History>,
    values: Cell<u64>,
    /// By key: deletes that are out or ended as unknown.
    open_deletes: Vec<Cell<usize>>,
}

impl<'a> Workload<'a> {
    /// It is `slowness` times as slow as usual.
    pub(crate) fn new(world: &'a World, slowness: u32) -> Self {
        let random = world.random();
        let (keys, calls_per_write) = (*random.pick(&KEY_COUNTS), *random.pick(&[2, 2, 4, 12]));
        let pause_max = Duration::from_millis(*random.pick(&[100, 200, 400])) * slowness;
        let (history, values) = Default::default();
        Self {
            world,
            keys,
            pause_max,
            calls_per_write,
            history,
            values,
            open_deletes: vec![Cell::new(0); keys],
        }
    }

    pub(crate) fn into_history(self) -> History {
        self.history.into_inner()
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = Vec<u8>> {
        (0..self.keys).map(key_bytes)
    }

    /// Makes random calls one after another, until `end`.
    pub(crate) async fn run(&self, number: usize, client: &Client, end: Duration) {
        let random = self.world.random();
        while self.world.now() < end {
            let key = random.within(0..=self.keys - 1);
            let may_delete = self.open_deletes[key].get() < OPEN_DELETES_PER_KEY_MAX;
            let action = match random.one_in(self.calls_per_write) {
                true if may_delete && random.one_in(3) => Action::Delete,
                true => self.next_put(),
                false => Action::Get,
            };
            let level = if random.one_in(8) { Level::All } else { Level::Quorum };
            let timeout = spread(random, TIMEOUT_MIN, TIMEOUT_MAX).max(self.pause_max);
            self.perform((number, client), key, action, level, timeout).await;
            self.world.sleep(spread(random, PAUSE_MIN, self.pause_max)).await;
        }
    }

    /// Reads, writes and reads every key at ALL. Each step may be repeated until `deadline`.
    pub(crate) async fn visit_every_key(
        &self,
        client: &Client,
        deadline: Duration,
    ) -> Result<(), Error> {
        for key in 0..self.keys {
            for writes in [false, true, false] {
                let step = || {
                    let action = if writes { self.next_put() } else { Action::Get };
                    self.perform((0, client), key, action, Level::All, TIMEOUT_DEFAULT)
                };
                while let Some(error) = step().await {
                    if self.world.now() > deadline {
                        return Err(error);
                    }
                }
            }
        }
        Ok(())
    }

    fn next_put(&self) -> Action {
        self.values.update(|values| values + 1);
        Action::Put(self.values.get())
    }

    async fn perform(
        &self,
        (number, client): (usize, &Client),
        key_number: usize,
        action: Action,
        level: Level,
        timeout: Duration,
    ) -> Option<Error> {
        let (key, level) = (key_bytes(key_number), Some(level));
        let (key, options) = (&key[..], WriteOptions { table: TABLE, level, ..Default::default() });
        let request = match action {
            Action::Get => Request::Get {
                key,
                options: GetOptions { table: TABLE, level, ..Default::default() },
            },
            Action::Put(value) => Request::Put { key, value: &value_bytes(value), options },
            Action::Delete => Request::Delete { key, options },
        };
        let deletes = usize::from(action == Action::Delete);
        self.open_deletes[key_number].update(|open| open + deletes);
        let call = self.history.borrow_mut().call(self.world.now(), number, key_number, action);
        let result = client.call_within(timeout, request).await;
        let found = result.as_ref().map(|output| match output {
            Output::Found(entry) => Some(&entry.value[..]),
            _ => None,
        });
        let outcome = outcome(action, found);
        self.history.borrow_mut().finish(self.world.now(), call, outcome);
        if outcome != Outcome::Unknown {
            self.open_deletes[key_number].update(|open| open - deletes);
        }
        result.err()
    }
}
