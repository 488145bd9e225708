//! Who may see more than the probes: only someone who could run INFO on the client port.

use std::net::IpAddr;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use hyper::http::uri::Authority;
use hyper::{HeaderMap, StatusCode, header};
use keelkv_engine::{Endpoints, Origin, Session};

use super::{Response, text, with_header};
use crate::config::Config;
use crate::{Node, security};

/// Endings of names that nobody can register in the public DNS.
const PRIVATE_DOMAINS: [&str; 5] = [".localhost", ".local", ".internal", ".home.arpa", ".svc"];

pub struct Visitor {
    pub address: IpAddr,
    pub endpoints: Endpoints,
    /// It has passed the handshake that `tls-port` asks for.
    pub has_tls: bool,
}

pub fn refusal(node: &Node, visitor: &Visitor, headers: &HeaderMap) -> Option<Response> {
    let (config, engine) = (node.config(), &node.engine);
    let forbid = |why| Some(text(StatusCode::FORBIDDEN, why));
    if !node.admits(visitor.address) {
        return forbid(security::PROTECTED);
    }
    if config.port == 0 && !visitor.has_tls {
        return forbid(match config.tls_port {
            0 => "clients may use only the Unix socket, so this port serves only the probes",
            _ => "clients need TLS, so this needs it too: use https on this port",
        });
    }
    if !engine.acl.needs_password() && !is_own_host(&config, headers) {
        return forbid("unknown host name: add it to http-allowed-hosts, or set a password");
    }
    // ACL LOG describes a client, which CLIENT LIST has no reason to show.
    let client = engine.clients.add(visitor.endpoints.clone());
    engine.clients.remove(client.id);
    let mut session = Session::new(client, Origin::Client);
    engine.log_in_as_default(&mut session);
    let is_known = match credentials(headers) {
        Some((user, password)) => engine.authenticate(&mut session, &user, &password).is_ok(),
        None => !session.needs_auth(),
    };
    if !is_known {
        return Some(challenge("this needs the name and password of a user who may run INFO"));
    }
    if engine.commands.find(&[b"INFO"]).is_none() {
        return forbid("rename-command has hidden INFO, so this port serves only the probes");
    }
    match engine.authorize(&session, &[b"INFO"]) {
        Ok(()) => None,
        Err(_) if headers.contains_key(header::AUTHORIZATION) => {
            forbid("this user may not run INFO")
        }
        Err(_) => Some(challenge("the default user may not run INFO")),
    }
}

fn challenge(why: &str) -> Response {
    let scheme = r#"Basic realm="keelkv", charset="UTF-8""#;
    with_header(text(StatusCode::UNAUTHORIZED, why), header::WWW_AUTHENTICATE, scheme)
}

/// Those of HTTP Basic. An empty name stands for the default user, as in a `redis://` URL.
fn credentials(headers: &HeaderMap) -> Option<(Vec<u8>, Vec<u8>)> {
    let (scheme, encoded) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let decoded = BASE64_STANDARD.decode(encoded.trim()).ok();
    let pair = decoded.filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    let (user, password) = pair.split_at(pair.iter().position(|&byte| byte == b':')?);
    Some((if user.is_empty() { b"default".into() } else { user.into() }, password[1..].into()))
}

/// A web site can point its own name at this machine, and then read this port through a visitor's
/// browser (DNS rebinding). The browser still sends that name, and has no password to send with it.
fn is_own_host(config: &Config, headers: &HeaderMap) -> bool {
    let Some(host) = headers.get(header::HOST) else { return true };
    let Ok(authority) = Authority::try_from(host.as_bytes()) else { return false };
    let name = authority.host().trim_end_matches('.').to_ascii_lowercase();
    let mut listed =
        config.http_allowed_hosts.0.iter().chain([&config.cluster_announce_hostname.0]);
    // A name without a dot is a neighbour's or an IPv6 address.
    !name.contains('.')
        || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        || PRIVATE_DOMAINS.iter().any(|domain| name.ends_with(domain))
        || listed.any(|listed| listed.eq_ignore_ascii_case(&name))
}

#[test]
fn protected_mode_turns_other_machines_away() {
    let node = Node::new(Config::default(), keelkv_engine::Clock::System);
    let status = |address: [u8; 4]| {
        let visitor =
            Visitor { address: address.into(), endpoints: Endpoints::default(), has_tls: false };
        refusal(&node, &visitor, &HeaderMap::new()).map(|response| response.status())
    };
    assert_eq!([[127, 0, 0, 1], [192, 0, 2, 1]].map(status), [None, Some(StatusCode::FORBIDDEN)]);
}
