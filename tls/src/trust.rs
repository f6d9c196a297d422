//! Whose certificates a dialler accepts.

use std::net::IpAddr;
use std::sync::Arc;

use rustls::client::Resumption;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, ClientConnection, RootCertStore};

use crate::{AUTHORITY_NAME, Error, NODE_NAME, Session, provider};

#[derive(Clone, Debug)]
pub struct Trust {
    config: Arc<ClientConfig>,
    /// A cluster's own CA signs for nothing but its nodes. Any other must vouch for the address.
    is_of_a_cluster: bool,
}

pub(crate) fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, Error> {
    match CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>() {
        Ok(found) if !found.is_empty() => Ok(found),
        _ => Err(Error::Unusable("it holds no whole certificate in PEM form".into())),
    }
}

pub(crate) fn roots(pem: &[u8]) -> Result<RootCertStore, Error> {
    let mut roots = RootCertStore::empty();
    certificates(pem)?.into_iter().try_for_each(|certificate| roots.add(certificate))?;
    Ok(roots)
}

impl Trust {
    /// From one or more CA certificates.
    pub fn from_pem(pem: &[u8]) -> Result<Self, Error> {
        let roots = roots(pem)?;
        let is_of_a_cluster =
            roots.roots.iter().all(|root| root.subject.ends_with(AUTHORITY_NAME.as_bytes()));
        let mut config = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        config.resumption = Resumption::disabled();
        Ok(Self { config: config.into(), is_of_a_cluster })
    }

    pub fn dial(&self, address: IpAddr) -> Session {
        let name = match self.is_of_a_cluster {
            true => ServerName::try_from(NODE_NAME).expect("it is a DNS name"),
            false => address.into(),
        };
        let connection = ClientConnection::new(self.config.clone(), name);
        Session::new(connection.expect("the system has random numbers"))
    }
}
