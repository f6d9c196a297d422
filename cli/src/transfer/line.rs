//! One row of a file that is being imported, in any format.

use ringkv_client::json::Record;

/// Room for the largest value with every byte escaped.
pub(super) const ROW_BYTES_MAX: u64 = 32 << 20;
pub(super) const NOT_UTF8: &str =
    "it is not UTF-8; save the file as UTF-8, or give --encoding, such as windows-1252";

pub(super) struct Line {
    pub(super) number: u64,
    /// The error is the reason, and the row's text.
    pub(super) record: Result<Record, (String, String)>,
}

pub(super) fn vetted(record: Record) -> Result<Record, String> {
    record.validate().map(|()| record).map_err(|error| error.to_string())
}
