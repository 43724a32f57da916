//! Finds the requests in a connection's input. It reads each byte once, however the input is cut, and
//! copies none.

use std::{borrow::Cow, mem, ops::Range};

use super::{Args, Request, inline, parse_integer};

const FIRST_BYTES: usize = 4 << 10;
/// A pipeline is read this far ahead, and no inline command is longer.
const USUAL_BYTES: usize = 64 << 10;
/// A mark, a sign, 19 digits and the end of the line.
const HEADER_BYTES: usize = 23;

/// What is wrong with the input. Nothing after it can be read.
pub type Violation = Cow<'static, str>;

/// The most that one request may have.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    /// With its framing.
    pub request_bytes: usize,
    /// A client that is not may send only what a login needs.
    pub is_authenticated: bool,
}

impl Bounds {
    /// Of a request.
    pub const ARGUMENTS: usize = 1 << 20;
    /// Of one argument.
    pub const BULK_BYTES: usize = 512 << 20;

    fn check(
        self,
        number: usize,
        [most, most_at_first]: [usize; 2],
        what: &str,
    ) -> Result<(), Violation> {
        match number {
            _ if number > most => Err(format!("invalid {what} length").into()),
            _ if number > most_at_first && !self.is_authenticated => {
                Err(format!("unauthenticated {what} length").into())
            }
            _ => Ok(()),
        }
    }
}

/// A connection's input.
#[derive(Debug, Default)]
pub struct Parser {
    input: Vec<u8>,
    filled: usize,
    /// How much has been parsed.
    at: usize,
    /// The arguments of the whole requests, and then of the one that is being parsed.
    ranges: Vec<Range<usize>>,
    /// Which of those each whole request has.
    requests: Vec<Range<usize>>,
    /// How many requests are done with.
    done: usize,
    /// Of the request that is being parsed: where it starts, and how many arguments it lacks.
    start: usize,
    lacking: usize,
    /// How far the input must reach before parsing can go on.
    needed: usize,
    /// Whether the last read took all the room that it had.
    was_filled: bool,
}

