//! The arguments of one command. The first is its name.

use std::ops::{Index, Range};

/// They are borrowed, from a [`Request`] or from a connection's input.
#[derive(Clone, Copy, Debug)]
pub struct Args<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) ranges: &'a [Range<usize>],
}

impl<'a> Args<'a> {
    /// How many there are, with the name.
    #[inline]
    pub fn count(self) -> usize {
        self.ranges.len()
    }

    /// One of them, if there are that many.
    #[inline]
    pub fn get(self, index: usize) -> Option<&'a [u8]> {
        Some(&self.bytes[self.ranges.get(index)?.clone()])
    }

    /// Those from an index on.
    pub fn from(self, index: usize) -> impl Iterator<Item = &'a [u8]> + Clone {
        self.ranges.iter().skip(index).map(|it| &self.bytes[it.clone()])
    }

    /// Those that are left without the first few.
    pub fn after(self, count: usize) -> Self {
        Self { ranges: &self.ranges[count..], ..self }
    }

    /// Whether one is this word, in any case.
    #[inline]
    pub fn is(self, index: usize, word: &str) -> bool {
        self.get(index).is_some_and(|it| it.eq_ignore_ascii_case(word.as_bytes()))
    }

    /// The start of one, as text for an error.
    pub fn text(self, index: usize) -> String {
        let bytes =
            self.get(index).unwrap_or_default().split(|&it| it == 0).next().unwrap_or_default();
        String::from_utf8_lossy(&bytes[..bytes.len().min(128)]).into_owned()
    }
}

impl Index<usize> for Args<'_> {
    type Output = [u8];

    #[inline]
    fn index(&self, index: usize) -> &[u8] {
        &self.bytes[self.ranges[index].clone()]
    }
}

/// Arguments that own their bytes.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub(super) bytes: Vec<u8>,
    pub(super) ranges: Vec<Range<usize>>,
}

impl Request {
    /// Its arguments.
    pub fn args(&self) -> Args<'_> {
        Args { bytes: &self.bytes, ranges: &self.ranges }
    }

    /// Adds one.
    pub fn push(&mut self, argument: &[u8]) {
        self.ranges.push(self.bytes.len()..self.bytes.len() + argument.len());
        self.bytes.extend_from_slice(argument);
    }

    /// The memory that it takes.
    pub fn weight(&self) -> usize {
        size_of::<Self>() + self.bytes.capacity() + size_of_val(&self.ranges[..])
    }
}

/// An integer as Redis reads one: with no plus sign, leading zero or space.
#[inline]
pub fn parse_integer(text: &[u8]) -> Option<i64> {
    let digits = text.strip_prefix(b"-").unwrap_or(text);
    if !matches!(digits, [b'1'..=b'9', ..]) {
        return (text == b"0").then_some(0);
    }
    // The sum is negative, because that side reaches one further.
    let add = |sum: i64, digit: &u8| {
        sum.checked_mul(10)?.checked_sub(digit.is_ascii_digit().then(|| digit - b'0')?.into())
    };
    let negative = digits.iter().try_fold(0, add)?;
    if digits.len() < text.len() { Some(negative) } else { negative.checked_neg() }
}
