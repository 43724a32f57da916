//! Splits a command that was typed as one line, with Redis's quotes and escapes.

use super::Request;

fn is_space(byte: u8) -> bool {
    byte.is_ascii_whitespace() || byte == 0x0b
}

/// None if its quotes are unbalanced.
pub fn split(mut line: &[u8]) -> Option<Request> {
    let mut request = Request::default();
    while let Some(start) = line.iter().position(|&it| !is_space(it)) {
        let mut word = Vec::new();
        line = take_word(&line[start..], &mut word)?;
        request.push(&word);
    }
    Some(request)
}

/// Returns the rest of the line.
fn take_word<'a>(mut line: &'a [u8], word: &mut Vec<u8>) -> Option<&'a [u8]> {
    let mut quote = None;
    loop {
        let (byte, rest) = match (quote, line) {
            (None, [] | [b' ' | b'\t' | b'\r', ..]) => return Some(line),
            (Some(_), []) => return None,
            (None, &[it @ (b'"' | b'\''), ref rest @ ..]) => {
                (quote, line) = (Some(it), rest);
                continue;
            }
            (Some(it), &[byte, ref rest @ ..]) if byte == it => {
                (quote, line) = (None, rest);
                continue;
            }
            (Some(b'"'), [b'\\', b'x', high, low, rest @ ..])
                if let Some(byte) = hex(*high, *low) =>
            {
                (byte, rest)
            }
            (Some(b'"'), [b'\\', letter, rest @ ..]) => {
                let named = b"nrtba".iter().position(|it| it == letter);
                (named.map_or(*letter, |it| b"\n\r\t\x08\x07"[it]), rest)
            }
            (Some(b'\''), [b'\\', b'\'', rest @ ..]) => (b'\'', rest),
            (_, [byte, rest @ ..]) => (*byte, rest),
        };
        word.push(byte);
        line = rest;
    }
}

fn hex(high: u8, low: u8) -> Option<u8> {
    Some((char::from(high).to_digit(16)? << 4 | char::from(low).to_digit(16)?) as u8)
}
