//! Where the numbered keys lie in a table, and what a scan from one of them should find.

use crate::options::{Options, Workload};
use crate::value::{KEY_BYTES, Key};

pub(crate) const STATEMENT_ROWS: u32 = 50;
/// Tokens scatter partitions, so YCSB's ranges are taken within runs of this many keys.
const RUN_KEYS: u64 = 1000;

/// Where there are partitions, a key's own bytes are its sort key.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Layout {
    Plain,
    Ledger { keys: u64, customers: u64, isins: u64, hot_share: f64 },
    Runs { keys: u64 },
}

fn named(prefix: &[u8; 4], number: u64) -> [u8; KEY_BYTES] {
    let mut bytes = Key::Stored(number).bytes();
    bytes[..4].copy_from_slice(prefix);
    bytes
}

impl Layout {
    pub(crate) fn of(options: &Options) -> Self {
        let Options { keys, customers, isins, hot_isin, .. } = *options;
        match options.workload {
            Workload::Ledger => Self::Ledger { keys, customers, isins, hot_share: hot_isin },
            Workload::YcsbE => Self::Runs { keys },
            _ => Self::Plain,
        }
    }

    #[inline]
    pub(crate) fn partition(self, key: u64) -> Option<[u8; KEY_BYTES]> {
        match self {
            Self::Plain => None,
            Self::Ledger { customers, .. } => Some(named(b"cus:", key % customers)),
            Self::Runs { .. } => Some(named(b"run:", key / RUN_KEYS)),
        }
    }

    #[inline]
    pub(crate) fn isin(self, key: u64) -> Option<[u8; KEY_BYTES]> {
        let Self::Ledger { isins: isins @ 1.., hot_share, .. } = self else { return None };
        let is_hot = ((key + 1) as f64 * hot_share) as u64 > (key as f64 * hot_share) as u64;
        Some(named(b"isn:", if is_hot { 0 } else { key % isins }))
    }

    /// The ledger is read from its newest row, and a run from the key itself.
    pub(crate) fn scans_backwards(self) -> bool {
        matches!(self, Self::Ledger { .. })
    }

    /// The keys that a scan meets first, if all were preloaded.
    pub(crate) fn scanned(self, key: u64) -> Box<dyn Iterator<Item = u64>> {
        match self {
            Self::Plain => Box::new(std::iter::empty()),
            Self::Ledger { keys, customers, .. } => {
                let first = key % customers;
                Box::new(
                    (0..(keys - first).div_ceil(customers))
                        .rev()
                        .map(move |row| first + row * customers),
                )
            }
            Self::Runs { keys } => Box::new(key..keys.min((key + 1).next_multiple_of(RUN_KEYS))),
        }
    }
}
