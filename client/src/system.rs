//! What a [`Core`](crate::core::Core) needs from the real world, sockets aside.

#![allow(clippy::disallowed_methods, reason = "this is where the client reads the real clocks")]

use std::collections::BTreeSet;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::{Instant, SystemTime};

use crate::core::{Config, Now};
use crate::{ConnectOptions, Error, ErrorKind, Timestamp};

/// The system's two clocks.
#[derive(Clone, Copy, Debug)]
pub struct Clocks {
    /// Where monotonic time counts from.
    pub start: Instant,
}

impl Clocks {
    /// Monotonic time starts at zero now.
    pub fn start() -> Self {
        Self { start: Instant::now() }
    }

    /// Reads both.
    pub fn now(&self) -> Now {
        let wall = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Now { monotonic: self.start.elapsed(), wall: Timestamp(wall.as_micros() as u64) }
    }
}

/// Resolves `HOST:PORT[,HOST:PORT...]`, which may block. One name that resolves is enough.
pub fn resolve(addresses: &str) -> Result<Vec<SocketAddr>, Error> {
    if addresses.contains("rkv_") {
        return Err(Error::invalid("the address holds a token; give the two separately"));
    }
    if addresses.contains("://") {
        return Err(Error::invalid("an address is HOST:PORT, with no http:// or other scheme"));
    }
    let mut seeds = Vec::new();
    let mut failure = None;
    for address in addresses.split(',').map(str::trim) {
        match address.to_socket_addrs() {
            Ok(found) => seeds.extend(found),
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
                let message = format!(
                    "{address:?} is not a node's address; write HOST:PORT, such as 127.0.0.1:7400"
                );
                return Err(Error::invalid(message));
            }
            Err(error) => {
                let message = format!("cannot resolve {address:?} ({error}); check the host name");
                failure = Some(Error::new(ErrorKind::Refused, message));
            }
        }
    }
    let mut seen = BTreeSet::new();
    seeds.retain(|seed| seen.insert(*seed));
    failure.filter(|_| seeds.is_empty()).map_or(Ok(seeds), Err)
}

/// Resolves `addresses`, and draws a random seed.
pub fn config(addresses: &str, options: ConnectOptions) -> Result<Config, Error> {
    let ConnectOptions { datacenter, credentials } = options;
    Ok(Config { datacenter, credentials, ..Config::new(resolve(addresses)?, fastrand::u64(..)) })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_token_given_as_an_address_is_not_repeated_in_the_error() {
        let error = super::resolve("rkv_admin_c0ffee@127.0.0.1").unwrap_err().to_string();
        assert!(error.contains("token") && !error.contains("c0ffee"), "{error}");
    }
}
