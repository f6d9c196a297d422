//! The query string of a `/kv` request. Values are bytes, since a sort key may be any.

use percent_encoding::percent_decode_str;
use ringkv_wire::{Level, Timestamp};

use super::problem::Problem;

#[derive(Debug, Default, PartialEq)]
pub(super) struct Parameters {
    pub(super) table: Option<String>,
    pub(super) sort: Vec<u8>,
    pub(super) consistency: Option<Level>,
    pub(super) timestamp: Option<Timestamp>,
    pub(super) min_timestamp: Option<Timestamp>,
    pub(super) replica: Option<String>,
}

impl Parameters {
    /// A name that is not `allowed` is an error, so that a misspelling never changes the meaning.
    pub(super) fn parse(query: &str, allowed: &[&str]) -> Result<Self, Problem> {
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
            seen.push(name);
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

    fn set(&mut self, name: &str, value: Vec<u8>) -> Result<(), Problem> {
        let text = || String::from_utf8_lossy(&value).into_owned();
        let timestamp = || {
            text().parse().map(Timestamp).map_err(|_| {
                Problem::invalid(format!("{name} is a whole number of microseconds since 1970"))
            })
        };
        match name {
            "table" => self.table = Some(text()),
            "replica" => self.replica = Some(text()),
            "consistency" => self.consistency = Some(text().parse().map_err(Problem::invalid)?),
            "timestamp" => self.timestamp = Some(timestamp()?),
            "min-timestamp" => self.min_timestamp = Some(timestamp()?),
            "sort" => self.sort = value,
            _ => unreachable!("{name} is allowed but not read"),
        }
        Ok(())
    }
}
