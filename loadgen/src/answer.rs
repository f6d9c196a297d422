//! What a store said, in any protocol.

use ringkv_client::Page;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Answer<'a> {
    Found(&'a [u8]),
    Absent,
    Page(&'a Page),
    Done,
    /// It failed, and changed nothing.
    Refused(&'a str),
    /// It failed, but may have been applied or may yet be.
    Unknown(&'a str),
}
