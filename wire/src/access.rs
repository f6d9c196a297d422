//! Who may do what.

use std::fmt;
use std::str::FromStr;

use crate::{GrantId, Name, TableId};

const CREDENTIAL_BYTES_MAX: usize = 256;

/// The text of a client token or of the admin token. It has no `Display`, and `Debug` hides it.
#[derive(Clone, PartialEq, Eq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Credential(String);

/// What one client token allows. The token itself is stored nowhere.
#[derive(
    Clone,
    Debug,
    PartialEq,
    Eq,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
    serde::Serialize,
    serde::Deserialize,
)]
pub struct Grant {
    pub id: GrantId,
    /// Says whose it is, for people.
    pub name: Option<Name>,
    pub is_read_only: bool,
    /// `None` is every table.
    pub table: Option<TableId>,
}

impl Credential {
    pub fn reveal(&self) -> &str {
        &self.0
    }
}

impl FromStr for Credential {
    type Err = &'static str;

    /// White space around it is dropped, and so is a byte order mark.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim_start_matches('\u{feff}').trim();
        let is_word = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        match text.starts_with("rkv_") && is_word && text.len() <= CREDENTIAL_BYTES_MAX {
            true => Ok(Self(text.into())),
            false => Err(
                "this is not a token, which is one word that starts with rkv_; use admin.token or the output of `ringkv token create`",
            ),
        }
    }
}

impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Credential(..)")
    }
}
