//! What decides a node's share of the ring, besides its id.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use rkyv::{Archive, Deserialize, Serialize};

const NAME_BYTES_MAX: usize = 64;
const WEIGHTS: RangeInclusive<f64> = 0.1..=16.0;
const VIRTUAL_NODES: u32 = 256;
/// There each stands for one stretch of the ring and not three, so chance evens out less.
const VIRTUAL_NODES_IN_RACK: u32 = 1024;

#[derive(
    Clone,
    Debug,
    PartialEq,
    Eq,
    Archive,
    Serialize,
    Deserialize,
    serde::Serialize,
    serde::Deserialize,
)]
pub struct Placement {
    pub datacenter: Name,
    pub rack: Option<Name>,
    pub weight: Weight,
}

/// Of a datacenter or a rack. It is in lower case, so that `R1` and `r1` never pass for two racks.
#[derive(
    Clone,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Archive,
    Serialize,
    Deserialize,
    serde::Serialize,
    serde::Deserialize,
)]
pub struct Name(String);

/// In hundredths.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Archive,
    Serialize,
    Deserialize,
    serde::Serialize,
    serde::Deserialize,
)]
pub struct Weight(u16);

impl Placement {
    pub(crate) fn virtual_nodes(&self) -> u32 {
        let count = if self.rack.is_some() { VIRTUAL_NODES_IN_RACK } else { VIRTUAL_NODES };
        count * u32::from(self.weight.0) / 100
    }
}

impl Weight {
    pub fn get(self) -> f64 {
        f64::from(self.0) / 100.0
    }

    pub(crate) fn is_valid(self) -> bool {
        WEIGHTS.contains(&self.get())
    }
}

impl Default for Placement {
    fn default() -> Self {
        Self { datacenter: Name("dc1".into()), rack: None, weight: Weight::default() }
    }
}

impl Default for Weight {
    fn default() -> Self {
        Self(100)
    }
}

impl FromStr for Weight {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let weight = text.parse::<f64>().ok().filter(|weight| WEIGHTS.contains(weight));
        weight
            .map(|weight| Self((100.0 * weight).round() as u16))
            .ok_or("a weight is a number from 0.1 to 16")
    }
}

impl FromStr for Name {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_plain =
            text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
        match text.len() {
            1..=NAME_BYTES_MAX if is_plain => Ok(Self(text.to_ascii_lowercase())),
            _ => Err("a name is 1 to 64 letters, digits, dots, dashes or underscores"),
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "datacenter {}, ", self.datacenter)?;
        match &self.rack {
            Some(rack) => write!(f, "rack {rack} and weight {}", self.weight.get()),
            None => write!(f, "no rack and weight {}", self.weight.get()),
        }
    }
}
