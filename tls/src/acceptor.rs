//! A node's side of TLS, and which certificate it shows to whom.

use std::net::IpAddr;
use std::sync::{Arc, RwLock};

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{PrivateKeyDer, UnixTime};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{ServerConfig, ServerConnection};

use crate::trust::{certificates, roots};
use crate::{Authority, Error, NODE_NAME, Session, provider};

const POISONED: &str = "nothing panics while it holds the lock";

#[derive(Clone, Debug)]
pub struct Acceptor {
    config: Arc<ServerConfig>,
    certificates: Arc<Certificates>,
}

#[derive(Debug)]
struct Certificates {
    own: Arc<CertifiedKey>,
    operators: RwLock<Option<Arc<CertifiedKey>>>,
}

impl ResolvesServerCert for Certificates {
    /// Peers, and clients that trust the cluster's own CA, ask for the name that it gives out.
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let operators = self.operators.read().expect(POISONED).clone();
        operators.filter(|_| hello.server_name() != Some(NODE_NAME)).or(Some(self.own.clone()))
    }
}

impl Acceptor {
    /// `seed` makes the node's key.
    pub fn new(authority: &Authority, seed: [u8; 32], addresses: &[IpAddr]) -> Self {
        let own = authority.certify(seed, addresses).into();
        let certificates = Arc::new(Certificates { own, operators: RwLock::default() });
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .expect("the ciphers are those of TLS 1.3")
            .with_no_client_auth()
            .with_cert_resolver(certificates.clone());
        config.send_tls13_tickets = 0;
        Self { config: config.into(), certificates }
    }

    pub fn accept(&self) -> Session {
        Session::new(ServerConnection::new(self.config.clone()).expect("it has a certificate"))
    }

    /// Shows an operator's certificate on new connections, if it fits its key and a client that
    /// trusts `ca` would accept it at `address` now. All three are PEM.
    pub fn present(&self, [chain, key, ca]: [&[u8]; 3], address: IpAddr) -> Result<(), Error> {
        let unusable =
            |part: &str, cause: &dyn std::fmt::Display| Error::Unusable(format!("{part}: {cause}"));
        let chain = certificates(chain).map_err(|error| unusable("the certificate", &error))?;
        // The parser's own errors may quote the key.
        let key = PrivateKeyDer::from_pem_slice(key)
            .map_err(|_| unusable("the key", &"it holds no unencrypted private key in PEM form"))?;
        let roots = roots(ca).map_err(|error| unusable("the CA", &error))?;
        WebPkiServerVerifier::builder_with_provider(roots.into(), provider())
            .build()
            .map_err(|error| unusable("the CA", &error))?
            .verify_server_cert(&chain[0], &chain[1..], &address.into(), &[], UnixTime::now())
            .map_err(|error| unusable("clients that trust the CA would refuse it", &error))?;
        let certified = CertifiedKey::from_der(chain, key, &provider())
            .map_err(|error| unusable("the key does not fit the certificate", &error))?;
        *self.certificates.operators.write().expect(POISONED) = Some(certified.into());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ADDRESS: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 1));

    /// What arrives, and what crossed the wire, when bytes are handed over `piece` at a time.
    fn carry(trusted: u8, message: &[u8], piece: usize) -> (Result<Vec<u8>, Error>, Vec<u8>) {
        let mut client = Authority::new([trusted; 32]).trust().dial(ADDRESS);
        let mut node = Acceptor::new(&Authority::new([1; 32]), [9; 32], &[]).accept();
        let (mut arrived, mut wire) = (Vec::new(), Vec::new());
        let mut pass = |from: &mut Session, plain: &[u8], to: &mut Session| {
            let start = wire.len();
            from.seal(plain, &mut wire);
            wire[start..].chunks(piece).try_for_each(|bytes| to.open(bytes, &mut arrived).map(drop))
        };
        let passed = pass(&mut client, message, &mut node)
            .and_then(|()| pass(&mut node, &[], &mut client))
            .and_then(|()| pass(&mut client, &[], &mut node));
        (passed.map(|()| arrived), wire)
    }

    #[test]
    fn bytes_arrive_whole_however_they_are_cut_and_never_in_the_clear() {
        let message = b"ledger".repeat(20_000);
        for piece in [1, 4097, usize::MAX] {
            let (arrived, wire) = carry(1, &message, piece);
            assert!(arrived.unwrap() == message);
            assert!(!wire.windows(6).any(|bytes| bytes == b"ledger"));
        }
    }

    #[test]
    fn another_clusters_node_is_sent_nothing() {
        let (arrived, wire) = carry(2, &[7; 100_000], usize::MAX);
        assert!(matches!(arrived, Err(Error::Untrusted)));
        assert!(wire.len() < 8000);
    }

    #[test]
    fn a_seed_always_gives_the_same_authority() {
        assert_eq!(Authority::new([1; 32]).pem(), Authority::new([1; 32]).pem());
    }
}
