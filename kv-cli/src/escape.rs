//! Keys as text: one line that is safe for a terminal, and from which the bytes can be had again.

use std::fmt::{self, Write};

use anyhow::{Context, Result};

/// Shows printable UTF-8 as it is, and all else as `\\`, `\n`, `\r`, `\t` or `\xHH`.
pub struct Escaped<'a>(pub &'a [u8]);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for chunk in self.0.utf8_chunks() {
            for character in chunk.valid().chars() {
                // Debug escapes controls, marks of direction and what has no width, but also quotes.
                if character.escape_debug().len() == 1 || matches!(character, '"' | '\'') {
                    f.write_char(character)?;
                } else {
                    character.encode_utf8(&mut [0; 4]).as_bytes().escape_ascii().fmt(f)?;
                }
            }
            chunk.invalid().escape_ascii().fmt(f)?;
        }
        Ok(())
    }
}

/// The inverse of [`Escaped`].
pub fn unescape(text: &[u8]) -> Result<Vec<u8>> {
    let (mut rest, mut bytes) = (text.iter().copied(), Vec::new());
    while let Some(byte) = rest.next() {
        let byte = if byte == b'\\' { after_backslash(&mut rest) } else { Some(byte) };
        bytes.push(byte.context(r"with --escaped, a backslash must start \\, \n, \r, \t or \xHH")?);
    }
    Ok(bytes)
}

fn after_backslash(rest: &mut impl Iterator<Item = u8>) -> Option<u8> {
    Some(match rest.next()? {
        // `check` puts keys in quotes, and so escapes those too.
        itself @ (b'\\' | b'"' | b'\'') => itself,
        b'n' => b'\n',
        b'r' => b'\r',
        b't' => b'\t',
        b'x' => {
            let mut digit = || char::from(rest.next()?).to_digit(16);
            (digit()? * 16 + digit()?) as u8
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn printable_text_stays_and_what_could_steer_a_terminal_does_not() {
        let shown = |key: &str| Escaped(key.as_bytes()).to_string();
        assert_eq!(shown("it's \"größe\" 鍵"), "it's \"größe\" 鍵");
        assert_eq!(shown("a\n\\n\x1b[2J\0"), r"a\n\\n\x1b[2J\x00");
        assert_eq!(shown("\u{9b}\u{202e}"), r"\xc2\x9b\xe2\x80\xae");
    }

    #[test]
    fn every_pair_of_bytes_comes_back() {
        for key in (0..=u16::MAX).map(u16::to_le_bytes) {
            let text = Escaped(&key).to_string();
            assert!(!text.contains(char::is_control), "{text:?}");
            assert_eq!(unescape(text.as_bytes()).unwrap(), key);
        }
    }

    #[test]
    fn a_broken_escape_is_refused() {
        for text in [r"\", r"\q", r"\x1", r"\x+1", r"\xgg"] {
            assert!(unescape(text.as_bytes()).is_err(), "{text}");
        }
    }
}
