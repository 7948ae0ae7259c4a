//! Who may call the server.
//!
//! Any web page can send requests to a loopback port, either from its own origin or through a name
//! of its own that it points at 127.0.0.1. The `Origin` and `Host` headers give both away.

use std::net::IpAddr;

use axum::http::header::{AUTHORIZATION, HOST, ORIGIN};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode};
use subtle::ConstantTimeEq;

use crate::Error;
use crate::failure::Failure;

/// By default, programs on this machine.
#[derive(Clone, Debug, Default)]
pub struct Access {
    /// What requests must carry as a bearer token or as `x-api-key`.
    pub key: Option<String>,
    /// Whether to do without a key even where other machines can connect.
    pub trusts_network: bool,
    /// Further names that the server goes by.
    pub hosts: Vec<String>,
    /// The origins of web pages that may call it.
    pub origins: Vec<String>,
}

impl Access {
    /// Refuses settings that would leave a server on `address` open by accident.
    pub fn check(&self, address: IpAddr) -> Result<(), Error> {
        match &self.key {
            Some(key) if key.is_empty() || !key.bytes().all(|b| b.is_ascii_graphic()) => {
                Err(Error::BadKey)
            }
            None if !is_loopback(address) && !self.trusts_network => Err(Error::NoKey(address)),
            _ => Ok(()),
        }
    }

    /// Refuses a request that a foreign page has sent to a server on `address`.
    pub(crate) fn check_sender(&self, headers: &HeaderMap, address: IpAddr) -> Result<(), Failure> {
        let forbid = |message| Err(Failure::new(StatusCode::FORBIDDEN, message));
        let mut hosts = headers.get_all(HOST).iter();
        if !hosts.all(|host| self.goes_by(host.as_bytes(), address)) {
            return forbid("this server does not go by that Host; start it with --allow-host");
        }
        let is_allowed = |origin: &[u8]| {
            let is_same =
                |it: &String| origin.eq_ignore_ascii_case(it.trim_end_matches('/').as_ref());
            self.origins.iter().any(is_same)
        };
        // The server has no pages, so every origin is another's.
        if !(headers.get_all(ORIGIN).iter()).all(|origin| is_allowed(origin.as_bytes())) {
            return forbid(
                "pages of that Origin may not call this server; start it with --allow-origin",
            );
        }
        Ok(())
    }

    fn goes_by(&self, host: &[u8], address: IpAddr) -> bool {
        let Ok(authority) = Authority::try_from(host) else {
            return false;
        };
        let name = authority.host();
        let mut names = self.hosts.iter().map(String::as_str).chain(["localhost"]);
        let is_own = match name.trim_matches(['[', ']']).parse() {
            Ok(literal) => is_loopback(literal) || !is_loopback(address),
            // On a network the server has names that it cannot know, and a page has no key.
            Err(_) => !is_loopback(address) && self.key.is_some(),
        };
        !host.contains(&b'@') && (is_own || names.any(|it| it.eq_ignore_ascii_case(name)))
    }

    pub(crate) fn check_key(&self, headers: &HeaderMap) -> Result<(), Failure> {
        let Some(key) = &self.key else {
            return Ok(());
        };
        let text = |name: &str| headers.get(name)?.to_str().ok();
        let bearer = text(AUTHORIZATION.as_str()).and_then(|value| value.split_once(' '));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let offered = [bearer.map(|(_, token)| token.trim()), text("x-api-key")];
        let is_right = |offered: &str| offered.as_bytes().ct_eq(key.as_bytes()).into();
        if offered.into_iter().flatten().any(is_right) {
            return Ok(());
        }
        let message = "the API key is missing or wrong; send it as a bearer token or as x-api-key";
        Err(Failure::new(StatusCode::UNAUTHORIZED, message))
    }
}

fn is_loopback(address: IpAddr) -> bool {
    address.to_canonical().is_loopback()
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use super::*;

    #[test]
    fn a_network_address_needs_a_key_or_the_flag_that_waives_it() {
        let access = |key: Option<&str>, trusts_network| Access {
            key: key.map(String::from),
            trusts_network,
            ..Access::default()
        };
        for local in ["127.0.0.1", "::1"] {
            assert!(Access::default().check(local.parse().unwrap()).is_ok());
        }
        for open in ["0.0.0.0", "::", "192.0.2.1"].map(|it| it.parse().unwrap()) {
            assert_matches!(access(None, false).check(open), Err(Error::NoKey(_)));
            assert_matches!(access(Some(""), false).check(open), Err(Error::BadKey));
            let [keyed, waived] = [access(Some("k"), false), access(None, true)];
            assert!(keyed.check(open).is_ok() && waived.check(open).is_ok());
            assert!(keyed.goes_by(b"box.example:8080", open));
            assert!(waived.goes_by(b"192.0.2.1:8080", open));
            assert!(!waived.goes_by(b"box.example:8080", open));
        }
    }
}
