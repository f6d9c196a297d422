//! Cutting a socket's bytes into frames, which are read where they lie.

use ringkv_env::Socket;
use ringkv_wire::frame::{self, Decoded, Frame, FrameError, HEADER_BYTES, Head, Skimmer};
use ringkv_wire::handshake::{HandshakeError, decode_opening};

use smallvec::SmallVec;

use super::TransportError;

pub(crate) type Frames<'a, H> = SmallVec<Frame<'a, H>, 32>;

#[derive(Default)]
pub(crate) struct Reader {
    buffer: Vec<u8>,
    consumed: usize,
    /// How long the frame after `consumed` is known to be at least.
    wanted: usize,
}

impl Reader {
    /// The next frame, or `None` when it is time to [`Reader::fill`].
    #[inline]
    pub(crate) fn next<H: Head>(
        &mut self,
        bytes_max: usize,
    ) -> Result<Option<Frame<'_, H>>, FrameError> {
        self.take(|bytes| frame::decode(bytes, bytes_max))
    }

    /// Adds some of the next frames. Says whether it is time to [`Reader::fill`] after them.
    #[inline]
    pub(crate) fn next_few<'a, H: Head>(
        &'a mut self,
        bytes_max: usize,
        frames: &mut Frames<'a, H>,
    ) -> Result<bool, FrameError> {
        let Self { buffer, consumed, wanted } = self;
        while frames.len() < Frames::<H>::inline_size() {
            match frame::decode(&buffer[*consumed..], bytes_max) {
                Ok(Decoded::Complete { frame, bytes }) => {
                    *consumed += bytes;
                    frames.push(frame);
                }
                Ok(Decoded::Incomplete { bytes }) => {
                    *wanted = bytes;
                    return Ok(true);
                }
                Err(error) if frames.is_empty() => return Err(error),
                // The next call meets it again, once the frames before it have been served.
                Err(_) => break,
            }
        }
        Ok(false)
    }

    /// As [`Reader::next`], for the first frame of a connection.
    pub(super) fn opening<H: Head>(&mut self) -> Result<Option<Frame<'_, H>>, HandshakeError> {
        self.take(decode_opening)
    }

    #[inline]
    fn take<'a, H, E>(
        &'a mut self,
        decode: impl FnOnce(&'a [u8]) -> Result<Decoded<'a, H>, E>,
    ) -> Result<Option<Frame<'a, H>>, E> {
        match decode(&self.buffer[self.consumed..])? {
            Decoded::Complete { frame, bytes } => {
                self.consumed += bytes;
                Ok(Some(frame))
            }
            Decoded::Incomplete { bytes } => {
                self.wanted = bytes;
                Ok(None)
            }
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.consumed == self.buffer.len()
    }

    /// Frees the frames that have been read, which may be large, and gives their length.
    pub(crate) fn release(&mut self) -> usize {
        self.buffer = self.buffer[self.consumed..].to_vec();
        std::mem::take(&mut self.consumed)
    }

    /// How much the next [`Reader::fill`] will hold.
    pub(crate) fn wanted_bytes(&self) -> usize {
        self.wanted
    }

    pub(crate) fn held_bytes(&self) -> usize {
        self.buffer.capacity()
    }

    /// Lets the unfinished frame pass without holding it, and gives its id. Gives `None`, and frees
    /// what it can, if not even the header is there.
    pub(crate) async fn skip<H: Head>(
        &mut self,
        socket: &impl Socket,
    ) -> Result<Option<u64>, TransportError> {
        let Some(header) = self.buffer[self.consumed..].first_chunk() else {
            self.release();
            return self.fill(socket).await.map(|()| None);
        };
        let mut skimmer = Skimmer::new::<H>(header);
        (self.consumed, self.wanted) = (self.consumed + HEADER_BYTES, 1);
        loop {
            self.consumed += skimmer.take(&self.buffer[self.consumed..]);
            match skimmer.id()? {
                None => self.release(),
                id => return Ok(id),
            };
            self.fill(socket).await?;
        }
    }

    /// Receives until another try at a frame can get further. Dropping it loses nothing.
    pub(crate) async fn fill(&mut self, socket: &impl Socket) -> Result<(), TransportError> {
        self.buffer.drain(..std::mem::take(&mut self.consumed));
        if !self.buffer.is_empty() {
            self.buffer.reserve(self.wanted.saturating_sub(self.buffer.len()));
        }
        loop {
            if socket.receive(&mut self.buffer).await? == 0 {
                return Err(TransportError::Closed);
            }
            if self.buffer.len() >= self.wanted {
                return Ok(());
            }
        }
    }
}
