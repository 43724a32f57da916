//! The commands that a supervisor or a script probes a node with.

use std::time::Duration;

use anyhow::Result;
use kv_client::{Client, Error};

use crate::{Status, arguments::NodeFlags, complain};

pub fn alive(node: &NodeFlags) -> Result<Status> {
    verdict(Client::check_alive(node.store.address(), &node.options()))
}

pub fn ready(node: &NodeFlags, wait: Option<Duration>) -> Result<Status> {
    verdict(match wait.filter(|it| !it.is_zero()) {
        Some(limit) => Client::wait_until_ready(node.store.address(), &node.options(), limit),
        None => Client::check_ready(node.store.address(), &node.options()),
    })
}

fn verdict(probe: Result<(), Error>) -> Result<Status> {
    match probe {
        Err(Error::NotApplied(why)) => complain(why),
        result => return Ok(result.map(|()| Status::Done)?),
    }
    Ok(Status::No)
}
