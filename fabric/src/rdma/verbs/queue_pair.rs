//! A reliable queue pair. Once it is dropped, it carries out nothing more, for either end,
//! unless its domain then [has a stray pair](Domain::has_stray_pair).

use std::{
    mem, ptr,
    sync::{Arc, atomic::Ordering::SeqCst},
};

use layouts::rdma::{Endpoint, Limits, Network};
use rdma_sys::{
    ibv_qp, ibv_qp_attr, ibv_qp_attr_mask as mask, ibv_qp_init_attr, ibv_qp_state as state,
    ibv_qp_type, ibv_send_wr,
};

use super::{CompletionQueue, Domain, Error, Handle, Rights, blame_memlock, check, destroyed};
use crate::rdma::choice::Gid;

/// A packet is sent again after 4.096 µs times two to this power: 67 ms.
pub(super) const ACK_TIMEOUT: u8 = 14;
/// So a dead peer shows after half a second. Soft-RoCE takes 7 to mean for ever.
pub(super) const RETRIES: u8 = 6;
/// No device says how much it can inline, so these are tried in turn. With its headers, the first
/// fills four 64-byte blocks of a ConnectX's send queue.
const INLINE_BYTES: [u32; 4] = [220, 96, 32, 0];
const NUMBER_MASK: u32 = (1 << 24) - 1;

/// The way from a local port to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    /// The local port.
    pub port: u8,
    /// The local address.
    pub from: Gid,
    /// What both ends can do.
    pub limits: Limits,
    /// Goes into the header of every packet.
    pub traffic_class: u8,
    /// Where the local port's table has the partition.
    pub partition_index: u16,
    /// On RoCE, it gives the VLAN priority.
    pub service_level: u8,
}

impl Path {
    pub(super) fn mtu_code(&self) -> u32 {
        self.limits.mtu_bytes.ilog2() - 7
    }
}

/// A reliable queue pair that has no use for receives.
#[derive(Debug)]
pub struct QueuePair {
    handle: Handle<ibv_qp>,
    completions: Arc<CompletionQueue>,
    domain: Arc<Domain>,
    path: Path,
    first_packet: u32,
    inline_bytes: u32,
}

impl QueuePair {
    /// Makes a queue pair with room for `depth` requests.
    pub fn new(
        domain: &Arc<Domain>,
        completions: Arc<CompletionQueue>,
        path: Path,
        depth: u32,
    ) -> Result<Self, Error> {
        // Queue pair numbers are used again. At a random place in the sequence, the packets of a
        // client that was fenced are out of order for the number's next owner.
        let first_packet = getrandom::u32().map_err(|cause| Error::Verb {
            call: "getrandom",
            cause: std::io::Error::other(cause.to_string()),
        })?;
        let create = |inline_bytes| {
            // SAFETY: it holds only integers and pointers.
            let mut wanted: ibv_qp_init_attr = unsafe { mem::zeroed() };
            wanted.qp_type = ibv_qp_type::IBV_QPT_RC;
            (wanted.send_cq, wanted.recv_cq) = (completions.handle.raw(), completions.handle.raw());
            (wanted.cap.max_send_wr, wanted.cap.max_send_sge) = (depth, 1);
            (wanted.cap.max_recv_wr, wanted.cap.max_recv_sge) = (1, 1);
            wanted.cap.max_inline_data = inline_bytes;
            // SAFETY: the domain and the completion queue live.
            let pair =
                unsafe { (domain.context.library.ibv_create_qp)(domain.handle.raw(), &mut wanted) };
            Ok((Handle::new("ibv_create_qp", pair)?, wanted.cap.max_inline_data.min(inline_bytes)))
        };
        let [most, less @ ..] = INLINE_BYTES;
        let (context, most_pairs) = (&domain.context, domain.context.max_queue_pairs());
        let one_more = |count| (count < most_pairs).then_some(count + 1);
        if context.queue_pairs.fetch_update(SeqCst, SeqCst, one_more).is_err() {
            return Err(Error::Exhausted { device: context.name().into(), limit: most_pairs });
        }
        let (handle, inline_bytes) = less
            .into_iter()
            .fold(create(most), |made, bytes| made.or_else(|_: Error| create(bytes)))
            .inspect_err(|_| _ = context.queue_pairs.fetch_sub(1, SeqCst))
            .map_err(|error| match error {
                Error::Verb { cause, .. } if cause.raw_os_error() == Some(libc::EOPNOTSUPP) => {
                    Error::NoReliablePairs(context.name().into())
                }
                other => blame_memlock(other, None),
            })?;
        let (domain, first_packet) = (domain.clone(), first_packet & NUMBER_MASK);
        Ok(Self { handle, completions, domain, path, first_packet, inline_bytes })
    }

    /// What the peer needs to know.
    pub fn endpoint(&self) -> Endpoint {
        // SAFETY: the queue pair lives.
        let queue_pair = unsafe { (*self.handle.raw()).qp_num };
        Endpoint { address: self.path.from.address, queue_pair, first_packet: self.first_packet }
    }

