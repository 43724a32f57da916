//! Frames that carry a file descriptor, on a Unix socket that keeps them whole.

use std::{
    fs::File,
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use layouts::control::{self, MAX_OPENING_BYTES, WireError};
use rustix::{
    io::Errno,
    net::{
        self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags,
        SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags,
        SocketType,
        sockopt::{self, Timeout},
    },
};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    Deadline,
    control::{OpenError, closed, frame, time_left},
    fork::{self, CloseOnFork},
    interrupt,
};

const BACKLOG: i32 = 4096;

fn socket(flags: SocketFlags) -> io::Result<CloseOnFork<OwnedFd>> {
    let flags = flags | SocketFlags::CLOEXEC;
    Ok(CloseOnFork::open(|| {
        net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)
    })?)
}

/// A listener that never blocks.
pub(super) fn listen(name: &str) -> io::Result<CloseOnFork<OwnedFd>> {
    let listener = socket(SocketFlags::NONBLOCK)?;
    net::bind(&listener, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
    net::listen(&listener, BACKLOG)?;
    Ok(listener)
}

pub(super) fn connect(name: &str, deadline: &mut Deadline) -> io::Result<CloseOnFork<OwnedFd>> {
    let socket = socket(SocketFlags::empty())?;
    let address = SocketAddrUnix::new_abstract_name(name.as_bytes())?;
    loop {
        let limit = interrupt::slice(time_left(deadline)?);
        sockopt::set_socket_timeout(&socket, Timeout::Send, Some(limit))?;
        match net::connect(&socket, &address) {
            Err(Errno::AGAIN | Errno::INTR) => {}
            connected => return Ok(connected.map(|()| socket)?),
        }
    }
}

/// Sends the only frame in this direction, for which there is always room.
pub(super) fn send<T: Serialize>(
    socket: impl AsFd,
    message: &T,
    file: Option<BorrowedFd<'_>>,
) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut files = SendAncillaryBuffer::new(&mut space);
    if file.is_some() {
        files.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    net::sendmsg(socket, &[IoSlice::new(&frame(message))], &mut files, flags)?;
    Ok(())
}

/// Takes a frame that has arrived, and the file that came with it.
pub(super) fn receive<T: DeserializeOwned>(
    socket: impl AsFd,
) -> Result<(T, Option<CloseOnFork<File>>), OpenError> {
    let (mut input, file) = fork::postponed(|| receive_bytes(socket))?;
    Ok((control::take_frame(&mut input, MAX_OPENING_BYTES)?.ok_or(WireError::Malformed)?, file))
}

fn receive_bytes(socket: impl AsFd) -> io::Result<(Vec<u8>, Option<CloseOnFork<File>>)> {
    let mut input = vec![0; MAX_OPENING_BYTES];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut files = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let received = net::recvmsg(socket, &mut [IoSliceMut::new(&mut input)], &mut files, flags);
    input.truncate(received?.bytes);
    if input.is_empty() {
        return Err(closed());
    }
    let file = files.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    Ok((input, file.map(|it| CloseOnFork::new(it.into()))))
}
