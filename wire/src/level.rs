//! How many replicas must take part in a request.

use std::fmt;
use std::str::FromStr;

use crate::limits::REPLICAS_MAX;

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
    serde::Serialize,
    serde::Deserialize,
)]
#[serde(rename_all = "kebab-case")]
pub enum Level {
    One,
    #[default]
    Quorum,
    All,
    Replicas(u8),
    /// A write counts nodes that stand in for unreachable replicas. A read is at `Quorum`.
    SloppyQuorum,
    /// One replica in the coordinator's datacenter.
    LocalOne,
    /// A majority of the replicas in the coordinator's datacenter.
    LocalQuorum,
    /// A majority in every datacenter.
    EachQuorum,
}

impl Level {
    pub fn is_local(self) -> bool {
        matches!(self, Self::LocalOne | Self::LocalQuorum)
    }

    /// How many of the `replicas` that it counts must answer. A number may ask for more than there are.
    pub fn needed(self, replicas: usize) -> usize {
        match self {
            Self::One | Self::LocalOne => 1,
            Self::Quorum | Self::SloppyQuorum | Self::LocalQuorum | Self::EachQuorum => {
                replicas / 2 + 1
            }
            Self::All => replicas,
            Self::Replicas(count) => count.into(),
        }
    }
}

impl FromStr for Level {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().replace('_', "-").as_str() {
            "one" => Ok(Self::One),
            "quorum" => Ok(Self::Quorum),
            "all" => Ok(Self::All),
            "sloppy-quorum" => Ok(Self::SloppyQuorum),
            "local-one" => Ok(Self::LocalOne),
            "local-quorum" => Ok(Self::LocalQuorum),
            "each-quorum" => Ok(Self::EachQuorum),
            other => match other.parse() {
                Ok(count @ 1..=REPLICAS_MAX) => Ok(Self::Replicas(count)),
                _ => Err(format!(
                    "{text:?} is not a supported consistency level; use one, quorum, all, local-one, local-quorum, each-quorum, sloppy-quorum or a number of replicas from 1 to {REPLICAS_MAX}"
                )),
            },
        }
    }
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::One => f.write_str("one"),
            Self::Quorum => f.write_str("quorum"),
            Self::All => f.write_str("all"),
            Self::Replicas(count) => count.fmt(f),
            Self::SloppyQuorum => f.write_str("sloppy-quorum"),
            Self::LocalOne => f.write_str("local-one"),
            Self::LocalQuorum => f.write_str("local-quorum"),
            Self::EachQuorum => f.write_str("each-quorum"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_two_quorums_overlap() {
        assert_eq!([1, 2, 3, 4, 5].map(|n| Level::Quorum.needed(n)), [1, 2, 2, 3, 3]);
    }

    #[test]
    fn levels_parse_in_any_case_and_zero_is_refused() {
        assert_eq!("QuoRum".parse(), Ok(Level::Quorum));
        assert_eq!("SLOPPY_QUORUM".parse(), Ok(Level::SloppyQuorum));
        assert_eq!("2".parse(), Ok(Level::Replicas(2)));
        assert!("0".parse::<Level>().unwrap_err().contains("from 1 to"));
    }
}
