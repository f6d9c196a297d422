//! The parts of a data directory that belong to the process: its lock, and copies of its
//! credentials for people.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result, bail};
use ringkv_server::{NodeError, Secret};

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

/// All come from the secret in the node's state, so they need no sync: each start puts them right.
pub(crate) fn publish(dir: &Path, secret: &Secret) -> Result<(), NodeError> {
    let files = [
        (SECRET_FILE, secret.to_hex() + "\n", 0o600),
        ("admin.token", format!("{}\n", secret.admin_token().reveal()), 0o600),
        ("ca.pem", secret.ca_pem(), 0o644),
    ];
    files.into_iter().try_for_each(|(name, text, mode)| {
        let path = dir.join(name);
        replace(&path, &text, mode).map_err(|source| NodeError::File { path, source })
    })
}

fn replace(path: &Path, text: &str, mode: u32) -> io::Result<()> {
    if fs::read(path).is_ok_and(|there| there == text.as_bytes()) {
        return Ok(());
    }
    let draft = path.with_extension("new");
    let mut file =
        File::options().write(true).create(true).truncate(true).mode(mode).open(&draft)?;
    file.write_all(text.as_bytes())?;
    fs::rename(draft, path)
}
