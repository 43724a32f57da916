//! The kernel's connection manager, which joins queue pairs by IP address. iWARP needs it.
//!
//! The queue pairs are made without it, so that they are like any other once they are joined.

use std::{
    ffi::CStr,
    io, mem,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    os::fd::BorrowedFd,
    ptr,
};

use layouts::rdma::{Network, PortAddress, Rendezvous};
use rdma_sys::{
    ibv_qp_attr, ibv_qp_attr_mask, ibv_qp_state as state, rdma_cm_event_type as event, rdma_cm_id,
    rdma_conn_param, rdma_event_channel, rdma_port_space,
};
use rustix::{
    event::PollFlags,
    net::{SocketAddrAny, addr::SocketAddrArg},
};

use super::{
    Context, Error, Handle, QueuePair, Rights, check,
    inheritance::Files,
    library::ManagerLibrary,
    queue_pair::{ACK_TIMEOUT, RETRIES},
};
use crate::{
    Deadline,
    control::{nonce, time_left},
    fork, wait,
};

/// One end of a managed connection, or a place where one is awaited. Dropping it disconnects.
#[derive(Debug)]
pub struct Manager {
    library: &'static ManagerLibrary,
    channel: Handle<rdma_event_channel>,
    /// Its own, and then any that a request has brought.
    ids: Vec<Handle<rdma_cm_id>>,
    files: Files,
}

fn raw_address(address: PortAddress, port: u16) -> SocketAddrAny {
    SocketAddr::new(Ipv6Addr::from(address.gid).to_canonical(), port).as_any()
}

impl Manager {
    /// One that is bound to an address of this host.
    pub fn new(address: PortAddress) -> Result<Self, Error> {
        // librdmacm has process-wide locks, which it takes to make, bind and destroy ids and to
        // report their events.
        fork::postponed(|| Self::bind(address))
    }

    fn bind(address: PortAddress) -> Result<Self, Error> {
        let library = ManagerLibrary::get()?;
        // SAFETY: it takes nothing.
        let channel = Handle::new("rdma_create_event_channel", unsafe {
            (library.rdma_create_event_channel)()
        })?;
        // SAFETY: the channel lives, and its file is open until it is destroyed.
        let files = unsafe { Files::new(&[(*channel.raw()).fd]) };
        let (mut this, mut id) =
            (Self { library, channel, ids: Vec::new(), files }, ptr::null_mut());
        // SAFETY: the channel lives, and the call only writes the id.
        check("rdma_create_id", unsafe {
            (library.rdma_create_id)(
                this.channel.raw(),
                &mut id,
                ptr::null_mut(),
                rdma_port_space::RDMA_PS_TCP,
            )
        })?;
        this.ids.push(Handle::new("rdma_create_id", id)?);
        // SAFETY: the id lives, and the call only reads the address.
        check("rdma_bind_addr", unsafe {
            (library.rdma_bind_addr)(id, raw_address(address, 0).as_ptr().cast())
        })?;
        Ok(this)
    }

    /// Those of some addresses of this host that lead to one port.
    pub fn addresses_of(
        context: &Context,
        port: u8,
        among: &[Ipv6Addr],
    ) -> Result<Vec<PortAddress>, Error> {
        ManagerLibrary::get()?;
        let leads_there = |&address: &PortAddress| {
            Self::new(address).is_ok_and(|this| {
                // SAFETY: the id lives, and so does the device that it is bound to, if it is.
                unsafe {
                    let rdma_cm_id { verbs, port_num, .. } = *this.id();
                    let name =
                        || CStr::from_ptr((context.library.ibv_get_device_name)((*verbs).device));
                    !verbs.is_null()
                        && port_num == port
                        && name().to_string_lossy() == context.name()
                }
            })
        };
        let managed = |ip: Ipv6Addr| PortAddress { network: Network::Managed, gid: ip.octets() };
        Ok(among.iter().copied().map(managed).filter(leads_there).collect())
    }

    fn id(&self) -> *mut rdma_cm_id {
        self.ids.last().expect("it has its own").raw()
    }

