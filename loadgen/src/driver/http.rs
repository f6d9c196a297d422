//! As much of ringkv's HTTP interface as gets and puts need.

use std::net::SocketAddr;

use httparse::{EMPTY_HEADER, Response, Status};
use ringkv_client::Level;
use ringkv_client::limits::VALUE_BYTES_MAX;

use super::pipelined::{Codec, Decoded};
use crate::answer::Answer;
use crate::value::{KEY_BYTES, Value};

const HEADERS_MAX: usize = 32;
const HEAD_BYTES_MAX: usize = 8 << 10;
const NOT_HTTP: &str = "its reply is not one of ringkv's plain HTTP port; check the address";

#[derive(Clone)]
pub(crate) struct Http {
    /// From the end of the request's target to the end of its `Host` line.
    version_and_host: String,
}

impl Http {
    pub(crate) fn new(address: SocketAddr) -> Self {
        Self { version_and_host: format!(" HTTP/1.1\r\nHost: {address}\r\n") }
    }
}

impl Codec for Http {
    fn encode(
        &self,
        out: &mut Vec<u8>,
        key: &[u8; KEY_BYTES],
        value: Option<Value>,
        level: Option<Level>,
    ) {
        out.extend_from_slice(if value.is_some() { b"PUT /kv/" } else { b"GET /kv/" });
        out.extend_from_slice(key);
        if let Some(level) = level {
            out.extend_from_slice(format!("?consistency={level}").as_bytes());
        }
        out.extend_from_slice(self.version_and_host.as_bytes());
        let Some(value) = value else { return out.extend_from_slice(b"\r\n") };
        out.extend_from_slice(b"Content-Length: ");
        out.extend_from_slice(itoa::Buffer::new().format(value.bytes).as_bytes());
        out.extend_from_slice(b"\r\n\r\n");
        value.append_to(out);
    }

    fn decode(buffer: &[u8]) -> Result<Decoded<'_>, &'static str> {
        let mut headers = [EMPTY_HEADER; HEADERS_MAX];
        let mut response = Response::new(&mut headers);
        let head_bytes = match response.parse(buffer) {
            Ok(Status::Complete(bytes)) => bytes,
            Ok(Status::Partial) if buffer.len() < HEAD_BYTES_MAX => {
                return Ok(Decoded::Incomplete { bytes: buffer.len() + 1 });
            }
            Ok(Status::Partial) | Err(_) => return Err(NOT_HTTP),
        };
        let bytes = head_bytes + body_bytes(&response).ok_or(NOT_HTTP)?;
        let Some(body) = buffer.get(head_bytes..bytes) else {
            return Ok(Decoded::Incomplete { bytes });
        };
        let why = || str::from_utf8(body).map_err(|_| NOT_HTTP);
        let answer = match response.code {
            Some(200) => Answer::Found(body),
            Some(204) => Answer::Done,
            Some(404) => Answer::Absent,
            Some(400..500 | 503) => Answer::Refused(why()?),
            _ => Answer::Unknown(why()?),
        };
        Ok(Decoded::Complete { answer, bytes })
    }
}

fn body_bytes(response: &Response<'_, '_>) -> Option<usize> {
    if response.code == Some(204) {
        return Some(0);
    }
    let mut headers = response.headers.iter();
    let length = headers.find(|header| header.name.eq_ignore_ascii_case("content-length"))?;
    str::from_utf8(length.value).ok()?.parse().ok().filter(|&bytes| bytes <= VALUE_BYTES_MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_cut_anywhere_asks_for_more_but_never_past_its_end() {
        for (reply, answer) in [
            (&b"HTTP/1.1 204 No Content\r\n\r\n"[..], Answer::Done),
            (b"HTTP/1.1 200 OK\r\ncontent-length: 4\r\n\r\n\r\n\r\n", Answer::Found(b"\r\n\r\n")),
            (b"HTTP/1.1 404 Not Found\r\nContent-Length: 2\r\n\r\n{}", Answer::Absent),
            (b"HTTP/1.1 503 Busy\r\ncontent-length: 2\r\n\r\nno", Answer::Refused("no")),
            (b"HTTP/1.1 504 Late\r\ncontent-length: 2\r\n\r\neh", Answer::Unknown("eh")),
        ] {
            assert_eq!(Http::decode(reply), Ok(Decoded::Complete { answer, bytes: reply.len() }));
            for cut in 0..reply.len() {
                let Ok(Decoded::Incomplete { bytes }) = Http::decode(&reply[..cut]) else {
                    panic!("{cut}")
                };
                assert!(cut < bytes && bytes <= reply.len());
            }
        }
    }

    #[test]
    fn a_reply_of_unknown_or_absurd_length_is_an_error() {
        let huge = b"HTTP/1.1 200 OK\r\ncontent-length: 99999999999\r\n\r\n";
        for bytes in [&b"+OK\r\n"[..], b"HTTP/1.1 200 OK\r\n\r\n", huge] {
            assert_eq!(Http::decode(bytes), Err(NOT_HTTP));
        }
    }
}
