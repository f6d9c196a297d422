//! Small files that are replaced whole, atomically, and checksummed to their last byte.
//!
//! The layout, little-endian: crc32c of all that follows (4), magic (8), format version (4),
//! payload length (4), the payload, and zeros up to a block boundary.

use std::io;
use std::path::Path;

use crate::{AlignedBuf, Disk, Durability, File};

const HEADER_BYTES: usize = 20;
const FILE_BYTES_MAX: u64 = 256 << 20;

/// What a sealed file holds.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    pub magic: [u8; 8],
    pub version: u32,
}

/// Replaces the file at `path`. After an error it holds either the old or the new payload.
pub async fn store(
    disk: &impl Disk,
    path: &Path,
    format: Format,
    payload: &[u8],
) -> io::Result<()> {
    let draft = path.with_extension("new");
    match disk.remove(&draft).await {
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    let file = disk.create(&draft).await?;
    file.write_at(0, encode(format, payload), Durability::Synced).await.1?;
    disk.rename(&draft, path).await?;
    disk.sync_dir(path.parent().expect("a file is in a directory")).await
}

/// Gives `None` if there is no such file, and `InvalidData` if it is damaged or of another format.
pub async fn load(disk: &impl Disk, path: &Path, format: Format) -> io::Result<Option<Vec<u8>>> {
    let file = match disk.open(path).await {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        opened => opened?,
    };
    let size = file.size().await?;
    if size > FILE_BYTES_MAX {
        return Err(invalid(format!("damaged: {size} bytes is more than such a file can hold")));
    }
    let bytes = file.read_at(0, (size as usize).next_multiple_of(crate::BLOCK_BYTES)).await?;
    decode(format, &bytes).map(|payload| Some(payload.to_vec()))
}

fn encode(format: Format, payload: &[u8]) -> AlignedBuf {
    assert!(((HEADER_BYTES + payload.len()) as u64) < FILE_BYTES_MAX);
    let mut bytes = AlignedBuf::with_capacity(HEADER_BYTES + payload.len());
    bytes.resize(4);
    bytes.extend_from_slice(&format.magic);
    bytes.extend_from_slice(&format.version.to_le_bytes());
    bytes.extend_from_slice(&(payload.len() as u32).to_le_bytes());
    bytes.extend_from_slice(payload);
    bytes.pad_to_block();
    let checksum = crc32c::crc32c(&bytes[4..]);
    bytes[..4].copy_from_slice(&checksum.to_le_bytes());
    bytes
}

/// The payload of a whole sealed file.
pub fn decode(format: Format, bytes: &[u8]) -> io::Result<&[u8]> {
    let Some((header, rest)) = bytes.split_first_chunk::<HEADER_BYTES>() else {
        return Err(invalid("damaged: the file is cut short".into()));
    };
    let word = |at: usize| u32::from_le_bytes(std::array::from_fn(|byte| header[at + byte]));
    if word(0) != crc32c::crc32c(&bytes[4..]) {
        return Err(invalid("damaged: its checksum does not match".into()));
    }
    if header[4..12] != format.magic {
        return Err(invalid("it is another kind of file".into()));
    }
    if word(12) != format.version {
        return Err(invalid(format!(
            "it has format version {} and this build reads version {}; run the ringkv that wrote it, or a later one",
            word(12),
            format.version
        )));
    }
    rest.get(..word(16) as usize).ok_or_else(|| invalid("damaged: its length is wrong".into()))
}

fn invalid(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMAT: Format = Format { magic: *b"RKVTEST\0", version: 1 };

    #[test]
    fn any_flipped_byte_is_an_error() {
        let mut bytes = encode(FORMAT, b"payload");
        assert_eq!(decode(FORMAT, &bytes).unwrap(), b"payload");
        for at in 0..bytes.len() {
            bytes[at] ^= 0x10;
            assert!(decode(FORMAT, &bytes).is_err(), "byte {at}");
            bytes[at] ^= 0x10;
        }
    }

    #[test]
    fn a_later_version_is_named() {
        let bytes = encode(Format { version: 2, ..FORMAT }, b"");
        assert!(decode(FORMAT, &bytes).unwrap_err().to_string().contains("version 2"));
    }
}
