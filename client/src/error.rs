//! The ways in which an operation ends other than done.

use ringkv_wire::RowError;

/// Why an operation did not end as done. Act on its [`kind`](Error::kind); show its text to people.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: Box<str>,
    unreachable: bool,
}

/// What the caller should do next. The kind is never false.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ErrorKind {
    /// The request is wrong, and nothing changed. Fix it: the same request will fail again.
    Invalid,
    /// The cluster could not serve it, and nothing changed. It is safe to try again later.
    Refused,
    /// The change may have been made, or may yet appear. Read to find out, or write again.
    Unknown,
    /// The caller's own timestamp lost to a newer version, which stands.
    Superseded,
}

impl Error {
    /// Control characters in `message` are escaped, since parts of it come from the network.
    pub fn new(kind: ErrorKind, message: impl AsRef<str>) -> Self {
        Self { kind, message: printable(message.as_ref()).into(), unreachable: false }
    }

    /// An error of kind [`Invalid`](ErrorKind::Invalid). `message` should say how to mend the input.
    pub fn invalid(message: impl AsRef<str>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    /// Whether anything changed, and so what to do next.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether it was refused because no node that could serve it would connect or answer.
    pub fn is_unreachable(&self) -> bool {
        self.unreachable
    }

    pub(crate) fn unreachable(message: String) -> Self {
        Self { unreachable: true, ..Self::new(ErrorKind::Refused, message) }
    }
}

impl From<RowError> for Error {
    fn from(error: RowError) -> Self {
        Self::invalid(error.to_string())
    }
}

/// Escapes control characters, so that text from the network cannot drive a terminal.
pub fn printable(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            out.extend(character.escape_default());
        } else {
            out.push(character);
        }
    }
    out
}
