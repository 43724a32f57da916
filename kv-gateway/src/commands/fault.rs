//! How a command fails. The texts are Redis's wherever it has one.

use std::borrow::Cow;

use kv_client::Error;

use crate::resp::{Reply, parse_integer};

pub type Outcome = Result<Reply, Fault>;

#[derive(Clone, Debug, PartialEq)]
pub enum Fault {
    /// The text of an error reply.
    Refused(Cow<'static, str>),
    /// A write may have been applied. RESP has no reply for that, so the connection is closed.
    InDoubt(Box<str>),
}

pub const SYNTAX: Fault = Fault::Refused(Cow::Borrowed("ERR syntax error"));

impl Fault {
    pub fn arity(name: &str) -> Self {
        format!("ERR wrong number of arguments for '{name}' command").into()
    }

    pub fn read_only(name: &str) -> Self {
        format!("NOPERM User default has no permissions to run the '{name}' command").into()
    }

    pub fn several_keys(why: &str) -> Self {
        format!("CROSSSLOT Keys in request don't hash to the same slot: {why}").into()
    }

    pub fn too_long(limit: usize) -> Self {
        format!("ERR the reply is over the limit of {limit} bytes; see --max-buffer").into()
    }

    /// As one of the replies of a transaction.
    pub fn into_reply(self) -> Outcome {
        if let Self::Refused(text) = self { Ok(Reply::Error(text)) } else { Err(self) }
    }
}

impl From<&'static str> for Fault {
    fn from(text: &'static str) -> Self {
        Self::Refused(text.into())
    }
}

impl From<String> for Fault {
    fn from(text: String) -> Self {
        Self::Refused(text.into())
    }
}

impl From<&Error> for Fault {
    #[cold]
    fn from(error: &Error) -> Self {
        let code = match error {
            Error::MaybeApplied(why) => return Self::InDoubt(why.clone()),
            Error::NotApplied(_) | Error::Unavailable(_) => "TRYAGAIN",
            Error::Full => "OOM",
            Error::Denied(_) => "NOPERM",
            _ => "ERR",
        };
        format!("{code} {error}").into()
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        (&error).into()
    }
}

pub fn integer(text: &[u8]) -> Result<i64, Fault> {
    parse_integer(text).ok_or("ERR value is not an integer or out of range".into())
}
