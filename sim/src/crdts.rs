//! Clients that update one counter, one set and one cart, and what those must hold as a result.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::time::Duration;

use ringkv_client::core::Request;
use ringkv_client::{
    Change, Conflicts, Entry, Error, ErrorKind, GetOptions, TableSpec, WriteOptions,
};
use ringkv_sim_world::World;

use crate::{Client, spread};

pub(crate) const TABLES: [(&str, Conflicts); 3] =
    [("counter", Conflicts::Counter), ("set", Conflicts::Set), ("cart", Conflicts::Siblings)];
pub(crate) const KEY: &[u8] = b"k";
const TIMEOUT: Duration = Duration::from_millis(500);
/// Each increment is a bit of its own, so that one counted twice cannot make up for one lost.
const INCREMENTS_MAX: u32 = 62;

/// The numbers that a row must and may hold.
#[derive(Clone, Default)]
struct Bounds {
    must: BTreeSet<u32>,
    may: BTreeSet<u32>,
    /// Those that somebody has set out to remove.
    doomed: BTreeSet<u32>,
    next: u32,
}

pub(crate) struct Crdts<'a> {
    world: &'a World,
    bounds: [RefCell<Bounds>; 3],
    violation: RefCell<Option<String>>,
}

fn numbers(table: usize, entry: Option<&Entry>) -> BTreeSet<u32> {
    let Some(entry) = entry else { return BTreeSet::new() };
    let decode =
        |bytes: &[u8]| Vec::from_iter(bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes));
    match TABLES[table].1 {
        Conflicts::Counter => {
            (0..127).filter(|bit| entry.count().expect("a counter") >> bit & 1 == 1).collect()
        }
        Conflicts::Set => {
            entry.members().expect("a set").iter().flat_map(|it| decode(it)).collect()
        }
        _ => entry.siblings().iter().flat_map(|it| decode(it)).collect(),
    }
}

impl<'a> Crdts<'a> {
    pub(crate) async fn create(world: &'a World, client: &Client, grace: Duration) -> Self {
        for (name, conflicts) in TABLES {
            let spec = TableSpec { conflicts, grace, ..TableSpec::new(name) };
            client.call(Request::CreateTable(&spec)).await.expect("a table can be created");
        }
        Self { world, bounds: Default::default(), violation: RefCell::default() }
    }

    pub(crate) async fn run(&self, client: &Client, pause_max: Duration, end: Duration) {
        let random = self.world.random();
        while self.world.now() < end {
            let table = random.within(0..=TABLES.len() - 1);
            _ = match random.within(0..=9) {
                0 => self.remove(client, table).await,
                1..4 => self.read(client, table).await.map(drop),
                _ => self.add(client, table).await,
            };
            self.world.sleep(spread(random, Duration::from_micros(20), pause_max)).await;
        }
    }

    /// Reads each row once more, and gives the first thing that any read found wrong.
    pub(crate) async fn verdict(&self, client: &Client) -> Result<(), String> {
        for table in 0..TABLES.len() {
            self.read(client, table).await.map_err(|error| error.to_string())?;
        }
        self.violation.borrow().clone().map_or(Ok(()), Err)
    }

    async fn read(&self, client: &Client, table: usize) -> Result<Option<Entry>, Error> {
        let (before, options) = (
            self.bounds[table].borrow().clone(),
            GetOptions { table: TABLES[table].0, ..Default::default() },
        );
        let entry =
            client.call_within(TIMEOUT, Request::Get { key: KEY, options }).await?.into_entry();
        let (held, after) = (numbers(table, entry.as_ref()), self.bounds[table].borrow());
        let lost = before.must.intersection(&after.must).find(|it| !held.contains(it));
        let extra = held
            .iter()
            .find(|&it| !(before.may.contains(it) || (before.next..after.next).contains(it)));
        if lost.or(extra).is_some() {
            let (name, now) = (TABLES[table].0, self.world.now());
            self.violation
                .borrow_mut()
                .get_or_insert(format!("at {now:?} the {name} lacked {lost:?} and had {extra:?}"));
        }
        Ok(entry)
    }

    async fn add(&self, client: &Client, table: usize) -> Result<(), Error> {
        let (name, conflicts) = TABLES[table];
        let is_merge = conflicts == Conflicts::Siblings && !self.world.random().one_in(4);
        let read = if is_merge { self.read(client, table).await? } else { None };
        let (bounds, context) = (&self.bounds[table], read.as_ref().and_then(Entry::context));
        let number = bounds.borrow().next;
        if conflicts == Conflicts::Counter && number == INCREMENTS_MAX {
            return Ok(());
        }
        bounds.borrow_mut().next += 1;
        bounds.borrow_mut().may.insert(number);

        let value = &Vec::from_iter(
            numbers(table, read.as_ref()).into_iter().chain([number]).flat_map(u32::to_le_bytes),
        );
        let change = &match conflicts {
            Conflicts::Counter => Change::Increment(1 << number),
            _ => Change::Members { add: vec![value.clone()], remove: Vec::new() },
        };
        let options = WriteOptions { table: name, context: context.as_ref(), ..Default::default() };
        let request = match conflicts {
            Conflicts::Siblings => Request::Put { key: KEY, value, options },
            _ => Request::Update { key: KEY, change, options },
        };
        let result = client.call_within(TIMEOUT, request).await;
        let mut bounds = bounds.borrow_mut();
        match result.as_ref().map_err(Error::kind) {
            Ok(_) if !bounds.doomed.contains(&number) => _ = bounds.must.insert(number),
            Ok(_) | Err(ErrorKind::Unknown) => {}
            Err(ErrorKind::Refused) => _ = bounds.may.remove(&number),
            Err(_) => panic!("{result:?}"),
        }
        result.map(drop)
    }

    /// Removes what a read saw: all of it, or one member of the set.
    async fn remove(&self, client: &Client, table: usize) -> Result<(), Error> {
        // A cart's items are copied from sibling to sibling, so a delete does not bound them.
        let (name, conflicts) = TABLES[table];
        let read = self.read(client, table).await?.filter(|_| conflicts != Conflicts::Siblings);
        let (mut doomed, context) =
            (numbers(table, read.as_ref()), read.and_then(|it| it.context()));
        let Some(&first) = doomed.first() else { return Ok(()) };
        let options = WriteOptions { table: name, context: context.as_ref(), ..Default::default() };
        let change = &Change::Members { add: Vec::new(), remove: vec![first.to_le_bytes().into()] };
        let mut request = Request::Delete { key: KEY, options };
        if conflicts == Conflicts::Set && !self.world.random().one_in(3) {
            (request, doomed) = (
                Request::Update {
                    key: KEY,
                    change,
                    options: WriteOptions { context: None, ..options },
                },
                [first].into(),
            );
        }
        self.bounds[table].borrow_mut().must.retain(|number| !doomed.contains(number));
        self.bounds[table].borrow_mut().doomed.extend(&doomed);
        client.call_within(TIMEOUT, request).await?;
        self.bounds[table].borrow_mut().may.retain(|number| !doomed.contains(number));
        Ok(())
    }
}