    /// Begins to wait for one request.
    pub fn listen(&self) -> Result<Rendezvous, Error> {
        // SAFETY: the id lives.
        unsafe {
            check("rdma_listen", (self.library.rdma_listen)(self.id(), 4))?;
            Ok(Rendezvous {
                port: u16::from_be((self.library.rdma_get_src_port)(self.id())),
                secret: nonce(),
            })
        }
    }

    /// Waits for a request that carries the secret, and turns others away.
    pub fn await_request(
        &mut self,
        rendezvous: Rendezvous,
        deadline: &mut Deadline,
    ) -> Result<(), Error> {
        while self.next_event(&[event::RDMA_CM_EVENT_CONNECT_REQUEST], deadline)?.1
            != Some(rendezvous.secret)
        {
            self.destroy_last();
        }
        // SAFETY: the listener lives, and is not used again.
        fork::postponed(|| unsafe { (self.library.rdma_destroy_id)(self.ids.remove(0).raw()) });
        Ok(())
    }

    /// Joins a queue pair to the one that asked.
    pub fn accept(&self, queue_pair: &QueuePair, rights: Rights) -> Result<(), Error> {
        self.advance(
            queue_pair,
            &[state::IBV_QPS_INIT, state::IBV_QPS_RTR, state::IBV_QPS_RTS],
            rights,
        )?;
        // SAFETY: the id lives, and the call only reads the parameters.
        check("rdma_accept", unsafe {
            (self.library.rdma_accept)(self.id(), &mut parameters(queue_pair, &[]))
        })
    }

    /// Joins a queue pair to the one that a node has waiting.
    pub fn connect(
        &mut self,
        queue_pair: &QueuePair,
        to: PortAddress,
        at: Rendezvous,
        deadline: &mut Deadline,
    ) -> Result<(), Error> {
        let (library, id) = (self.library, self.id());
        let millis = deadline.remaining().unwrap_or_default().as_millis().clamp(1, 60_000) as i32;
        let mut class = queue_pair.path().traffic_class;
        // SAFETY: the id lives, and the calls only read what they are given. Option 0 of level 0 is the type of service.
        unsafe {
            check(
                "rdma_set_option",
                (library.rdma_set_option)(id, 0, 0, (&raw mut class).cast(), 1),
            )?;
            check(
                "rdma_resolve_addr",
                (library.rdma_resolve_addr)(
                    id,
                    ptr::null(),
                    raw_address(to, at.port).as_ptr().cast(),
                    millis,
                ),
            )?;
            self.next_event(&[event::RDMA_CM_EVENT_ADDR_RESOLVED], deadline)?;
            check("rdma_resolve_route", (library.rdma_resolve_route)(id, millis))?;
            self.next_event(&[event::RDMA_CM_EVENT_ROUTE_RESOLVED], deadline)?;
            self.advance(queue_pair, &[state::IBV_QPS_INIT], Rights::Write)?;
            check(
                "rdma_connect",
                (library.rdma_connect)(id, &mut parameters(queue_pair, &at.secret)),
            )?;
        }
        // On iWARP the kernel takes the remaining steps itself.
        let ends = [event::RDMA_CM_EVENT_ESTABLISHED, event::RDMA_CM_EVENT_CONNECT_RESPONSE];
        if self.next_event(&ends, deadline)?.0 == event::RDMA_CM_EVENT_CONNECT_RESPONSE {
            self.advance(queue_pair, &[state::IBV_QPS_RTR, state::IBV_QPS_RTS], Rights::Write)?;
            // SAFETY: the id lives.
            check("rdma_establish", unsafe { (library.rdma_establish)(id) })?;
        }
        Ok(())
    }

