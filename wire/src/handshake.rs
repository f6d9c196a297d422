//! How a connection starts, on the client port and on the peer port. On a secure node all of it is
//! inside TLS.
//!
//! 1. Each side sends the [`PREAMBLE`], whose layout never changes, so that any two versions can
//!    at least tell each other apart.
//! 2. The dialler sends a [`Hello`] frame, and nothing more until it is answered.
//! 3. The node answers with a [`Greeting`] frame.
//! 4. On the peer port each side then proves that it knows the cluster secret: see [`crate::peer`].

use rkyv::{Archive, Deserialize, Serialize};

use crate::frame::{self, Decoded, FrameError, Head};
use crate::limits::HANDSHAKE_BYTES_MAX;
use crate::{ClusterId, Credential, Epoch, NodeId};

pub const PROTOCOL_VERSION: u16 = 2;

/// `ringkv`, then the protocol version, little-endian.
pub const PREAMBLE: [u8; 8] = {
    let [low, high] = PROTOCOL_VERSION.to_le_bytes();
    [b'r', b'i', b'n', b'g', b'k', b'v', low, high]
};
const MAGIC_BYTES: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HandshakeError {
    #[error("the other side does not speak the ringkv protocol; check the address and port")]
    NotRingkv,
    #[error(
        "the other side speaks protocol version {0} and this one version {PROTOCOL_VERSION}; upgrade the older of the two"
    )]
    Version(u16),
    #[error(transparent)]
    Frame(#[from] FrameError),
}

#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Hello {
    /// The node refuses if it belongs to another cluster. `None` until the dialler knows one.
    pub cluster: Option<ClusterId>,
    /// The node refuses if it is another node.
    pub node: Option<NodeId>,
    pub purpose: Purpose,
}

#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub enum Purpose {
    /// Client requests for this shard. A number past the node's count wraps around. A token is
    /// sent only inside TLS.
    Client { shard: u16, token: Option<Credential> },
    /// Replica requests for this shard, which wraps likewise.
    Replication { shard: u16, challenge: [u8; 16] },
    /// Requests for the control core.
    Control { challenge: [u8; 16] },
}

#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub enum Greeting {
    Welcome(Welcome),
    /// Says why, for people. The node then closes the connection.
    Refused(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Welcome {
    pub cluster: ClusterId,
    pub node: NodeId,
    pub epoch: Epoch,
    /// How many shards the node runs, which holds for as long as this connection lasts.
    pub shards: u16,
}

/// Appends a side's opening: the preamble and its first frame.
pub fn encode_opening(out: &mut Vec<u8>, head: &impl Head, body: &[u8]) {
    out.extend_from_slice(&PREAMBLE);
    frame::encode(out, 0, head, body);
}

/// Reads a side's opening. The byte counts include the preamble.
pub fn decode_opening<H: Head>(buffer: &[u8]) -> Result<Decoded<'_, H>, HandshakeError> {
    if !PREAMBLE.starts_with(&buffer[..buffer.len().min(MAGIC_BYTES)]) {
        return Err(HandshakeError::NotRingkv);
    }
    let Some((&[.., low, high], rest)) = buffer.split_first_chunk::<8>() else {
        return Ok(Decoded::Incomplete { bytes: PREAMBLE.len() });
    };
    let version = u16::from_le_bytes([low, high]);
    if version != PROTOCOL_VERSION {
        return Err(HandshakeError::Version(version));
    }
    let mut decoded = frame::decode(rest, HANDSHAKE_BYTES_MAX)?;
    let (Decoded::Complete { bytes, .. } | Decoded::Incomplete { bytes }) = &mut decoded;
    *bytes += PREAMBLE.len();
    Ok(decoded)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strangers_and_other_versions_are_told_apart() {
        assert_eq!(decode_opening::<Hello>(b"GET"), Err(HandshakeError::NotRingkv));
        assert_eq!(decode_opening::<Hello>(b"ringkv\x01\x00"), Err(HandshakeError::Version(1)));
        assert_eq!(decode_opening::<Hello>(b"ring"), Ok(Decoded::Incomplete { bytes: 8 }));
    }
}
