//! Redis's patterns, on bytes. Only the last `*` is ever gone back to, so no pattern takes exponential time.

pub fn matches(mut pattern: &[u8], mut text: &[u8]) -> bool {
    // As in Redis, only a lone star or no pattern at all matches the empty key.
    if text.is_empty() {
        return matches!(pattern, b"" | b"*");
    }
    let mut last_star = None;
    while let [byte, rest @ ..] = text {
        if let [b'*', after @ ..] = pattern {
            (pattern, last_star) = (after, Some((after, rest)));
        } else if let Some(after) = match_one(pattern, *byte) {
            (pattern, text) = (after, rest);
        } else if let Some((after, resumed)) = last_star {
            (pattern, text) = (after, resumed);
            last_star = resumed.get(1..).map(|it| (after, it));
        } else {
            return false;
        }
    }
    pattern.iter().all(|&it| it == b'*')
}

/// The rest of the pattern, if its first item takes this byte.
fn match_one(pattern: &[u8], byte: u8) -> Option<&[u8]> {
    let (is_negated, mut class) = match pattern {
        [] => return None,
        [b'?', rest @ ..] => return Some(rest),
        [b'[', b'^', rest @ ..] => (true, rest),
        [b'[', rest @ ..] => (false, rest),
        [b'\\', literal, rest @ ..] | [literal, rest @ ..] => {
            return (*literal == byte).then_some(rest);
        }
    };
    let mut is_member = false;
    loop {
        let (ends, rest) = match *class {
            [b'\\', literal, ref rest @ ..] => ([literal; 2], rest),
            [b']', ref rest @ ..] | ref rest @ [] => {
                return (is_member != is_negated).then_some(rest);
            }
            [a, b'-', b, ref rest @ ..] => ([a.min(b), a.max(b)], rest),
            [literal, ref rest @ ..] => ([literal; 2], rest),
        };
        (is_member, class) = (is_member || (ends[0]..=ends[1]).contains(&byte), rest);
    }
}
