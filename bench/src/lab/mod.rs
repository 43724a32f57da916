//! The means of measuring: servers, drivers, and rounds in which the subjects take turns.

mod data;
mod driver;
mod process;
mod rounds;
mod servers;

pub use self::{
    data::Data,
    driver::Driver,
    process::{Process, sibling},
    rounds::{Lab, ROUNDS, Subject},
    servers::{Server, free_port},
};
