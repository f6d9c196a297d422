use std::io;
use std::path::Path;
use std::sync::Arc;

/// Why the engine could not do something, and what to do about it.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("the commit log's queue is full: writes arrive faster than the disk takes them; retry")]
    Overloaded,
    #[error("the write is {0} bytes, more than one log record holds; split it")]
    TooLarge(usize),
    #[error("the disk that holds {0:?} is full; free some space and writes resume by themselves")]
    DiskFull(Arc<Path>),
    #[error("the storage engine is shutting down; retry on another node or after the restart")]
    Closed,
    #[error("could not {action} {path:?}: {cause}; check the disk and the file's permissions")]
    Io { action: &'static str, path: Arc<Path>, cause: Arc<io::Error> },
    #[error(
        "{path:?} is damaged at offset {offset}: {cause}; other replicas serve it until this one has healed from them, and without any it takes a backup or `ringkv repair --accept-loss`"
    )]
    Damaged { path: Arc<Path>, offset: u64, cause: &'static str },
}

impl Error {
    /// Whether the same request may well succeed once the load has eased.
    pub fn is_overload(&self) -> bool {
        matches!(self, Self::Overloaded)
    }

    pub(crate) fn io(action: &'static str, path: &Path, cause: io::Error) -> Self {
        match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                Self::DiskFull(path.into())
            }
            _ => Self::Io { action, path: path.into(), cause: Arc::new(cause) },
        }
    }
}

/// Names the action and the file of a failed disk call.
pub(crate) trait During<T> {
    fn during(self, action: &'static str, path: &Path) -> Result<T, Error>;
}

impl<T> During<T> for io::Result<T> {
    fn during(self, action: &'static str, path: &Path) -> Result<T, Error> {
        self.map_err(|cause| Error::io(action, path, cause))
    }
}

/// For calls whose goal is met if the file is not there.
pub(crate) fn unless_missing(result: io::Result<()>) -> io::Result<()> {
    result
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
