//! How an action becomes a request, and its result an outcome, for simulated and real runs alike.

use ringkv_client::{Error, ErrorKind};

use crate::{Action, Outcome};

/// A value is its number, repeated. The longest span several blocks and segments of a stream.
const VALUE_REPEATS: [usize; 8] = [1, 1, 1, 2, 12, 12, 200, 1100];
/// Each unknown delete doubles the checker's search, and could excuse one lost write.
pub const OPEN_DELETES_PER_KEY_MAX: usize = 3;

pub fn key_bytes(key: usize) -> Vec<u8> {
    format!("key{key}").into_bytes()
}

pub fn value_bytes(value: u64) -> Vec<u8> {
    value.to_le_bytes().repeat(VALUE_REPEATS[value as usize % VALUE_REPEATS.len()])
}

/// The index term of a value.
pub fn term_of(value: u64) -> u64 {
    value % 3
}

fn value_number(bytes: &[u8]) -> u64 {
    let value = u64::from_le_bytes(*bytes.first_chunk().expect("a value was cut short"));
    assert!(bytes == value_bytes(value), "value {value} came back changed");
    value
}

/// `result` holds the value that a get found.
pub fn outcome(action: Action, result: Result<Option<&[u8]>, &Error>) -> Outcome {
    match (action, result) {
        (Action::Get, Ok(value)) => Outcome::Read(value.map(value_number)),
        (_, Ok(_)) => Outcome::Written,
        (_, Err(error)) if error.kind() == ErrorKind::Refused => Outcome::Refused,
        (Action::Put(_) | Action::Delete, Err(error)) if error.kind() == ErrorKind::Unknown => {
            Outcome::Unknown
        }
        (_, Err(error)) => panic!("{action:?} ended as {error:?}"),
    }
}
