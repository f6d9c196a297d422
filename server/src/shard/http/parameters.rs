//! The query string of a request. Values are bytes, since a sort key may be any.

use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use ringkv_wire::state::Context;
use ringkv_wire::{Cut, Level, Timestamp};

use super::problem::Problem;

const REPEATABLE: [&str; 3] = ["index", "add", "remove"];

#[derive(Debug, Default)]
pub(super) struct Parameters {
    pub(super) table: Option<String>,
    pub(super) sort: Vec<u8>,
    pub(super) consistency: Option<Level>,
    pub(super) timestamp: Option<Timestamp>,
    pub(super) min_timestamp: Option<Timestamp>,
    pub(super) replica: Option<String>,
    pub(super) ttl: Option<Duration>,
    pub(super) context: Option<Context>,
    pub(super) index: Vec<(String, Vec<u8>)>,
    pub(super) to: Option<Vec<u8>>,
    pub(super) reverse: bool,
    pub(super) limit: Option<u32>,
    pub(super) cursor: Option<Cut>,
    pub(super) delta: Option<i64>,
    pub(super) add: Vec<Vec<u8>>,
    pub(super) remove: Vec<Vec<u8>>,
}

fn parsed<T: FromStr<Err: Display>>(name: &str, value: &[u8]) -> Result<T, Problem> {
    let text = String::from_utf8_lossy(value);
    text.parse().map_err(|error| Problem::invalid(format!("{name}: {error}")))
}

impl Parameters {
    /// `table` and `consistency` go everywhere. Any other name that is not `allowed` is an error, so
    /// that a misspelling never changes the meaning.
    pub(super) fn parse(query: &str, allowed: &[&str]) -> Result<Self, Problem> {
        let allowed = [&["table", "consistency"], allowed].concat();
        let (mut parameters, mut seen) = (Self::default(), Vec::new());
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            if !allowed.contains(&name) {
                let allowed = allowed.join(", ");
                let message = format!("unknown parameter {name:?}; this request takes {allowed}");
                return Err(Problem::invalid(message));
            }
            if seen.contains(&name) {
                return Err(Problem::invalid(format!("parameter {name:?} is given twice")));
            }
            seen.extend(Some(name).filter(|name| !REPEATABLE.contains(name)));
            parameters.set(name, percent_decode_str(&value.replace('+', " ")).collect())?;
        }
        let names_more = parameters.consistency.is_some() || parameters.min_timestamp.is_some();
        if parameters.replica.is_some() && names_more {
            return Err(Problem::invalid(
                "replica reads one copy, so it takes no consistency or min-timestamp",
            ));
        }
        Ok(parameters)
    }

    pub(super) fn set(&mut self, name: &str, value: Vec<u8>) -> Result<(), Problem> {
        let timestamp = || {
            parsed(name, &value).map(Timestamp).map_err(|_| {
                Problem::invalid(format!("{name} is a whole number of microseconds since 1970"))
            })
        };
        match name {
            "table" => self.table = Some(parsed(name, &value)?),
            "replica" => self.replica = Some(parsed(name, &value)?),
            "consistency" => self.consistency = Some(parsed(name, &value)?),
            "timestamp" => self.timestamp = Some(timestamp()?),
            "min-timestamp" => self.min_timestamp = Some(timestamp()?),
            "sort" | "from" => self.sort = value,
            "to" => self.to = Some(value),
            "reverse" => {
                self.reverse = value.is_empty() || parsed(name, &value.to_ascii_lowercase())?
            }
            "limit" => self.limit = Some(parsed(name, &value)?),
            "cursor" => self.cursor = Some(parsed(name, &value)?),
            "context" => self.context = Some(parsed(name, &value)?),
            "delta" => self.delta = Some(parsed(name, value.trim_ascii())?),
            "add" => self.add.push(value),
            "remove" => self.remove.push(value),
            "ttl" => match parsed::<humantime::Duration>(name, &value)?.into() {
                Duration::ZERO => {
                    return Err(Problem::invalid(
                        "a ttl of zero would expire at once; delete the row",
                    ));
                }
                ttl => self.ttl = Some(ttl),
            },
            "index" => {
                let at = value.iter().position(|&byte| byte == b'=');
                let at = at.ok_or_else(|| Problem::invalid("index is NAME=TERM"))?;
                self.index.push((parsed(name, &value[..at])?, value[at + 1..].to_vec()));
            }
            _ => unreachable!("{name} is allowed but not read"),
        }
        Ok(())
    }
}
