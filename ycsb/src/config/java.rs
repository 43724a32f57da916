//! The syntax of `java.util.Properties` files.
//!
//! Beyond what Java takes, a file may be UTF-8 or, with a byte order mark, UTF-16, and white space
//! after a value is dropped.

use anyhow::{Context, Result, ensure};

const BLANKS: [char; 3] = [' ', '\t', '\x0c'];

/// One property, and the line on which it starts.
pub struct Entry {
    /// Counted from 1.
    pub line: usize,
    /// With its escapes undone.
    pub name: String,
    /// Likewise, and with its continued lines joined.
    pub value: String,
}

/// The text of a file, with `\n` for each line end.
pub fn decode(bytes: &[u8]) -> Result<String> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => match str::from_utf8(rest) {
            Ok(text) => text.to_owned(),
            Err(_) => rest.iter().copied().map(char::from).collect(),
        },
    };
    ensure!(!text.contains('\0'), "it holds NUL bytes, so it is not text; save it as UTF-8");
    // Files joined with `cat` have a byte order mark in the middle.
    Ok(text.replace("\r\n", "\n").replace('\r', "\n").replace('\u{feff}', ""))
}

/// The properties in a text from [`decode`], in order.
pub fn parse(text: &str) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    let mut lines = (1..).zip(text.split('\n').map(|line| line.trim_start_matches(BLANKS)));
    while let Some((line, mut part)) = lines.next() {
        if part.trim().is_empty() || part.starts_with(['#', '!']) {
            continue;
        }
        let mut joined = String::new();
        while part.bytes().rev().take_while(|&byte| byte == b'\\').count() % 2 == 1 {
            joined += &part[..part.len() - 1];
            part = lines.next().map_or("", |(_, next)| next);
        }
        joined += part;
        let (name, value) = split(&joined);
        let plain = |text| {
            let plain = unescape(text);
            plain.with_context(|| format!("line {line}: \\u needs four hex digits; a \\ is \\\\"))
        };
        entries.push(Entry { line, name: plain(name)?, value: plain(value)? });
    }
    Ok(entries)
}

/// The name ends at the first `=`, `:` or blank that is not escaped.
fn split(line: &str) -> (&str, &str) {
    let mut escaped = false;
    let end = line.find(|c| {
        let ends = !escaped && (c == '=' || c == ':' || BLANKS.contains(&c));
        escaped = !escaped && c == '\\';
        ends
    });
    let (name, rest) = line.split_at(end.unwrap_or(line.len()));
    let rest = rest.trim_start_matches(BLANKS);
    (name, rest.strip_prefix(['=', ':']).unwrap_or(rest))
}

fn unescape(text: &str) -> Option<String> {
    let mut units = Vec::new();
    let mut chars = text.chars();
    while let Some(c) = chars.next() {
        let c = match (c == '\\').then(|| chars.next()).flatten() {
            None => c,
            Some('t') => '\t',
            Some('n') => '\n',
            Some('r') => '\r',
            Some('f') => '\x0c',
            Some('u') => {
                let digit = |unit, _| Some(unit * 16 + chars.next()?.to_digit(16)? as u16);
                units.push((0..4).try_fold(0, digit)?);
                continue;
            }
            Some(other) => other,
        };
        units.extend_from_slice(c.encode_utf16(&mut [0; 2]));
    }
    Some(String::from_utf16_lossy(&units).trim().to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> Vec<String> {
        let entries = parse(&decode(bytes).unwrap()).unwrap();
        entries
            .iter()
            .map(|entry| format!("{}:{}|{}", entry.line, entry.name, entry.value))
            .collect()
    }

    #[test]
    fn separators_comments_and_line_ends_are_javas() {
        let text = b"# a=0 \\\na=1\r\n ! no\rb : 2 \n\tc 3\nd\ne = = 5 # kept";
        assert_eq!(read(text), ["2:a|1", "4:b|2", "5:c|3", "6:d|", "7:e|= 5 # kept"]);
    }

    #[test]
    fn escapes_and_continued_lines_are_javas() {
        let text = b"a\\=b\\ c=1,\\\n   #2\nd=\\u00e9\\ud83d\\ude00\\t\\q\\\\\ne=5\\";
        assert_eq!(read(text), ["1:a=b c|1,#2", "3:d|é😀\tq\\", "4:e|5"]);
    }

    #[test]
    fn every_usual_encoding_gives_the_same_text() {
        let units = || "\u{feff}a=é".encode_utf16();
        let little: Vec<_> = units().flat_map(u16::to_le_bytes).collect();
        let big: Vec<_> = units().flat_map(u16::to_be_bytes).collect();
        for bytes in [&little[..], &big, "\u{feff}a=é".as_bytes(), "a=é".as_bytes(), b"a=\xe9"] {
            assert_eq!(read(bytes), ["1:a|é"]);
        }
    }

    #[test]
    fn a_broken_escape_names_its_line() {
        let error = parse("a=1\npath=C:\\users").err().unwrap();
        assert!(error.to_string().starts_with("line 2: "), "{error}");
    }
}
