//! How many replicas a table keeps, and where.

use std::fmt;
use std::str::FromStr;

use crate::Name;
use crate::limits::REPLICAS_MAX;

#[derive(
    Clone,
    Debug,
    PartialEq,
    Eq,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
    serde::Serialize,
    serde::Deserialize,
)]
pub enum Replication {
    /// So many in each datacenter that the cluster has at the time. A cluster stores it as `Per`.
    Each(u8),
    Per(Vec<(Name, u8)>),
}

impl Replication {
    /// Of a table in a cluster: by name, and none of them zero.
    #[inline]
    pub fn counts(&self) -> &[(Name, u8)] {
        match self {
            Self::Each(_) => &[],
            Self::Per(counts) => counts,
        }
    }

    pub fn total(&self) -> usize {
        match self {
            Self::Each(count) => usize::from(*count),
            Self::Per(counts) => counts.iter().map(|(_, count)| usize::from(*count)).sum(),
        }
    }

    pub(crate) fn validate(&self) -> Result<(), String> {
        let (total, counts) = (self.total(), self.counts());
        if !(1..=REPLICAS_MAX.into()).contains(&total) || counts.len() > REPLICAS_MAX.into() {
            return Err(format!("a table has 1 to {REPLICAS_MAX} replicas in all, not {total}"));
        }
        let is_repeat =
            |&(at, (name, _)): &(usize, &(Name, u8))| counts[..at].iter().any(|it| it.0 == *name);
        let repeat = counts.iter().enumerate().find(is_repeat);
        repeat.map_or(Ok(()), |(_, (name, _))| Err(format!("datacenter {name} is named twice")))
    }

    /// As a cluster with these `datacenters` stores it.
    pub(crate) fn resolve(&self, datacenters: &[&Name]) -> Result<Self, String> {
        let mut counts = match self {
            Self::Each(count) => datacenters.iter().map(|&name| (name.clone(), *count)).collect(),
            Self::Per(counts) => counts.clone(),
        };
        counts.retain(|(_, count)| *count > 0);
        counts.sort();
        match counts.iter().find(|(name, _)| !datacenters.contains(&name)) {
            None => Ok(Self::Per(counts)),
            Some((name, _)) => Err(format!(
                "datacenter {name} has no member that is staying; start its nodes with --datacenter {name} first, or see `ringkv status` for the names"
            )),
        }
    }
}

impl From<u8> for Replication {
    fn from(count: u8) -> Self {
        Self::Each(count)
    }
}

impl FromStr for Replication {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let pair = |pair: &str| {
            let (name, count) = pair.split_once('=')?;
            Some((name.trim().parse().ok()?, count.trim().parse().ok()?))
        };
        let per = || text.split(',').map(pair).collect::<Option<_>>().map(Self::Per);
        let replication = text.trim().parse().ok().map(Self::Each).or_else(per).ok_or(format!(
            "give a number from 1 to {REPLICAS_MAX}, or one for each datacenter, such as dc1=3,dc2=3"
        ))?;
        replication.validate().map(|()| replication)
    }
}

impl fmt::Display for Replication {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs = self.counts().iter().map(|(name, count)| format!("{name}={count}"));
        match self {
            Self::Each(count) => count.fmt(f),
            Self::Per(_) => f.pad(&Vec::from_iter(pairs).join(",")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_are_stored_by_name_and_mistakes_are_named() {
        let names = ["east", "west"].map(|name| name.parse().unwrap());
        let resolve = |text: &str| {
            text.parse::<Replication>()?.resolve(&names.each_ref()).map(|it| it.to_string())
        };
        assert_eq!(resolve("2").unwrap(), "east=2,west=2");
        assert_eq!(resolve("West = 1, EAST=3").unwrap(), "east=3,west=1");
        assert_eq!(resolve("east=3,north=0").unwrap(), "east=3");
        for (text, cause) in [
            ("east=1,EAST=2", "twice"),
            ("north=3", "--datacenter north"),
            ("east=0", "not 0"),
            ("east=9,west=9", "not 18"),
            ("east:3", "dc1=3"),
        ] {
            assert!(resolve(text).unwrap_err().contains(cause), "{text}");
        }
    }
}
