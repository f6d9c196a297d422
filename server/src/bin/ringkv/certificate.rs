//! An operator's own certificate, which is read again whenever its files change.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use ringkv_tls::Acceptor;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The certificate, its key and its CA.
pub(crate) struct CertificateFiles(pub(crate) [PathBuf; 3]);

impl CertificateFiles {
    fn present(
        &self,
        acceptor: &Acceptor,
        address: IpAddr,
        shown: &mut Vec<Vec<u8>>,
    ) -> Result<bool, String> {
        let read = |path: &PathBuf| {
            std::fs::read(path).map_err(|error| format!("{}: {error}", path.display()))
        };
        let files = self.0.iter().map(read).collect::<Result<Vec<_>, _>>()?;
        if files == *shown {
            return Ok(false);
        }
        let presented = acceptor.present([&files[0], &files[1], &files[2]], address);
        presented.map_err(|error| format!("cannot use {}: {error}", self.0[0].display()))?;
        *shown = files;
        Ok(true)
    }

    /// Files that are unusable at the start are an error. Later they leave the last good ones in use.
    pub(crate) fn keep_presenting(self, acceptor: Acceptor, address: IpAddr) -> Result<(), String> {
        let (mut shown, mut last_error) = (Vec::new(), None);
        self.present(&acceptor, address, &mut shown)?;
        std::thread::spawn(move || {
            loop {
                std::thread::sleep(CHECK_INTERVAL);
                let outcome = self.present(&acceptor, address, &mut shown);
                match &outcome {
                    Ok(true) => tracing::info!("now using the new {}", self.0[0].display()),
                    Err(error) if last_error.as_ref() != Some(error) => {
                        tracing::warn!("{error}; the last certificate stays in use")
                    }
                    _ => {}
                }
                last_error = outcome.err();
            }
        });
        Ok(())
    }
}
