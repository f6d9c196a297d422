//! The secret that a cluster's nodes share, proofs of knowing it that do not reveal it, and all that
//! is derived from it: the cluster's CA, the nodes' keys and the tokens.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use hmac::{Hmac, KeyInit, Mac};
use ringkv_env::Core;
use ringkv_tls::{Acceptor, Authority};
use ringkv_wire::{Credential, GrantId, NodeId};
use sha2::Sha256;

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Secret([u8; 32]);

/// Whom a token was made for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Bearer {
    Admin,
    Client(GrantId),
}

/// A token is this, its bearer, an underscore and a proof of all that.
const TOKEN_PREFIX: &str = "rkv_";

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

    /// What `ca.pem` holds.
    pub fn ca_pem(&self) -> String {
        self.authority().pem()
    }

    pub fn admin_token(&self) -> Credential {
        self.token(Bearer::Admin)
    }

    pub(super) fn authority(&self) -> Authority {
        Authority::new(self.prove(b"CA key"))
    }

    pub(crate) fn acceptor(&self, node: NodeId, addresses: &[IpAddr]) -> Acceptor {
        Acceptor::new(&self.authority(), self.prove(format!("key of {node}").as_bytes()), addresses)
    }

    pub(crate) fn token(&self, bearer: Bearer) -> Credential {
        let claim = match bearer {
            Bearer::Admin => format!("{TOKEN_PREFIX}admin"),
            Bearer::Client(id) => format!("{TOKEN_PREFIX}{id}"),
        };
        let token = format!("{claim}_{}", hex::encode(self.prove(claim.as_bytes())));
        token.parse().expect("it is one word")
    }

    /// `None` unless this secret made the token, which may since have been revoked.
    pub(crate) fn bearer_of(&self, token: &str) -> Option<Bearer> {
        let (claim, proof) = token.rsplit_once('_')?;
        let bearer = match claim.strip_prefix(TOKEN_PREFIX)? {
            "admin" => Bearer::Admin,
            id => Bearer::Client(id.parse().ok()?),
        };
        self.accepts(claim.as_bytes(), &hex::decode(proof).ok()?).then_some(bearer)
    }

    /// Each use has a start of its own, so that no proof serves another purpose.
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

#[cfg(test)]
mod tests {
    use ringkv_sim_world::fuzz;

    use super::*;

    const SECRET: Secret = Secret([0xa7; 32]);

    #[test]
    fn any_token_is_refused_or_names_its_own_bearer() {
        for bearer in [Bearer::Admin, Bearer::Client(GrantId(42))] {
            fuzz(SECRET.token(bearer).reveal().as_bytes(), |bytes| {
                let text = String::from_utf8_lossy(bytes);
                let found = SECRET.bearer_of(&text);
                assert!(found.is_none_or(|it| it == bearer && text.parse::<Credential>().is_ok()));
                found.is_some()
            });
        }
    }

    #[test]
    fn any_secret_file_is_refused_or_read_whole() {
        fuzz(SECRET.to_hex().as_bytes(), |bytes| {
            let text = String::from_utf8_lossy(bytes);
            let secret = text.parse::<Secret>();
            secret.inspect(|it| assert!(it.to_hex().eq_ignore_ascii_case(text.trim()))).is_ok()
        });
    }
}