impl Parser {
    /// The request that is so many after the next, if all of it has come.
    #[inline]
    pub fn peek(&mut self, ahead: usize, bounds: Bounds) -> Result<Option<Args<'_>>, Violation> {
        while self.requests.len() <= self.done + ahead {
            if self.filled < self.needed.max(self.at + 1) || !self.parse_some(bounds)? {
                return Ok(None);
            }
        }
        Ok(Some(self.args(ahead)))
    }

    /// A request that [`Self::peek`] has found.
    #[inline]
    pub fn args(&self, ahead: usize) -> Args<'_> {
        Args { bytes: &self.input, ranges: &self.ranges[self.requests[self.done + ahead].clone()] }
    }

    /// Is done with the next request.
    #[inline]
    pub fn pop(&mut self) {
        self.done += 1;
    }

    /// Likewise, and returns it. A long one takes the input's memory along.
    pub fn take(&mut self) -> Request {
        let ranges = self.args(0).ranges;
        let (start, end) = (ranges[0].start, ranges[ranges.len() - 1].end);
        let is_long =
            end - start > USUAL_BYTES && self.done + 1 == self.requests.len() && self.lacking == 0;
        let request = if is_long {
            let (ranges, rest) = (ranges.to_vec(), self.input[self.at..self.filled].to_vec());
            let old =
                mem::replace(self, Self { filled: rest.len(), input: rest, ..Self::default() });
            return Request { bytes: old.input, ranges };
        } else {
            let ranges = ranges.iter().map(|it| it.start - start..it.end - start).collect();
            Request { bytes: self.input[start..end].to_vec(), ranges }
        };
        self.pop();
        request
    }

    /// Parses up to the end of a request. Says whether it got there, or else notes what it needs.
    fn parse_some(&mut self, bounds: Bounds) -> Result<bool, Violation> {
        if self.lacking == 0 {
            if self.input[self.at] != b'*' {
                return self.parse_inline();
            }
            let Some((count, next)) = self.header("invalid multibulk length")? else {
                return Ok(false);
            };
            let count = count.try_into().unwrap_or(0);
            bounds.check(count, [Bounds::ARGUMENTS, 10], "multibulk")?;
            (self.lacking, self.at) = (count, next);
        }
        while self.lacking > 0 {
            match self.input[self.at..self.filled].first() {
                None => return Ok(false),
                Some(b'$') => {}
                Some(other) => {
                    return Err(format!("expected '$', got '{}'", other.escape_ascii()).into());
                }
            }
            let Some((bytes, start)) = self.header("invalid bulk length")? else {
                return Ok(false);
            };
            let bytes = bytes.try_into().unwrap_or(usize::MAX);
            bounds.check(bytes, [Bounds::BULK_BYTES, 16 << 10], "bulk")?;
            let end = start + bytes;
            if end - self.start > bounds.request_bytes {
                return Err(format!(
                    "the request is over the limit of {} bytes",
                    bounds.request_bytes
                )
                .into());
            } else if self.filled < end + 2 {
                self.needed = end + 2;
                return Ok(false);
            } else if self.input[end..end + 2] != *b"\r\n" {
                return Err("invalid CRLF in request".into());
            }
            self.ranges.push(start..end);
            (self.lacking, self.at) = (self.lacking - 1, end + 2);
        }
        self.end_request();
        Ok(true)
    }

    /// The number after a mark, and where the next line starts.
    #[inline]
    fn header(&self, violation: &'static str) -> Result<Option<(i64, usize)>, Violation> {
        let line = &self.input[self.at..self.filled.min(self.at + HEADER_BYTES)];
        let Some(end) = line.iter().position(|&it| it == b'\n') else {
            return if line.len() < HEADER_BYTES { Ok(None) } else { Err(violation.into()) };
        };
        let number = line[1..end].strip_suffix(b"\r").and_then(parse_integer).ok_or(violation)?;
        Ok(Some((number, self.at + end + 1)))
    }

    fn parse_inline(&mut self) -> Result<bool, Violation> {
        let (from, most) = (self.at.max(self.needed.saturating_sub(1)), self.at + USUAL_BYTES);
        let Some(end) = (from..self.filled.min(most)).find(|&it| self.input[it] == b'\n') else {
            if self.filled >= most {
                return Err("too big inline request".into());
            }
            self.needed = self.filled + 1;
            return Ok(false);
        };
        let line = &self.input[self.at..end];
        let words = inline::split(line.strip_suffix(b"\r").unwrap_or(line));
        let Request { bytes, ranges } = words.ok_or("unbalanced quotes in request")?;
        // Words are never longer than they were typed.
        self.input[self.at..][..bytes.len()].copy_from_slice(&bytes);
        self.ranges.extend(ranges.iter().map(|it| self.at + it.start..self.at + it.end));
        self.at = end + 1;
        self.end_request();
        Ok(true)
    }

    /// Where the arguments of the request that is being parsed start.
    fn first_range(&self) -> usize {
        self.requests.last().map_or(0, |it| it.end)
    }

    /// One with no arguments is passed over.
    #[inline]
    fn end_request(&mut self) {
        if self.ranges.len() > self.first_range() {
            self.requests.push(self.first_range()..self.ranges.len());
        }
        self.start = self.at;
    }

    /// Lets `read` add to the input, and returns what it does. Every whole request must be done with.
    ///
    /// The memory grows with the bytes that have come, and not with those that a header announces.
    pub fn fill<E>(
        &mut self,
        read: impl FnOnce(&mut [u8]) -> Result<usize, E>,
    ) -> Result<usize, E> {
        let size = self.input.len();
        self.compact();
        if self.was_filled && size < USUAL_BYTES || self.filled == size {
            let wanted = (self.needed + FIRST_BYTES).clamp(2 * size, 16 * size).max(FIRST_BYTES);
            let mut larger = vec![0; wanted];
            larger[..self.filled].copy_from_slice(&self.input[..self.filled]);
            self.input = larger;
        }
        let end = self.input.len().min(self.needed.max(self.filled) + USUAL_BYTES);
        let bytes = read(&mut self.input[self.filled..end])?;
        (self.filled, self.was_filled) = (self.filled + bytes, self.filled + bytes == end);
        Ok(bytes)
    }

    /// Forgets the requests that are done with, and gives up the memory of a long one.
    pub fn compact(&mut self) {
        debug_assert_eq!(self.done, self.requests.len());
        let start = mem::take(&mut self.start);
        if start == 0 {
            return;
        }
        self.ranges.drain(..self.first_range());
        self.ranges.iter_mut().for_each(|it| *it = it.start - start..it.end - start);
        self.requests.clear();
        self.input.copy_within(start..self.filled, 0);
        (self.filled, self.at, self.done) = (self.filled - start, self.at - start, 0);
        self.needed = self.needed.saturating_sub(start);
        if self.input.len() > 4 * USUAL_BYTES && self.needed.max(self.filled) < USUAL_BYTES {
            self.input = self.input[..USUAL_BYTES].to_vec();
            self.ranges.shrink_to_fit();
        }
    }

    /// Whether the last [`Self::fill`] took all that it had room for.
    pub fn may_have_left_bytes(&self) -> bool {
        self.was_filled
    }

    /// The memory that it takes.
    pub fn weight(&self) -> usize {
        self.input.len()
            + (self.ranges.capacity() + self.requests.capacity()) * size_of::<Range<usize>>()
    }
}
