//! TLS 1.3 on rustls, with no I/O of its own: bytes in and bytes out.
//!
//! A dialler gets a [`Session`] from a [`Trust`], and a node gets one from its `Acceptor`.

#[cfg(feature = "node")]
mod acceptor;
#[cfg(feature = "node")]
mod authority;
mod session;
mod trust;

use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::{self, cipher_suite};
use rustls::{CertificateError, InvalidMessage};

#[cfg(feature = "node")]
pub use self::{acceptor::Acceptor, authority::Authority};
pub use self::{session::Session, trust::Trust};

/// The first byte of every TLS connection.
pub const HANDSHAKE_RECORD: u8 = 0x16;
/// The subject of every cluster's own CA.
const AUTHORITY_NAME: &str = "ringkv cluster CA";
/// Every certificate of a cluster's own CA has this name, so it holds at any address.
const NODE_NAME: &str = "node.ringkv.invalid";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it does not use TLS; check the port, and that both sides are secure or neither is")]
    NotTls,
    #[error("its certificate is not from the trusted CA; use the ca.pem of its cluster")]
    Untrusted,
    #[error("TLS failed: {0}")]
    Protocol(rustls::Error),
    #[error("{0}")]
    Unusable(String),
}

impl From<rustls::Error> for Error {
    fn from(error: rustls::Error) -> Self {
        use CertificateError::{BadSignature, UnknownIssuer};
        match error {
            rustls::Error::InvalidMessage(InvalidMessage::InvalidContentType) => Self::NotTls,
            rustls::Error::InvalidCertificate(UnknownIssuer | BadSignature) => Self::Untrusted,
            other => Self::Protocol(other),
        }
    }
}

/// The fastest cipher comes first.
fn provider() -> Arc<CryptoProvider> {
    let cipher_suites = vec![
        cipher_suite::TLS13_AES_128_GCM_SHA256,
        cipher_suite::TLS13_AES_256_GCM_SHA384,
        cipher_suite::TLS13_CHACHA20_POLY1305_SHA256,
    ];
    CryptoProvider { cipher_suites, ..aws_lc_rs::default_provider() }.into()
}
