//! One parser for each kind of value that FarKV's programs take, for clap's `value_parser`.
//!
//! Space around a value and its case do not count. Addresses, variables and files of secrets are read
//! by the libraries too, so their parsers are in `fabric::control`.

mod rdma;
#[cfg(feature = "store")]
mod store;

use std::time::Duration;

use bytesize::ByteSize;
use layouts::Transport;

pub use self::rdma::Rdma;
#[cfg(feature = "store")]
pub use self::store::Store;

/// Any clock can add this to the present. A longer deadline counts as this one.
const LONGEST_DEADLINE: Duration = Duration::from_secs(100 * 365 * 86_400);

/// A time such as `500ms` or `1h 30m`, or a bare number of seconds.
pub fn time(text: &str) -> Result<humantime::Duration, String> {
    let text = text.trim();
    // `M` is a month and `m` a minute, so a time that has the former keeps its case.
    let has_months = text.split(|it: char| !it.is_alphabetic()).any(|unit| unit == "M");
    let time = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) if has_months => humantime::parse_duration(text).ok(),
        Err(_) => humantime::parse_duration(&text.to_lowercase()).ok(),
    };
    time.map(Into::into)
        .ok_or("use a time such as 500ms, 30s or 1h30m; a bare number is seconds".into())
}

/// A [`time`] above zero, for which something is awaited.
pub fn deadline(text: &str) -> Result<humantime::Duration, String> {
    let time = LONGEST_DEADLINE.min(*time(text)?);
    if time.is_zero() { Err("it must be above zero".into()) } else { Ok(time.into()) }
}

/// A [`time`], or `never`.
pub fn time_to_live(text: &str) -> Result<Option<Duration>, String> {
    if is_word(text, "never") { Ok(None) } else { Ok(Some(*time(text)?)) }
}

/// A size such as `4GiB` or `500MB`, or a bare number of bytes.
pub fn size(text: &str) -> Result<ByteSize, String> {
    text.trim().parse().or(Err("use a size such as 512MiB or 4GiB; a bare number is bytes".into()))
}

/// The name of a transport, or none for `auto`.
pub fn transport(text: &str) -> Result<Option<Transport>, String> {
    match Transport::ALL.iter().find(|it| is_word(text, it.name())) {
        None if !is_word(text, "auto") => {
            Err(format!("{text:?} is not a transport; use auto, rdma, shm or tcp"))
        }
        named => Ok(named.copied()),
    }
}

/// Names of transports with commas between them, or none for `auto`.
pub fn transports(text: &str) -> Result<Vec<Transport>, String> {
    match &text.trim().split_terminator(',').map(transport).collect::<Result<Vec<_>, _>>()?[..] {
        [None] => Ok(Vec::new()),
        named if !named.is_empty() && !named.contains(&None) => {
            Ok(named.iter().flatten().copied().collect())
        }
        _ => Err("use auto alone, or some of rdma, shm and tcp with commas between them".into()),
    }
}

fn is_word(text: &str, word: &str) -> bool {
    text.trim().eq_ignore_ascii_case(word)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_reads_the_same_however_it_is_typed() {
        for text in ["90", " 90s\r\n", "90S", "1.5m", "1 MIN 30 Sec", "90000MS", "90.0", "0.025H"] {
            assert_eq!(time(text).map(|it| *it), Ok(Duration::from_secs(90)), "{text:?}");
        }
        assert_eq!(time("1M").map(|it| it.as_secs() / 86_400), Ok(30));
        for text in ["", "-1", "inf", "nan", "soon", "1,5s", "1D 30M"] {
            assert!(time(text).is_err(), "{text:?}");
        }
        assert_eq!([" Never", "0"].map(time_to_live), [Ok(None), Ok(Some(Duration::ZERO))]);
        assert!(deadline("0").is_err() && deadline("1e18") == Ok(LONGEST_DEADLINE.into()));
    }

    #[test]
    fn so_do_a_size_and_a_list_of_transports() {
        for text in ["4MiB", " 4 mib\n", "4Mi", "4194304", "4096KIB"] {
            assert_eq!(size(text), Ok(ByteSize::mib(4)), "{text:?}");
        }
        assert_eq!(size("4M"), Ok(ByteSize::mb(4)));
        assert_eq!(transports(" SHM, tcp,"), Ok(vec![Transport::Shm, Transport::Tcp]));
        assert_eq!(transports("Auto"), Ok(Vec::new()));
        assert!(["", "auto,tcp", "udp", "shm,,tcp"].iter().all(|it| transports(it).is_err()));
    }
}
