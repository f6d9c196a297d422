//! The sizes past which input is refused.

pub const KEY_BYTES_MAX: usize = 4 << 10;
pub const SORT_BYTES_MAX: usize = 4 << 10;
pub const VALUE_BYTES_MAX: usize = 4 << 20;
pub const TERMS_MAX: usize = 32;
/// For the name and for the text of an index term, each.
pub const TERM_BYTES_MAX: usize = 4 << 10;
pub const BATCH_BYTES_MAX: usize = 16 << 20;

pub const BATCH_ROWS_MAX: usize = 1 << 16;
/// No update takes a row's siblings or members past this. Merging concurrent ones may.
pub const STATE_BYTES_MAX: usize = 2 << 20;
/// An encoded row or batch with every part at its limit is smaller than this.
pub const ROW_BYTES_MAX: usize = BATCH_BYTES_MAX + (16 << 10);
/// A page of a scan or a lookup ends at this many rows, or with the row that takes it to this size.
pub const PAGE_ROWS_MAX: u32 = 10_000;
pub const PAGE_BYTES: usize = 512 << 10;
/// The payload of a frame on an established connection: a full batch and its message.
pub const FRAME_BYTES_MAX: usize = BATCH_BYTES_MAX + (64 << 10);
/// The payload of a frame before the handshake has ended.
pub const HANDSHAKE_BYTES_MAX: usize = 4 << 10;

pub const REPLICAS_MAX: u8 = 15;
pub const TABLES_MAX: usize = 1024;
pub const TABLE_NAME_BYTES_MAX: usize = 64;
pub const SHARDS_MAX: u16 = 1024;
/// Client tokens in a cluster.
pub const GRANTS_MAX: usize = 1024;
