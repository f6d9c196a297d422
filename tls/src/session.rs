//! One connection's encryption.

use std::fmt;
use std::io::{BufRead, Write};

use rustls::Connection;

use crate::Error;

pub struct Session(Box<Connection>);

impl Session {
    pub(crate) fn new(connection: impl Into<Connection>) -> Self {
        let mut connection = connection.into();
        connection.set_buffer_limit(None);
        Self(connection.into())
    }

    pub fn is_handshaking(&self) -> bool {
        self.0.is_handshaking()
    }

    /// Whether [`Session::seal`] has bytes of the protocol's own to give.
    pub fn has_output(&self) -> bool {
        self.0.wants_write()
    }

    /// Appends all that is to be sent to `out`. Until the other side has shown its certificate,
    /// `plain` is held back.
    pub fn seal(&mut self, plain: &[u8], out: &mut Vec<u8>) {
        self.0.writer().write_all(plain).expect("the buffer has no limit");
        while self.0.wants_write() {
            self.0.write_tls(out).expect("a vector takes everything");
        }
    }

    /// Takes the stream's next bytes, cut anywhere, and appends the records that they complete to
    /// `plain`. False means that the other side has ended the stream.
    pub fn open(&mut self, mut sealed: &[u8], plain: &mut Vec<u8>) -> Result<bool, Error> {
        plain.reserve(sealed.len());
        while !sealed.is_empty() {
            let taken = self.0.read_tls(&mut sealed);
            taken.map_err(|error| rustls::Error::General(error.to_string()))?;
            let state = self.0.process_new_packets()?;
            let mut reader = self.0.reader();
            while let Ok(chunk @ [_, ..]) = reader.fill_buf() {
                let length = chunk.len();
                plain.extend_from_slice(chunk);
                reader.consume(length);
            }
            if state.peer_has_closed() {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Session(..)")
    }
}
