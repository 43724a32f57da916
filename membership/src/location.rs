//! Where a cluster's records are.

use std::fmt;

use fabric::control::HostPort;

use crate::Error;

const SCHEME: &str = "etcd://";
const ETCD_PORT: u16 = 2379;
const MOST_NAME_BYTES: usize = 64;

/// The endpoints of an etcd, and the name of one cluster in it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Location {
    /// Each is `HOST:PORT`.
    pub(crate) endpoints: Vec<String>,
    /// Whether one of them was given as `https`.
    pub(crate) needs_tls: bool,
    pub(crate) name: String,
}

impl Location {
    /// From endpoints between commas, each `HOST` or `HOST:PORT`, with or without `http://` or `https://`.
    pub fn new(endpoints: &str, name: &str) -> Result<Self, Error> {
        let is_plain = |it: u8| it.is_ascii_alphanumeric() || b"._-".contains(&it);
        if !name.bytes().all(is_plain) || !(1..=MOST_NAME_BYTES).contains(&name.len()) {
            return Err(Error::Setting(format!(
                "{name:?} is no name of a cluster: use 1 to {MOST_NAME_BYTES} letters, digits, dots, dashes and underscores"
            )));
        }
        let mut this = Self { endpoints: Vec::new(), needs_tls: false, name: name.to_owned() };
        for url in endpoints.trim().trim_end_matches(',').split(',') {
            let url = url.trim().to_ascii_lowercase();
            if url.contains('@') {
                return Err(Error::Setting("give etcd's user and password in FARKV_ETCD_USER and FARKV_ETCD_PASSWORD, not in its address".into()));
            }
            this.needs_tls |= url.starts_with("https://");
            let bare =
                ["https://", "http://", SCHEME].into_iter().find_map(|it| url.strip_prefix(it));
            let bare = bare.unwrap_or(&url).trim_end_matches('/');
            let bad = |why: &dyn fmt::Display| {
                Error::Setting(format!("{url:?} is no HOST:PORT of etcd: {why}"))
            };
            match HostPort::parse(bare, ETCD_PORT).map_err(|why| bad(&why))? {
                HostPort { port: 0, .. } => return Err(bad(&"its port is 0")),
                endpoint => this.endpoints.push(endpoint.to_string()),
            }
        }
        Ok(this)
    }

    /// From `etcd://HOST:PORT,HOST:PORT/NAME`. None if it is some other kind of address.
    pub fn parse(address: &str) -> Option<Result<Self, Error>> {
        let (scheme, rest) = address.trim().split_at_checked(SCHEME.len())?;
        scheme.eq_ignore_ascii_case(SCHEME).then(|| {
            match rest.trim_end_matches('/').rsplit_once('/') {
                Some((endpoints, name)) => Self::new(endpoints, name),
                None => Err(Error::Setting(
                    "the address names no cluster; write etcd://HOST:PORT/NAME".into(),
                )),
            }
        })
    }

    /// The cluster's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// How many endpoints it has.
    pub fn endpoints(&self) -> usize {
        self.endpoints.len()
    }

    /// What a store is marked with to say that it is this cluster's. It is never zero.
    pub fn mark(&self) -> u64 {
        layouts::xxh3::hash(self.name.as_bytes()).max(1)
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{SCHEME}{}/{}", self.endpoints.join(","), self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_reads_the_same_however_it_is_typed() {
        let clean = Location::parse("etcd://a:1,[::1]:2/pool").unwrap().unwrap();
        assert_eq!(clean.to_string(), "etcd://a:1,[::1]:2/pool");
        assert_eq!(Location::parse(" ETCD://A:1, [::1]:2/pool/\n"), Some(Ok(clean.clone())));
        assert_eq!(Location::new("http://a:1/, http://[::1]:2,", "pool"), Ok(clean));
        let bare = Location::parse("etcd://a,::1,[::2]/pool").unwrap().unwrap();
        assert_eq!(bare.to_string(), "etcd://a:2379,[::1]:2379,[::2]:2379/pool");
        assert_eq!(Location::parse("localhost:7420"), None);
    }

    #[test]
    fn a_bad_one_is_refused_and_a_password_in_it_is_not_repeated() {
        for bad in
            ["etcd://a:1", "etcd:///b", "etcd://a:0/b", "etcd://a:1/b c", "etcd://me:secret@a:1/b"]
        {
            assert!(!Location::parse(bad).unwrap().unwrap_err().to_string().contains("secret"));
        }
    }
}
