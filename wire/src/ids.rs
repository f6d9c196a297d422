//! Numbers that must not be mixed up.

use std::fmt;
use std::num::ParseIntError;
use std::str::FromStr;
use std::time::Duration;

macro_rules! number {
    ($(#[$doc:meta])* $name:ident($inner:ty), $format:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
        #[derive(serde::Serialize, serde::Deserialize)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, $format, self.0)
            }
        }
    };
}

number!(
    /// Drawn at random when a cluster is founded.
    ClusterId(u64),
    "{:016x}"
);
number!(
    /// Drawn at random when a data directory is first used.
    NodeId(u64),
    "{:016x}"
);
number!(
    /// Numbers the agreed versions of a cluster's members and tables.
    Epoch(u64),
    "{}"
);
number!(
    /// Never reused, so a table made again under an old name starts empty.
    TableId(u32),
    "{}"
);
number!(
    /// Names a unit of repair within one placement: its first table, then its first slice.
    UnitId(u64),
    "{:05x}"
);
number!(
    /// Microseconds since 1970.
    Timestamp(u64),
    "{}"
);

number!(
    /// Names a client token. It is random, and no secret.
    GrantId(u64),
    "{:016x}"
);

impl TableId {
    const INDEX: u32 = 1 << 31;

    /// The hidden table that holds this one's index entries. It has the same settings.
    pub fn index(self) -> Self {
        Self(self.0 | Self::INDEX)
    }

    #[inline]
    pub fn base(self) -> Self {
        Self(self.0 & !Self::INDEX)
    }

    #[inline]
    pub fn is_index(self) -> bool {
        self != self.base()
    }
}

impl Epoch {
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

impl Timestamp {
    /// The smallest timestamp that wins over this one.
    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }

    pub fn later_by(self, time: Duration) -> Self {
        Self(self.0.saturating_add(time.as_micros().try_into().unwrap_or(u64::MAX)))
    }

    pub fn earlier_by(self, time: Duration) -> Self {
        Self(self.0.saturating_sub(time.as_micros().try_into().unwrap_or(u64::MAX)))
    }
}

impl FromStr for NodeId {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, ParseIntError> {
        u64::from_str_radix(text, 16).map(Self)
    }
}

impl FromStr for GrantId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let id = u64::from_str_radix(text, 16);
        id.map(Self).map_err(|_| "a token's id is 16 hex digits, as `ringkv token list` shows")
    }
}
