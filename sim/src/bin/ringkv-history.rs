//! Works a real cluster until standard input ends, and judges it as the simulator judges its own.
//!
//! `scripts/faults` runs it, does the harm, and closes its input once all is healed.

#![allow(clippy::disallowed_methods, reason = "it faces a real cluster")]

use std::collections::BTreeMap;
use std::error::Error;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{io, thread};

use ringkv_client::blocking::Client;
use ringkv_client::{DEFAULT_TABLE, GetOptions, Level, WriteOptions};
use ringkv_sim::calls::{OPEN_DELETES_PER_KEY_MAX, key_bytes, outcome, value_bytes};
use ringkv_sim::{Action, History, Outcome, check};
use ringkv_sim_world::Random;

const CALLERS: usize = 6;
/// A few keys are in use at a time, and each for so many calls that its history stays checkable.
const HOT_KEYS: usize = 8;
const CALLS_PER_KEY: usize = 100;
const PAUSE_MAX: Duration = Duration::from_millis(4);
const TIMEOUT: Duration = Duration::from_millis(800);
const RECOVERY_MAX: Duration = Duration::from_secs(120);

struct Recorder {
    start: Instant,
    /// With the deletes of each key that are out or ended as unknown.
    state: Mutex<(History, BTreeMap<usize, usize>)>,
}

impl Recorder {
    fn calls(&self) -> usize {
        self.state.lock().unwrap().0.operations().len()
    }

    /// A put gets its value here, and a delete becomes a get if too many are open.
    fn perform(
        &self,
        caller: usize,
        client: &Client,
        key: usize,
        wish: Action,
        level: Level,
    ) -> Outcome {
        let (number, action) = {
            let (history, open_deletes) = &mut *self.state.lock().unwrap();
            let open = open_deletes.entry(key).or_default();
            let action = match wish {
                Action::Put(_) => Action::Put(history.operations().len() as u64),
                Action::Delete if *open >= OPEN_DELETES_PER_KEY_MAX => Action::Get,
                other => other,
            };
            *open += usize::from(action == Action::Delete);
            (history.call(self.start.elapsed(), caller, key, action), action)
        };
        let (name, level) = (key_bytes(key), Some(level));
        let options = WriteOptions { level, ..Default::default() };
        let result = match action {
            Action::Get => client.get_with(name, GetOptions { level, ..Default::default() }),
            Action::Put(value) => client.put_with(name, value_bytes(value), options).map(|_| None),
            Action::Delete => client.delete_with(name, options).map(|_| None),
        };
        let ended = outcome(action, result.as_ref().map(|it| it.as_ref().map(|it| &it.value[..])));
        let (history, open_deletes) = &mut *self.state.lock().unwrap();
        history.finish(self.start.elapsed(), number, ended);
        if action == Action::Delete && ended != Outcome::Unknown {
            *open_deletes.entry(key).or_default() -= 1;
        }
        ended
    }
}

fn replicas_agree(client: &Client, key: &[u8]) -> bool {
    let replicas = client.locate(DEFAULT_TABLE, key).unwrap_or_default();
    let copy = |id| client.get_with(key, GetOptions { replica: Some(id), ..Default::default() });
    let copies: Vec<_> = replicas.iter().map(|replica| copy(replica.id)).collect();
    copies.first().is_some_and(|first| first.is_ok() && copies.iter().all(|copy| copy == first))
}

fn main() -> Result<(), Box<dyn Error>> {
    let addresses = std::env::args().nth(1).ok_or("usage: ringkv-history ADDR[,ADDR]")?;
    let recorder = &Recorder { start: Instant::now(), state: Mutex::default() };
    let is_over = &AtomicBool::new(false);
    let clients: Vec<_> =
        (0..CALLERS).map(|_| Client::connect(&addresses)).collect::<Result<_, _>>()?;
    thread::scope(|scope| {
        for (caller, client) in clients.iter().map(|it| it.with_timeout(TIMEOUT)).enumerate() {
            scope.spawn(move || {
                let random = Random::new(caller as u64);
                while !is_over.load(Relaxed) {
                    let key = recorder.calls() / CALLS_PER_KEY + random.within(0..=HOT_KEYS - 1);
                    let write = if random.one_in(4) { Action::Delete } else { Action::Put(0) };
                    let wish = if random.one_in(2) { write } else { Action::Get };
                    recorder.perform(caller, &client, key, wish, Level::Quorum);
                    thread::sleep(random.duration(Duration::ZERO..=PAUSE_MAX));
                }
            });
        }
        _ = io::copy(&mut io::stdin(), &mut io::sink());
        is_over.store(true, Relaxed);
    });

    let (healed, keys) = (Instant::now(), recorder.calls() / CALLS_PER_KEY + HOT_KEYS);
    let wait_for = |what: &str, holds: &dyn Fn(usize) -> bool| {
        for key in 0..keys {
            while !holds(key) {
                if healed.elapsed() > RECOVERY_MAX {
                    return Err(format!("key {key} {what}"));
                }
                thread::sleep(10 * PAUSE_MAX);
            }
        }
        Ok(healed.elapsed())
    };
    let converged =
        wait_for("differs between replicas", &|key| replicas_agree(&clients[0], &key_bytes(key)))?;
    let read = |key| recorder.perform(0, &clients[0], key, Action::Get, Level::All);
    wait_for("cannot be read at ALL", &|key| read(key) != Outcome::Refused)?;

    let history = &recorder.state.lock().unwrap().0;
    check(history).unwrap_or_else(|violation| panic!("{violation}"));
    let (calls, done) = (history.operations().len(), history.successes());
    println!(
        "{calls} calls on {keys} keys are linearizable, {done} of them done; the replicas agreed {converged:.1?} after the last fault"
    );
    Ok((2 * done > calls).then_some(()).ok_or("too few calls were done")?)
}
