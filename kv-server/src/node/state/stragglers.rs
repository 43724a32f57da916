//! The names of clients, and the latest that were late.

use std::{collections::VecDeque, fmt, net::SocketAddr};

/// By what an operator finds a client.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Name {
    /// None on a Unix socket.
    pub address: Option<SocketAddr>,
    /// Its id and its program. A client of wire protocol 1 does not say.
    process: Option<(u32, String)>,
}

impl Name {
    const MOST_CHARACTERS: usize = 32;

    /// The program's name goes into logs and labels, so only harmless characters are kept.
    pub(crate) fn set_process(&mut self, id: u32, program: &str) {
        let harmless = |it: char| if it.is_alphanumeric() || ".-+".contains(it) { it } else { '_' };
        self.process =
            Some((id, program.chars().take(Self::MOST_CHARACTERS).map(harmless).collect()));
    }
}

/// As Prometheus labels, which also read well in a log.
impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let address = self.address.map_or("local".to_owned(), |it| it.to_string());
        write!(f, r#"address="{address}""#)?;
        self.process.iter().try_for_each(|(id, it)| write!(f, r#",pid="{id}",program="{it}""#))
    }
}

/// What the node has done about a client that was late.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Penalty {
    /// It keeps its session.
    Suspended,
    /// It has to connect again.
    Fenced,
}

/// The clients that were late.
#[derive(Clone, Debug, Default)]
pub struct Stragglers {
    /// How many suspensions there have been.
    pub suspensions: u64,
    /// The latest, oldest first, with how often each got that penalty.
    pub latest: VecDeque<(Name, Penalty, u64)>,
}

impl Stragglers {
    /// Each is a series of the metrics, so their number is bounded.
    const MOST: usize = 32;

    pub(crate) fn note(&mut self, name: &Name, penalty: Penalty) {
        self.suspensions += u64::from(penalty == Penalty::Suspended);
        let place = self.latest.iter().position(|it| (&it.0, it.1) == (name, penalty));
        let before = place.and_then(|it| self.latest.remove(it)).map_or(0, |it| it.2);
        if self.latest.len() == Self::MOST {
            self.latest.pop_front();
        }
        self.latest.push_back((name.clone(), penalty, before + 1));
    }
}