    fn advance(
        &self,
        queue_pair: &QueuePair,
        states: &[state::Type],
        rights: Rights,
    ) -> Result<(), Error> {
        for &next in states {
            // SAFETY: it holds only integers.
            let (mut to, mut fields): (ibv_qp_attr, _) = (unsafe { mem::zeroed() }, 0);
            to.qp_state = next;
            // SAFETY: the id lives, and the call only writes the two results.
            check("rdma_init_qp_attr", unsafe {
                (self.library.rdma_init_qp_attr)(self.id(), &mut to, &mut fields)
            })?;
            let reads = queue_pair.path().limits.reads_in_flight;
            (to.qp_access_flags, to.timeout, to.max_rd_atomic, to.max_dest_rd_atomic) =
                (rights.flags(), ACK_TIMEOUT, reads, reads);
            to.path_mtu = to.path_mtu.min(queue_pair.path().mtu_code());
            queue_pair.modify(&mut to, ibv_qp_attr_mask(fields as u32))?;
        }
        Ok(())
    }

    /// The kind of the next event, which must be one of these, and the first of its private data.
    fn next_event(
        &mut self,
        kinds: &[event::Type],
        deadline: &mut Deadline,
    ) -> Result<(event::Type, Option<[u8; 16]>), Error> {
        let failed = |cause| Error::Verb { call: "rdma_cm", cause };
        // SAFETY: the file is open for as long as the channel lives.
        let file = unsafe { BorrowedFd::borrow_raw((*self.channel.raw()).fd) };
        while !wait::for_one(file, PollFlags::IN, Some(time_left(deadline).map_err(failed)?))
            .map_err(failed)?
        {}
        let mut raw = ptr::null_mut();
        // SAFETY: the channel lives. The event and its data last until it is acknowledged.
        let (kind, data, name) = unsafe {
            fork::postponed_briefly(|| {
                check(
                    "rdma_get_cm_event",
                    (self.library.rdma_get_cm_event)(self.channel.raw(), &mut raw),
                )
            })?;
            let (kind, mut data) = ((*raw).event, None);
            if kind == event::RDMA_CM_EVENT_CONNECT_REQUEST {
                self.ids.extend(Handle::new("rdma_get_cm_event", (*raw).id).ok());
                let rdma_conn_param { private_data, private_data_len, .. } = (*raw).param.conn;
                data = (private_data_len >= 16).then(|| private_data.cast::<[u8; 16]>().read());
            }
            (self.library.rdma_ack_cm_event)(raw);
            (kind, data, CStr::from_ptr((self.library.rdma_event_str)(kind)))
        };
        kinds
            .contains(&kind)
            .then_some((kind, data))
            .ok_or_else(|| failed(io::Error::other(name.to_string_lossy())))
    }

    fn destroy_last(&mut self) {
        // SAFETY: the id lives, all its events are acknowledged, and it is not used again.
        let destroy = |id: Handle<_>| unsafe { (self.library.rdma_destroy_id)(id.raw()) };
        fork::postponed(|| self.ids.pop().map(destroy));
    }
}

impl Drop for Manager {
    fn drop(&mut self) {
        while !self.ids.is_empty() {
            self.destroy_last();
        }
        // SAFETY: its ids are gone, and it is not used again.
        let destroy = || unsafe { (self.library.rdma_destroy_event_channel)(self.channel.raw()) };
        self.files.close_with(destroy);
    }
}

fn parameters(queue_pair: &QueuePair, data: &[u8]) -> rdma_conn_param {
    let reads = queue_pair.path().limits.reads_in_flight;
    rdma_conn_param {
        private_data: if data.is_empty() { ptr::null() } else { data.as_ptr().cast() },
        private_data_len: data.len() as u8,
        responder_resources: reads,
        initiator_depth: reads,
        flow_control: 0,
        retry_count: RETRIES,
        rnr_retry_count: 0,
        srq: 0,
        qp_num: queue_pair.endpoint().queue_pair,
    }
}

/// The addresses of this network namespace, or of one interface, that another host could reach.
/// IPv4 ones are mapped.
pub fn host_addresses(interface: Option<&str>) -> Vec<Ipv6Addr> {
    let all = fork::interfaces().into_iter();
    let mapped = |ip| match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    let all = all.filter(|it| interface.is_none_or(|name| name == it.name));
    all.filter(|it| !it.is_loopback() && !it.is_link_local()).map(|it| mapped(it.ip())).collect()
}
