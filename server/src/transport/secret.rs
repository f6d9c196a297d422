//! The secret that a cluster's nodes share, and proofs of knowing it that do not reveal it.

use std::fmt;
use std::str::FromStr;

use hmac::{Hmac, KeyInit, Mac};
use ringkv_env::Core;
use sha2::Sha256;

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Secret([u8; 32]);

pub(super) fn random_bytes<const BYTES: usize>(core: &impl Core) -> [u8; BYTES] {
    let mut bytes = [0; BYTES];
    bytes.as_chunks_mut().0.fill_with(|| core.random().to_le_bytes());
    bytes
}

impl Secret {
    pub(crate) fn generate(core: &impl Core) -> Self {
        Self(random_bytes(core))
    }

    /// The text of a secret file.
    pub fn to_hex(&self) -> String {
        hex::encode(self.0)
    }

    fn mac(&self, transcript: &[u8]) -> Hmac<Sha256> {
        Hmac::new_from_slice(&self.0).expect("HMAC takes any key").chain_update(transcript)
    }

    pub(super) fn prove(&self, transcript: &[u8]) -> [u8; 32] {
        self.mac(transcript).finalize().into_bytes().into()
    }

    /// Compares in constant time.
    pub(super) fn accepts(&self, transcript: &[u8], proof: &[u8]) -> bool {
        self.mac(transcript).verify_slice(proof).is_ok()
    }
}

impl FromStr for Secret {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut bytes = [0; 32];
        hex::decode_to_slice(text.trim(), &mut bytes)
            .map_err(|_| "a cluster secret is 64 hex digits; copy cluster.secret from a member")?;
        Ok(Self(bytes))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}
