//! A shared secret, and the proof of it that crosses the wire in its place.

use std::{fmt, io, path::Path, str::FromStr};

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::read_lines;

/// Whoever has seen one proof can try guesses at leisure, so a token must not be short.
const BYTES: std::ops::RangeInclusive<usize> = 16..=1024;

/// Text that is no token. It never repeats that text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a token is 16 to 1,024 characters with no spaces; make one with `openssl rand -hex 32`")]
pub struct BadToken;

/// A secret that admits a client. Nothing prints it.
#[derive(Clone)]
pub struct Token(Box<str>);

impl FromStr for Token {
    type Err = BadToken;

    /// Space around it does not count.
    fn from_str(text: &str) -> Result<Self, BadToken> {
        let text = text.trim_matches(|it: char| it.is_whitespace() || it == '\u{feff}');
        let is_sound = BYTES.contains(&text.len())
            && !text.contains(|it: char| it.is_whitespace() || it.is_control());
        is_sound.then(|| Self(text.into())).ok_or(BadToken)
    }
}

impl Token {
    /// One that nobody else has.
    pub fn random() -> Self {
        Self(format!("{:032x}", u128::from_ne_bytes(super::nonce())).into())
    }

    /// The tokens of a file, one to a line. There is at least one.
    pub fn read_all(path: &Path) -> io::Result<Vec<Self>> {
        let parse = |(number, line): (usize, String)| {
            line.parse().map_err(|why| io::Error::other(format!("line {number}: {why}")))
        };
        let tokens: Vec<_> = read_lines(path)?.into_iter().map(parse).collect::<Result<_, _>>()?;
        if tokens.is_empty() {
            Err(io::Error::other(format!("it is empty; {BadToken}")))
        } else {
            Ok(tokens)
        }
    }

    fn mac(&self, nonce: &[u8; 16]) -> Hmac<Sha256> {
        let mac = Hmac::<Sha256>::new_from_slice(self.0.as_bytes()).expect("a key has any length");
        mac.chain_update(b"FarKVkey").chain_update(nonce)
    }

    #[doc(hidden)]
    pub fn prove(&self, nonce: &[u8; 16]) -> [u8; 32] {
        self.mac(nonce).finalize().into_bytes().into()
    }

    /// It takes a time that says nothing of the token.
    #[doc(hidden)]
    pub fn is_proved(&self, nonce: &[u8; 16], proof: &[u8; 32]) -> bool {
        self.mac(nonce).verify_slice(proof).is_ok()
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "0123456789abcdef";

    fn read(bytes: &[u8]) -> io::Result<Vec<Token>> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, bytes).and_then(|()| Token::read_all(file.path()))
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let proof = TEXT.parse::<Token>().unwrap().prove(&[1; 16]);
        for text in ["@", "@\n", "\u{feff}@\r\n", "\n \t@ \r\n\r\n", "@\r", "@\u{a0}\n"]
            .map(|it| it.replace('@', TEXT))
        {
            let wide = |unit: fn(u16) -> [u8; 2]| {
                format!("\u{feff}{text}").encode_utf16().flat_map(unit).collect()
            };
            for bytes in [text.clone().into_bytes(), wide(u16::to_le_bytes), wide(u16::to_be_bytes)]
            {
                let [token] = &read(&bytes).unwrap()[..] else { panic!("{text:?}") };
                assert!(token.is_proved(&[1; 16], &proof) && !token.is_proved(&[2; 16], &proof));
            }
        }
    }

    #[test]
    fn a_bad_file_is_refused_and_never_quoted() {
        for (bytes, words) in [
            (&b"\n"[..], "empty"),
            (b"\nsecret", "line 2"),
            (b"token = secret-secret-secret", "spaces"),
            (b"secret\xff", "not text"),
        ] {
            let why = read(bytes).unwrap_err().to_string();
            assert!(why.contains(words) && !why.contains("secret"), "{why}");
        }
        assert_eq!(format!("{:?}", read(TEXT.as_bytes()).unwrap()), "[Token(..)]");
    }
}
