//! Keeping web pages out. A browser will send a page's requests to any port on its machine.

use std::net::IpAddr;

use hyper::HeaderMap;
use hyper::header::{HOST, ORIGIN};
use hyper::http::uri::Authority;

use super::problem::Problem;

pub(super) fn refuse_web_pages(headers: &HeaderMap, on_loopback: bool) -> Result<(), Problem> {
    // "none" marks an address that the user typed.
    let from_a_page = headers.get("sec-fetch-site").is_some_and(|site| site != "none");
    if from_a_page || headers.contains_key(ORIGIN) {
        return Err(Problem::forbidden("requests from web pages are refused; call from a program"));
    }
    // A page whose own name was made to resolve to loopback still names itself in `Host`.
    if on_loopback && headers.get(HOST).is_some_and(|host| !names_this_machine(host.as_bytes())) {
        return Err(Problem::forbidden(
            "this node listens on loopback, so the Host header must be localhost or an IP address",
        ));
    }
    Ok(())
}

fn names_this_machine(host: &[u8]) -> bool {
    Authority::try_from(host).is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost") || name.parse::<IpAddr>().is_ok()
    })
}
