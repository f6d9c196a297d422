//! Making a table's rows what imported records say.
//!
//! A row of siblings, a counter or a set is read first and then changed by the difference. So it is
//! never missing in between, and storing a record again changes nothing.

use std::collections::BTreeSet;

use ringkv_client::State;
use ringkv_client::blocking::Client;
use ringkv_client::core::Request;
use ringkv_client::json::{self, Record};
use ringkv_client::limits::STATE_BYTES_MAX;
use ringkv_client::{Change, Conflicts, Entry, Error, GetOptions, WriteOptions};

use super::run_wave;
use crate::arguments::Place;
use crate::writes::terms_of;

/// Each may be 2 MiB.
const ROWS_READ_AT_ONCE: usize = 256;
/// That takes 128 increments.
const COUNT_MAX: u128 = 1 << 70;

/// What a record's value means in its table.
pub(super) enum Content {
    Values,
    Count(i128),
    Members(BTreeSet<Vec<u8>>),
}

impl Content {
    /// The error is why such a table cannot take the record.
    pub(super) fn of(record: &Record, conflicts: Conflicts) -> Result<Self, String> {
        let (value, expiry) = record.values.first().ok_or("it has no value")?;
        let refuse = |what| Err(format!("it has {what}, and this is a {conflicts} table"));
        match conflicts {
            _ if record.values.len() > 1 && conflicts != Conflicts::Siblings => refuse("siblings"),
            Conflicts::Lww => Ok(Self::Values),
            _ if !record.terms.is_empty() => refuse("index terms"),
            Conflicts::Siblings => fit(record.values.iter().map(|it| &it.0)).map(|()| Self::Values),
            _ if expiry.is_some() => refuse("an expiry"),
            Conflicts::Counter => {
                let count = String::from_utf8_lossy(value).parse::<i128>().ok();
                let count = count.filter(|count| count.unsigned_abs() <= COUNT_MAX);
                Ok(Self::Count(count.ok_or("a counter's value is a whole number up to 2^70")?))
            }
            Conflicts::Set => {
                let list =
                    serde_json::from_slice(value).map_err(|_| "a set's value is a JSON array")?;
                let members = BTreeSet::from_iter(json::members(list)?);
                fit(members.iter()).map(|()| Self::Members(members))
            }
        }
    }

    /// The writes that take a row from `held` to this, in order. `Change::Row` puts the next value.
    fn steps(&self, record: &Record, held: Option<&Entry>) -> Vec<Change> {
        match self {
            Self::Values => vec![Change::Row; record.values.len()],
            Self::Count(count) => {
                let (mut left, mut steps) =
                    (count - held.and_then(Entry::count).unwrap_or(0), Vec::new());
                while left != 0 || steps.is_empty() && held.is_none() {
                    let delta = left.clamp(i64::MIN.into(), i64::MAX.into());
                    steps.push(Change::Increment(delta as i64));
                    left -= delta;
                }
                steps
            }
            Self::Members(members) => {
                let held = held.and_then(Entry::members).unwrap_or_default();
                let held = BTreeSet::from_iter(held.iter().map(|member| member.to_vec()));
                let add = members.difference(&held).cloned().collect();
                let remove = held.difference(members).cloned().collect();
                Vec::from_iter((*members != held).then_some(Change::Members { add, remove }))
            }
        }
    }
}

fn fit<'a>(items: impl Iterator<Item = &'a Vec<u8>>) -> Result<(), String> {
    let bytes = State::bytes_for(items.map(|item| item.len()));
    if bytes > STATE_BYTES_MAX {
        Err("it is over the 2 MiB of siblings and sets".into())
    } else {
        Ok(())
    }
}

pub(super) fn store(
    client: &Client,
    place: &Place,
    conflicts: Conflicts,
    rows: &[&(Record, Content)],
) -> Result<(), Error> {
    let (table, level) = (&place.table[..], place.consistency);
    let options = WriteOptions { table, level, ..Default::default() };
    if conflicts == Conflicts::Lww {
        let terms: Vec<_> = rows.iter().map(|(record, _)| terms_of(record)).collect();
        let puts = rows.iter().zip(&terms).map(|((record, _), index)| {
            request(record, 0, &Change::Row, WriteOptions { index, ..options })
        });
        return run_wave(client, &Vec::from_iter(puts), true).map(drop);
    }
    for rows in rows.chunks(ROWS_READ_AT_ONCE) {
        let gets = rows.iter().map(|(Record { key, sort, .. }, _)| Request::Get {
            key,
            options: GetOptions { table, sort, level, ..Default::default() },
        });
        let found = run_wave(client, &Vec::from_iter(gets), true)?;
        let plans = rows.iter().zip(found).map(|((record, content), found)| {
            let held = found.into_entry();
            (record, content.steps(record, held.as_ref()), held.and_then(|held| held.context()))
        });
        let plans: Vec<_> = plans.collect();
        for step in 0..plans.iter().map(|plan| plan.1.len()).max().unwrap_or(0) {
            let writes = plans.iter().filter_map(|(record, steps, context)| {
                let context = context.as_ref().filter(|_| step == 0);
                Some(request(record, step, steps.get(step)?, WriteOptions { context, ..options }))
            });
            run_wave(client, &Vec::from_iter(writes), conflicts == Conflicts::Set)?;
        }
    }
    Ok(())
}

fn request<'a>(
    record: &'a Record,
    step: usize,
    change: &'a Change,
    options: WriteOptions<'a>,
) -> Request<'a> {
    let (key, options) = (&record.key, WriteOptions { sort: &record.sort, ..options });
    if *change != Change::Row {
        return Request::Update { key, change, options };
    }
    let (value, expires_at) = &record.values[step];
    Request::Put { key, value, options: WriteOptions { expires_at: *expires_at, ..options } }
}
