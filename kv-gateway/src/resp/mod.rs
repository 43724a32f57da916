//! The Redis protocol. It knows no command.

mod inline;
mod parser;
mod reply;
mod request;

pub use self::{
    parser::{Bounds, Parser},
    reply::{Protocol, Reply},
    request::{Args, Request, parse_integer},
};
