//! A host and a port, as people write them.

use std::{fmt, net::Ipv6Addr};

/// The port of a node whose address names none.
pub const NODE_PORT: u16 = 7420;

/// Why some text is no `HOST:PORT`. It never repeats that text, which may hold a password.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum BadAddress {
    #[error("it names no host; write it as in 127.0.0.1:7420")]
    NoHost,
    #[error("a host is a name or an IP address, with no scheme or path")]
    Host,
    #[error("a port is a number up to 65535")]
    Port,
}

/// A name or an IP address, and a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostPort {
    /// Without brackets.
    pub host: String,
    /// The one that was written, or else the default.
    pub port: u16,
}

impl HostPort {
    /// From `HOST:PORT` or `HOST`. Space around it does not count.
    ///
    /// An IPv6 address needs no brackets. Where it has none, and its last group could be a port after a
    /// shorter address, as in `::1:7420`, that group is the port, as it is to the standard library.
    pub fn parse(text: &str, default_port: u16) -> Result<Self, BadAddress> {
        let text = text.trim();
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if is_ipv6(host) && port.parse::<u16>().is_ok() => {
                (host, Some(port))
            }
            Some((host, port)) if !is_ipv6(text) && !text.ends_with(']') => (host, Some(port)),
            // The resolver would take a bare number for an IPv4 address.
            _ if text.bytes().all(|it| it.is_ascii_digit()) => return Err(BadAddress::NoHost),
            _ => (text, None),
        };
        let in_brackets = host.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
        let host = in_brackets.filter(|it| is_ipv6(it)).unwrap_or(host);
        if host.is_empty() {
            return Err(BadAddress::NoHost);
        } else if !is_name(host) && !is_ipv6(host) || text.contains('/') {
            return Err(BadAddress::Host);
        }
        let port = port.map_or(Ok(default_port), str::parse).or(Err(BadAddress::Port))?;
        Ok(Self { host: host.to_owned(), port })
    }

    /// As the standard library resolves it, which takes the name of a zone only without brackets.
    pub fn for_resolver(&self) -> String {
        if self.host.contains('%') {
            format!("{}:{}", self.host, self.port)
        } else {
            self.to_string()
        }
    }
}

fn is_name(text: &str) -> bool {
    text.chars().all(|it| it.is_alphanumeric() || "._-".contains(it))
}

/// It may have a zone, as in `fe80::1%eth0`.
fn is_ipv6(text: &str) -> bool {
    let (address, zone) = text.split_once('%').unwrap_or((text, ""));
    address.parse::<Ipv6Addr>().is_ok() && is_name(zone)
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_with_no_port_takes_the_default() {
        for (text, read) in [
            ("node", "node:9"),
            (" node.example:1\r\n", "node.example:1"),
            ("10.0.0.1", "10.0.0.1:9"),
            ("0:1", "0:1"),
            ("::", "[::]:9"),
            ("::1", "[::1]:9"),
            ("[::1]", "[::1]:9"),
            ("[::1]:1", "[::1]:1"),
            ("::1:7420", "[::1]:7420"),
            ("2001:db8::1", "[2001:db8::1]:9"),
            ("2001:db8::1:abcd", "[2001:db8::1:abcd]:9"),
            ("1:2:3:4:5:6:7:8", "[1:2:3:4:5:6:7:8]:9"),
            ("fe80::1%eth0", "[fe80::1%eth0]:9"),
            ("fe80::1%eth0:1", "[fe80::1%eth0]:1"),
        ] {
            let address = HostPort::parse(text, 9).expect(text);
            assert_eq!(address.to_string(), read);
            assert_eq!(HostPort::parse(read, 0), Ok(address));
        }
    }

    #[test]
    fn other_text_is_refused_with_the_cause() {
        for (texts, cause) in [
            (&["", "7420", ":7420"][..], BadAddress::NoHost),
            (
                &["tcp://node", "http://node:1", "run/socket", "a b", "[node]", "[::1"],
                BadAddress::Host,
            ),
            (&["node:", "node:70000", "[::1]:http"], BadAddress::Port),
        ] {
            texts.iter().for_each(|it| assert_eq!(HostPort::parse(it, 9), Err(cause), "{it:?}"));
        }
    }
}
