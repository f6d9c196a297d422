//! What a client needs to reach a secure cluster.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fs};

use ringkv_tls::Trust;
use ringkv_wire::Credential;

use crate::Error;

/// The CA that nodes are checked against, and the token that they are then shown. With no CA a
/// client does without TLS and sends no token, which is the default.
#[derive(Clone, Debug, Default)]
pub struct Credentials {
    pub(crate) trust: Option<Trust>,
    pub(crate) token: Option<Credential>,
}

fn token_from(source: &str, text: &str) -> Result<Credential, Error> {
    text.parse().map_err(|error| Error::invalid(format!("{source}: {error}")))
}

fn trust_from(source: &str, pem: &[u8]) -> Result<Trust, Error> {
    Trust::from_pem(pem).map_err(|error| Error::invalid(format!("{source}: {error}")))
}

fn from_file<T>(
    kind: &str,
    path: &Path,
    parse: impl Fn(&str, &[u8]) -> Result<T, Error>,
) -> Result<T, Error> {
    // A token given in place of its file's name must not end up in a message.
    let is_token = path.to_string_lossy().parse::<Credential>().is_ok();
    let source = if is_token {
        format!("the {kind} file (a token was given, not a path)")
    } else {
        format!("{kind} file {}", path.display())
    };
    parse(&source, &fs::read(path).map_err(|error| Error::invalid(format!("{source}: {error}")))?)
}

fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

fn load_trust(file: Option<&Path>) -> Result<Option<Trust>, Error> {
    let file = file.map(Path::to_owned).or_else(|| variable("RINGKV_CA_FILE").map(PathBuf::from));
    file.map(|path| from_file("CA", &path, trust_from)).transpose()
}

impl Credentials {
    /// From the text of a token and the PEM of one or more CA certificates.
    pub fn new(token: &str, ca_pem: &[u8]) -> Result<Self, Error> {
        Ok(Self {
            trust: Some(trust_from("the CA", ca_pem)?),
            token: Some(token_from("the token", token)?),
        })
    }

    /// Reads these files. In place of one that is left out it takes the token in `RINGKV_TOKEN`, or
    /// the file that `RINGKV_CA_FILE` names.
    pub fn load(token_file: Option<&Path>, ca_file: Option<&Path>) -> Result<Self, Error> {
        let token = match token_file {
            Some(path) => Some(from_file("token", path, |source, text| {
                token_from(source, &String::from_utf8_lossy(text))
            })),
            None => variable("RINGKV_TOKEN")
                .map(|text| token_from("RINGKV_TOKEN", &text.to_string_lossy())),
        };
        Ok(Self { trust: load_trust(ca_file)?, token: token.transpose()? })
    }

    /// As [`load`](Self::load), with the text of a token in place of its file.
    pub fn with_token(token: &str, ca_file: Option<&Path>) -> Result<Self, Error> {
        Ok(Self { trust: load_trust(ca_file)?, token: Some(token_from("the token", token)?) })
    }

    /// Whether there is a CA.
    pub fn uses_tls(&self) -> bool {
        self.trust.is_some()
    }
}
