//! Working out where a node listens and where others reach it.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};

use crate::{Listen, NodeError, Security};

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
    pub(super) is_secure: bool,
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
    /// The client and peer addresses that a new node would give its cluster, and whether it would
    /// be secure.
    pub fn advertised(&self) -> Result<(SocketAddr, SocketAddr, bool), NodeError> {
        Addresses::resolve(self, None)
            .map(|addresses| (addresses.advertise, addresses.peer_advertise, addresses.is_secure))
    }
}

impl Addresses {
    /// The last run's choices hold for as long as what they were chosen with is unchanged.
    pub(super) fn resolve(given: &Listen, last: Option<Self>) -> Result<Self, NodeError> {
        let was_secure = last.is_some_and(|last| last.is_secure);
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

        let is_exposed = [client, peer, http, advertise, peer_advertise]
            .iter()
            .any(|at| !at.ip().to_canonical().is_loopback());
        let is_secure = match given.security {
            Security::AsNeeded => was_secure || is_exposed,
            chosen => chosen == Security::On,
        };
        let addresses = Self { client, peer, http, advertise, peer_advertise, is_secure };
        addresses.vet().map_err(NodeError::Settings)?;
        Ok(addresses)
    }

    fn vet(&self) -> Result<(), String> {
        let listening = [self.client, self.peer, self.http];
        let advertised = [self.advertise, self.peer_advertise];
        if let Some(address) = listening.iter().chain(&advertised).find(|at| at.port() == 0) {
            return Err(format!(
                "{address} has no port; others must find the node again, so name one"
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
    fn any_address_beyond_loopback_makes_a_node_secure_for_good() {
        let (open, safe) = (at("192.0.2.1:9"), Listen::default());
        for given in [
            Listen { client: open, ..safe },
            Listen { peer: open, ..safe },
            Listen { http: open, ..safe },
            Listen { advertise: open, ..safe },
            Listen { security: Security::On, ..safe },
        ] {
            let first = Addresses::resolve(&given, None).unwrap();
            let home = Listen { client: at("127.0.0.1:10"), ..safe };
            assert!(first.is_secure && Addresses::resolve(&home, Some(first)).unwrap().is_secure);
            let told =
                Addresses::resolve(&Listen { security: Security::Off, ..given }, Some(first));
            assert!(!told.unwrap().is_secure);
        }
        assert!(!Addresses::resolve(&safe, None).unwrap().is_secure);
    }

    #[test]
    fn listening_everywhere_needs_an_address_to_advertise() {
        let given = Listen { client: at("0.0.0.0:10"), ..Listen::default() };
        assert!(Addresses::resolve(&given, None).unwrap_err().to_string().contains("--advertise"));
        let resolved = Addresses::resolve(&Listen { advertise: at("192.0.2.1:10"), ..given }, None);
        assert_eq!(Some(resolved.unwrap().peer_advertise), at("192.0.2.1:11"));
    }
}
