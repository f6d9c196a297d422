//! Working out where a node listens and where others reach it.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};

use crate::{Listen, NodeError};

const DEFAULT: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 7400));
const PEER_PORT_OFFSET: u16 = 1;
const HTTP_PORT_OFFSET: u16 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(super) struct Addresses {
    pub(super) client: SocketAddr,
    pub(super) peer: SocketAddr,
    pub(super) http: SocketAddr,
    pub(super) advertise: SocketAddr,
    pub(super) peer_advertise: SocketAddr,
}

fn above(address: SocketAddr, offset: u16) -> Result<SocketAddr, NodeError> {
    let port = address.port().checked_add(offset).ok_or_else(|| {
        NodeError::Settings(format!(
            "{address} leaves no room for the two ports above it; pick a lower one"
        ))
    })?;
    Ok(SocketAddr::new(address.ip(), port))
}

impl Listen {
    /// The client and peer addresses that a new node would give its cluster.
    pub fn advertised(&self) -> Result<(SocketAddr, SocketAddr), NodeError> {
        Addresses::resolve(self, None)
            .map(|addresses| (addresses.advertise, addresses.peer_advertise))
    }
}

impl Addresses {
    /// The last run's choices hold for as long as what they were chosen with is unchanged.
    pub(super) fn resolve(given: &Listen, last: Option<Self>) -> Result<Self, NodeError> {
        let client = given.client.or(last.map(|last| last.client)).unwrap_or(DEFAULT);
        let last = last.filter(|last| last.client == client);
        let or_above =
            |chosen: Option<SocketAddr>, offset| chosen.map_or_else(|| above(client, offset), Ok);
        let peer = or_above(given.peer.or(last.map(|last| last.peer)), PEER_PORT_OFFSET)?;
        let http = or_above(given.http.or(last.map(|last| last.http)), HTTP_PORT_OFFSET)?;
        let advertise = given.advertise.or(last.map(|last| last.advertise)).unwrap_or(client);

        let last = last.filter(|last| (last.peer, last.advertise) == (peer, advertise));
        let peer_advertise = match given.peer_advertise.or(last.map(|last| last.peer_advertise)) {
            Some(chosen) => chosen,
            None if given.peer.is_none() => above(advertise, PEER_PORT_OFFSET)?,
            None if peer.ip().is_unspecified() => SocketAddr::new(advertise.ip(), peer.port()),
            None => peer,
        };

        let addresses = Self { client, peer, http, advertise, peer_advertise };
        addresses.vet(given.insecure_plaintext).map_err(NodeError::Settings)?;
        Ok(addresses)
    }

    fn vet(&self, insecure_plaintext: bool) -> Result<(), String> {
        let listening = [self.client, self.peer, self.http];
        let advertised = [self.advertise, self.peer_advertise];
        if let Some(address) = listening.iter().chain(&advertised).find(|at| at.port() == 0) {
            return Err(format!(
                "{address} has no port; others must find the node again, so name one"
            ));
        }
        if let Some(address) = listening.iter().find(|at| !at.ip().to_canonical().is_loopback())
            && !insecure_plaintext
        {
            return Err(format!(
                "{address} is beyond loopback, and this version has no encryption or client credentials: anyone who can reach it could read and write all data. Listen on 127.0.0.1, or pass --insecure-plaintext on a network that you trust"
            ));
        }
        if let Some(address) = advertised.iter().find(|at| at.ip().is_unspecified()) {
            return Err(format!(
                "others cannot connect to {address}; pass --advertise with an address that they can reach"
            ));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(text: &str) -> Option<SocketAddr> {
        Some(text.parse().unwrap())
    }

    #[test]
    fn a_restart_keeps_the_last_ports_unless_the_client_address_moved() {
        let first =
            Listen { client: at("127.0.0.1:10"), peer: at("127.0.0.1:50"), ..Listen::default() };
        let last = Addresses::resolve(&first, None).unwrap();
        assert_eq!((last.peer_advertise.port(), last.http.port()), (50, 12));
        assert_eq!(Addresses::resolve(&Listen::default(), Some(last)).unwrap(), last);

        let moved = Listen { client: at("127.0.0.1:20"), ..Listen::default() };
        assert_eq!(Addresses::resolve(&moved, Some(last)).unwrap().peer_advertise.port(), 21);
    }

    #[test]
    fn each_port_beyond_loopback_needs_consent() {
        let (open, safe) = (at("192.0.2.1:9"), Listen::default());
        for given in [
            Listen { client: open, ..safe },
            Listen { peer: open, ..safe },
            Listen { http: open, ..safe },
        ] {
            let refusal = Addresses::resolve(&given, None).unwrap_err().to_string();
            assert!(refusal.contains("--insecure-plaintext"), "{refusal}");
            assert!(
                Addresses::resolve(&Listen { insecure_plaintext: true, ..given }, None).is_ok()
            );
        }
    }

    #[test]
    fn listening_everywhere_needs_an_address_to_advertise() {
        let given =
            Listen { client: at("0.0.0.0:10"), insecure_plaintext: true, ..Listen::default() };
        assert!(Addresses::resolve(&given, None).unwrap_err().to_string().contains("--advertise"));
        let resolved = Addresses::resolve(&Listen { advertise: at("192.0.2.1:10"), ..given }, None);
        assert_eq!(Some(resolved.unwrap().peer_advertise), at("192.0.2.1:11"));
    }
}
