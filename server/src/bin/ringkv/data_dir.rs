//! The parts of a data directory that belong to the process: its lock, and the secret for joiners.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result, bail};
use ringkv_server::Secret;

pub(crate) const SECRET_FILE: &str = "cluster.secret";

/// Creates the directory if need be, and keeps other nodes out until the file is dropped.
pub(crate) fn claim(dir: &Path) -> Result<File> {
    let open = || {
        let missing = dir.ancestors().take_while(|dir| !dir.exists()).count();
        DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        // A power cut must not take away a new directory, with all that was synced inside it.
        dir.ancestors()
            .skip(1)
            .take(missing)
            .try_for_each(|parent| File::open(parent)?.sync_all())?;
        File::options().append(true).create(true).mode(0o600).open(dir.join("lock"))
    };
    let shown = dir.display();
    let lock = open().with_context(|| {
        format!("cannot use {shown} as the data directory; give --dir a directory that this user may write")
    })?;
    match lock.try_lock() {
        Ok(()) => Ok(lock),
        Err(TryLockError::WouldBlock) => {
            bail!(
                "the data directory {shown} is locked by a running node; stop it, or pick another --dir"
            )
        }
        Err(TryLockError::Error(error)) => Err(error).context(format!("cannot lock {shown}")),
    }
}

/// The node's own copy is in its state, so this one needs no sync: it is put right at each start.
pub(crate) fn publish_secret(dir: &Path, secret: &Secret) -> io::Result<()> {
    let (path, text) = (dir.join(SECRET_FILE), secret.to_hex() + "\n");
    if fs::read(&path).is_ok_and(|there| there == text.as_bytes()) {
        return Ok(());
    }
    let draft = path.with_extension("new");
    let mut file =
        File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    file.write_all(text.as_bytes())?;
    fs::rename(draft, path)
}
