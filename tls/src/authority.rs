//! A cluster's own CA. Every node derives the same one from a seed, so nothing is handed out.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose, SanType,
};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::sign::CertifiedKey;

use crate::{AUTHORITY_NAME, NODE_NAME, Trust, provider};

/// What comes before the seed in an Ed25519 key in PKCS #8 form (RFC 8410).
const KEY_PREFIX: [u8; 16] = [
    0x30, 0x2e, 0x02, 0x01, 0x00, 0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x04, 0x22, 0x04, 0x20,
];
const WELL_FORMED: &str = "any seed is a key, and the names are fixed";

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

fn key_of(seed: [u8; 32]) -> (KeyPair, PrivatePkcs8KeyDer<'static>) {
    let der = PrivatePkcs8KeyDer::from([&KEY_PREFIX[..], &seed].concat());
    (KeyPair::try_from(&der).expect(WELL_FORMED), der)
}

impl Authority {
    pub fn new(seed: [u8; 32]) -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, AUTHORITY_NAME);
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        Self(CertifiedIssuer::self_signed(params, key_of(seed).0).expect(WELL_FORMED))
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    pub fn trust(&self) -> Trust {
        Trust::from_pem(self.pem().as_bytes()).expect(WELL_FORMED)
    }

    /// HTTP clients check the address that they dialled, so it names those and loopback too.
    pub(crate) fn certify(&self, seed: [u8; 32], addresses: &[IpAddr]) -> CertifiedKey {
        let names = [NODE_NAME, "localhost"].map(String::from);
        let mut params = CertificateParams::new(names).expect(WELL_FORMED);
        let loopback = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
        let addresses = addresses.iter().chain(&loopback).filter(|ip| !ip.is_unspecified());
        params.subject_alt_names.extend(addresses.copied().map(SanType::IpAddress));
        params.distinguished_name.push(DnType::CommonName, "ringkv node");
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let (key, der) = key_of(seed);
        let chain = vec![params.signed_by(&key, &self.0).expect(WELL_FORMED).into()];
        CertifiedKey::from_der(chain, der.into(), &provider()).expect(WELL_FORMED)
    }
}