    /// Joins it to its peer, which may then reach whatever the domain has registered for peers.
    pub fn connect(&self, peer: Endpoint, rights: Rights) -> Result<(), Error> {
        if peer.queue_pair | peer.first_packet > NUMBER_MASK {
            return Err(Error::Malformed("endpoint"));
        }
        let Path { port, from: Gid { index, address }, limits, traffic_class, .. } = self.path;
        // SAFETY: it holds only integers.
        let mut to: ibv_qp_attr = unsafe { mem::zeroed() };

        (to.port_num, to.qp_access_flags) = (port, rights.flags());
        (to.pkey_index, to.ah_attr.sl) = (self.path.partition_index, self.path.service_level);
        let fields = mask::IBV_QP_PKEY_INDEX | mask::IBV_QP_PORT | mask::IBV_QP_ACCESS_FLAGS;
        self.advance(state::IBV_QPS_INIT, &mut to, fields)?;

        let (lid, global) = match (address.network, peer.address.network) {
            (Network::InfiniBand { global: ours, .. }, Network::InfiniBand { lid, global }) => {
                (lid, ours || global)
            }
            _ => (0, true),
        };
        (to.ah_attr.port_num, to.ah_attr.dlid, to.ah_attr.is_global) = (port, lid, global.into());
        let header = &mut to.ah_attr.grh;
        (header.dgid.raw, header.sgid_index) = (peer.address.gid, index);
        (header.hop_limit, header.traffic_class) = (64, traffic_class);
        to.path_mtu = self.path.mtu_code();
        (to.dest_qp_num, to.rq_psn) = (peer.queue_pair, peer.first_packet);
        (to.max_dest_rd_atomic, to.min_rnr_timer) = (limits.reads_in_flight, 12);
        let fields = mask::IBV_QP_AV
            | mask::IBV_QP_PATH_MTU
            | mask::IBV_QP_DEST_QPN
            | mask::IBV_QP_RQ_PSN
            | mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | mask::IBV_QP_MIN_RNR_TIMER;
        // On RoCE, this is where the kernel looks for a route and a neighbour.
        self.advance(state::IBV_QPS_RTR, &mut to, fields).map_err(|error| match error {
            Error::Verb { cause, .. } => Error::no_path(address, peer.address, cause),
            other => other,
        })?;

        (to.timeout, to.retry_cnt) = (ACK_TIMEOUT, RETRIES);
        (to.sq_psn, to.max_rd_atomic) = (self.first_packet, limits.reads_in_flight);
        let fields = mask::IBV_QP_TIMEOUT
            | mask::IBV_QP_RETRY_CNT
            | mask::IBV_QP_RNR_RETRY
            | mask::IBV_QP_SQ_PSN
            | mask::IBV_QP_MAX_QP_RD_ATOMIC;
        self.advance(state::IBV_QPS_RTS, &mut to, fields)
    }

    /// Changes what its peer may do. A request beyond that is refused, and finishes both ends.
    pub fn set_rights(&self, rights: Option<Rights>) -> Result<(), Error> {
        // SAFETY: it holds only integers.
        let mut to: ibv_qp_attr = unsafe { mem::zeroed() };
        to.qp_access_flags = rights.map_or(0, Rights::flags);
        self.advance(state::IBV_QPS_RTS, &mut to, mask::IBV_QP_ACCESS_FLAGS)
    }

    fn advance(&self, state: state::Type, to: &mut ibv_qp_attr, fields: mask) -> Result<(), Error> {
        to.qp_state = state;
        self.modify(to, fields | mask::IBV_QP_STATE)
    }

    pub(super) fn modify(&self, to: &mut ibv_qp_attr, fields: mask) -> Result<(), Error> {
        let fields = fields.0 as i32;
        // SAFETY: the queue pair lives.
        let code =
            unsafe { (self.domain.context.library.ibv_modify_qp)(self.handle.raw(), to, fields) };
        check("ibv_modify_qp", code)
    }

    /// Posts a chain of requests with one doorbell. After an error, some may have been posted.
    ///
    /// # Safety
    /// The chain must be well formed. The memory that it names must not be used or freed until it
    /// has completed or this has been dropped.
    #[inline]
    pub unsafe fn post(&self, first: *mut ibv_send_wr) -> Result<(), Error> {
        let mut rejected = ptr::null_mut();
        // SAFETY: the caller's promise.
        check("ibv_post_send", unsafe {
            rdma_sys::ibv_post_send(self.handle.raw(), first, &mut rejected)
        })
    }

    /// Where its requests complete.
    #[inline]
    pub fn completions(&self) -> &CompletionQueue {
        &self.completions
    }

    /// Where to register memory for its requests.
    pub fn domain(&self) -> &Arc<Domain> {
        &self.domain
    }

    /// The way to its peer.
    pub fn path(&self) -> Path {
        self.path
    }

    /// The most data that a request can carry in itself.
    pub fn inline_bytes(&self) -> u32 {
        self.inline_bytes
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: the queue pair lives, and is not used again.
        let code = unsafe { (self.domain.context.library.ibv_destroy_qp)(self.handle.raw()) };
        self.domain.has_stray_pair.fetch_or(!destroyed("ibv_destroy_qp", code), SeqCst);
        self.domain.context.queue_pairs.fetch_sub(1, SeqCst);
    }
}
