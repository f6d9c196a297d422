//! As much of the Redis protocol (RESP2) as GET, SET, WAIT and WAITAOF need.

use ringkv_client::Level;
use ringkv_client::limits::VALUE_BYTES_MAX;

use super::pipelined::{Codec, Decoded};
use crate::answer::Answer;
use crate::value::{KEY_BYTES, Value};

const LINE_BYTES_MAX: usize = 4 << 10;
/// Errors that a server gives before it runs a command. After any other, a SET may have applied.
const REFUSALS: [&str; 6] = ["LOADING", "MISCONF", "MOVED", "NOAUTH", "OOM", "READONLY"];
const NOT_RESP: &str = "its reply is not a Redis reply to GET or SET; check the address and port";

#[derive(Clone)]
pub(crate) struct Resp {
    barrier: Vec<Vec<u8>>,
}

impl Resp {
    /// With `replicas`, a write is done once the server and so many replicas have synced it.
    ///
    /// A replica reports only when asked, and may answer before it syncs. WAITAOF alone can then stall
    /// for up to a second. After a WAIT it asks a second time. With no timeout, both answer only
    /// once their counts are reached.
    pub(crate) fn new(replicas: Option<u8>) -> Self {
        let commands = match replicas {
            None => vec![],
            Some(0) => vec!["WAITAOF 1 0 0".to_owned()],
            Some(count) => vec![format!("WAIT {count} 0"), format!("WAITAOF 1 {count} 0")],
        };
        let encode = |command: &String| {
            let words = command.split(' ').map(|word| format!("${}\r\n{word}\r\n", word.len()));
            format!("*{}\r\n{}", words.clone().count(), String::from_iter(words)).into_bytes()
        };
        Self { barrier: commands.iter().map(encode).collect() }
    }
}

impl Codec for Resp {
    fn encode(
        &self,
        out: &mut Vec<u8>,
        key: &[u8; KEY_BYTES],
        value: Option<Value>,
        _: Option<Level>,
    ) {
        encode(out, key, value);
    }

    fn decode(buffer: &[u8]) -> Result<Decoded<'_>, &'static str> {
        decode(buffer)
    }

    fn barrier(&self) -> &[Vec<u8>] {
        &self.barrier
    }
}

fn encode(out: &mut Vec<u8>, key: &[u8; KEY_BYTES], value: Option<Value>) {
    const _: () = assert!(KEY_BYTES == 16);
    out.extend_from_slice(match value {
        Some(_) => b"*3\r\n$3\r\nSET\r\n$16\r\n",
        None => b"*2\r\n$3\r\nGET\r\n$16\r\n",
    });
    out.extend_from_slice(key);
    if let Some(value) = value {
        out.extend_from_slice(b"\r\n$");
        out.extend_from_slice(itoa::Buffer::new().format(value.bytes).as_bytes());
        out.extend_from_slice(b"\r\n");
        value.append_to(out);
    }
    out.extend_from_slice(b"\r\n");
}

fn decode(buffer: &[u8]) -> Result<Decoded<'_>, &'static str> {
    let Some(newline) = buffer.iter().take(LINE_BYTES_MAX).position(|&byte| byte == b'\n') else {
        let incomplete = Decoded::Incomplete { bytes: buffer.len() + 1 };
        return if buffer.len() < LINE_BYTES_MAX { Ok(incomplete) } else { Err(NOT_RESP) };
    };
    let line_bytes = newline + 1;
    let answer = match &buffer[..newline] {
        b"+OK\r" | [b':', .., b'\r'] => Answer::Done,
        b"$-1\r" => Answer::Absent,
        [b'$', digits @ .., b'\r'] => {
            let bytes = line_bytes + length(digits).ok_or(NOT_RESP)? + 2;
            return match buffer.get(line_bytes..bytes) {
                None => Ok(Decoded::Incomplete { bytes }),
                Some([value @ .., b'\r', b'\n']) => {
                    Ok(Decoded::Complete { answer: Answer::Found(value), bytes })
                }
                Some(_) => Err(NOT_RESP),
            };
        }
        b"*2\r" => return decode_counts(buffer),
        [b'-', message @ .., b'\r'] => match str::from_utf8(message).map_err(|_| NOT_RESP)? {
            why if REFUSALS.iter().any(|code| why.starts_with(code)) => Answer::Refused(why),
            why => Answer::Unknown(why),
        },
        _ => return Err(NOT_RESP),
    };
    Ok(Decoded::Complete { answer, bytes: line_bytes })
}

/// WAITAOF's reply: a line that announces two numbers, and a line for each.
fn decode_counts(buffer: &[u8]) -> Result<Decoded<'_>, &'static str> {
    let mut bytes = 0;
    for (at, line) in buffer.split_inclusive(|&byte| byte == b'\n').take(3).enumerate() {
        bytes += line.len();
        if bytes > LINE_BYTES_MAX || (at > 0 && !line.starts_with(b":")) {
            return Err(NOT_RESP);
        } else if at == 2 && line.ends_with(b"\n") {
            return Ok(Decoded::Complete { answer: Answer::Done, bytes });
        }
    }
    Ok(Decoded::Incomplete { bytes: bytes + 1 })
}

fn length(digits: &[u8]) -> Option<usize> {
    digits.first()?;
    digits.iter().try_fold(0, |length, &digit| {
        let length = length * 10 + char::from(digit).to_digit(10)? as usize;
        (length <= VALUE_BYTES_MAX).then_some(length)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_cut_anywhere_asks_for_more_but_never_past_its_end() {
        for (reply, answer) in [
            (&b"+OK\r\n"[..], Answer::Done),
            (b":2\r\n", Answer::Done),
            (b"*2\r\n:1\r\n:12\r\n", Answer::Done),
            (b"$-1\r\n", Answer::Absent),
            (b"$4\r\na\r\nb\r\n", Answer::Found(b"a\r\nb")),
            (b"-OOM no room\r\n", Answer::Refused("OOM no room")),
            (b"-ERR disk\r\n", Answer::Unknown("ERR disk")),
        ] {
            assert_eq!(decode(reply), Ok(Decoded::Complete { answer, bytes: reply.len() }));
            for cut in 0..reply.len() {
                let Ok(Decoded::Incomplete { bytes }) = decode(&reply[..cut]) else { panic!() };
                assert!(cut < bytes && bytes <= reply.len());
            }
        }
    }

    #[test]
    fn what_is_not_a_reply_is_an_error() {
        let endless = [b'+'; LINE_BYTES_MAX];
        let huge = b"$99999999999999999999999\r\n";
        for bytes in [&b"HTTP/1.1 400\r\n"[..], b"\n", b"$\r\n", b"$1\r\nabc", huge, &endless] {
            assert_eq!(decode(bytes), Err(NOT_RESP));
        }
    }
}
