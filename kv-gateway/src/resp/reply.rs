//! Replies, and their bytes in each version of the protocol.

use std::borrow::Cow;

/// What HELLO has chosen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Protocol {
    #[default]
    Resp2 = 2,
    Resp3 = 3,
}

/// RESP2 has fewer types, and sends the others as Redis does.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Reply {
    Status(Cow<'static, str>),
    /// It starts with a code, such as `ERR`.
    Error(Cow<'static, str>),
    Integer(i64),
    Double(f64),
    Bulk(Vec<u8>),
    /// Lines for a person to read.
    Text(String),
    Null,
    /// For a transaction that did not run.
    NullArray,
    Array(Vec<Reply>),
    Set(Vec<Reply>),
    Map(Vec<(Reply, Reply)>),
}

#[inline]
fn header(mark: u8, number: impl itoa::Integer, out: &mut Vec<u8>) {
    out.push(mark);
    out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
    out.extend_from_slice(b"\r\n");
}

/// A key or a script's text in it must not start a line of its own.
fn line(mark: u8, text: &str, out: &mut Vec<u8>) {
    out.push(mark);
    out.extend(text.bytes().map(|it| if it.is_ascii_control() { b' ' } else { it }));
    out.extend_from_slice(b"\r\n");
}

impl Reply {
    /// `+OK`
    pub const OK: Self = Self::Status(Cow::Borrowed("OK"));

    /// A copy of some bytes.
    pub fn bulk(bytes: impl AsRef<[u8]>) -> Self {
        Self::Bulk(bytes.as_ref().to_vec())
    }

    /// Likewise, or null.
    pub fn optional(bytes: Option<impl AsRef<[u8]>>) -> Self {
        bytes.map_or(Self::Null, Self::bulk)
    }

    /// A length or a count.
    pub fn count(count: usize) -> Self {
        Self::Integer(count as i64)
    }

    /// 1 or 0.
    pub fn flag(is_set: bool) -> Self {
        Self::Integer(is_set.into())
    }

    /// A map with these names.
    pub fn fields<'a>(fields: impl IntoIterator<Item = (&'a str, Self)>) -> Self {
        Self::Map(fields.into_iter().map(|(name, it)| (Self::bulk(name), it)).collect())
    }

    /// The memory that it takes.
    pub fn weight(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Status(text) | Self::Error(text) => text.len(),
                Self::Bulk(bytes) => bytes.len(),
                Self::Text(text) => text.len(),
                Self::Array(all) | Self::Set(all) => all.iter().map(Self::weight).sum(),
                Self::Map(pairs) => pairs.iter().map(|it| it.0.weight() + it.1.weight()).sum(),
                Self::Integer(_) | Self::Double(_) | Self::Null | Self::NullArray => 0,
            }
    }

    /// Adds the bytes of a [`Self::Bulk`] that is borrowed.
    #[inline]
    pub fn encode_bulk(bytes: &[u8], out: &mut Vec<u8>) {
        out.reserve(bytes.len() + 32);
        header(b'$', bytes.len(), out);
        out.extend_from_slice(bytes);
        out.extend_from_slice(b"\r\n");
    }

    /// Adds its bytes.
    pub fn encode(&self, protocol: Protocol, out: &mut Vec<u8>) {
        let is_new = protocol == Protocol::Resp3;
        match self {
            Self::Status(text) => line(b'+', text, out),
            Self::Error(text) => line(b'-', text, out),
            Self::Integer(number) => header(b':', *number, out),
            Self::Double(number) if is_new => line(b',', &number.to_string().to_lowercase(), out),
            Self::Double(number) => {
                Self::encode_bulk(number.to_string().to_lowercase().as_bytes(), out)
            }
            Self::Bulk(bytes) => Self::encode_bulk(bytes, out),
            Self::Text(text) if is_new => {
                header(b'=', text.len() + 4, out);
                ["txt:", text, "\r\n"].iter().for_each(|it| out.extend_from_slice(it.as_bytes()));
            }
            Self::Text(text) => Self::encode_bulk(text.as_bytes(), out),
            Self::Null | Self::NullArray if is_new => out.extend_from_slice(b"_\r\n"),
            Self::Null => header(b'$', -1, out),
            Self::NullArray => header(b'*', -1, out),
            Self::Array(all) | Self::Set(all) => {
                header(
                    if is_new && matches!(self, Self::Set(_)) { b'~' } else { b'*' },
                    all.len(),
                    out,
                );
                all.iter().for_each(|it| it.encode(protocol, out));
            }
            Self::Map(pairs) => {
                let (mark, count) =
                    if is_new { (b'%', pairs.len()) } else { (b'*', 2 * pairs.len()) };
                header(mark, count, out);
                pairs.iter().flat_map(|it| [&it.0, &it.1]).for_each(|it| it.encode(protocol, out));
            }
        }
    }
}
