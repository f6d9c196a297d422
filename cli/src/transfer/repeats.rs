//! Counts distinct keys in bounded memory, from a file of their hashes.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};

pub(super) type KeyHash = [u8; 16];

/// A file with more is split first, by one byte of each hash after another.
const HASHES_IN_MEMORY_MAX: u64 = 1 << 18;
const FAN_OUT: u8 = 32;

pub(super) fn hash(key: &[u8], sort: &[u8]) -> KeyHash {
    xxhash_rust::xxh3::xxh3_128_with_seed(&[key, sort].concat(), key.len() as u64).to_le_bytes()
}

pub(super) fn count_distinct(file: &File) -> io::Result<u64> {
    count_from(file, 0, HASHES_IN_MEMORY_MAX)
}

fn count_from(mut file: &File, byte: usize, in_memory_max: u64) -> io::Result<u64> {
    let count = file.metadata()?.len() / size_of::<KeyHash>() as u64;
    file.rewind()?;
    let (mut reader, mut hash) = (BufReader::new(file), KeyHash::default());
    let hashes = (0..count).map(|_| reader.read_exact(&mut hash).map(|()| hash));
    // Once every byte has been used, what is left together is one key, however often.
    if count <= in_memory_max || byte == size_of::<KeyHash>() {
        let mut hashes = hashes.take(in_memory_max as usize).collect::<io::Result<Vec<_>>>()?;
        hashes.sort_unstable();
        hashes.dedup();
        return Ok(hashes.len() as u64);
    }
    let parts = (0..FAN_OUT).map(|_| tempfile::tempfile().map(BufWriter::new));
    let (mut parts, mut last) = (parts.collect::<io::Result<Vec<_>>>()?, [None; FAN_OUT as usize]);
    for hash in hashes {
        let (hash, part) = hash.map(|hash| (hash, usize::from(hash[byte] % FAN_OUT)))?;
        if last[part].replace(hash) != Some(hash) {
            parts[part].write_all(&hash)?;
        }
    }
    parts.into_iter().map(|part| count_from(&part.into_inner()?, byte + 1, in_memory_max)).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_counted_once_however_little_memory_there_is() {
        let mut file = tempfile::tempfile().unwrap();
        let keys = (0..3000_u32).map(|number| if number % 2 == 0 { 0 } else { number % 1400 });
        file.write_all(
            Vec::from_iter(keys.map(|key| hash(&key.to_le_bytes(), b""))).as_flattened(),
        )
        .unwrap();
        assert_eq!([10, 5000].map(|memory| count_from(&file, 0, memory).unwrap()), [701; 2]);
    }
}
