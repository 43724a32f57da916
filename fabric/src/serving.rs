//! What a node is to serve, and where its memory should then lie.

use crate::{RdmaSettings, Transport};

/// What a host is to serve.
#[derive(Clone, Debug, Default)]
pub struct Serving {
    /// With none listed, it serves `tcp` and the best of the others that works.
    pub transports: Vec<Transport>,
    /// Which card to use, and how.
    pub rdma: RdmaSettings,
    /// Whether any client may only read. A card then pins the region twice.
    pub has_readers: bool,
    /// With none listed, it leaves `shm` out.
    pub omits_shm: bool,
}

impl Serving {
    /// While the result lives, the calling thread takes memory from the NUMA node of the card that
    /// would be served. Make the region meanwhile.
    pub fn place_near_card(&self) -> Placement {
        Placement {
            #[cfg(all(feature = "rdma", target_os = "linux"))]
            _near: self
                .may_serve(Transport::Rdma)
                .then(|| crate::rdma::NearCard::new(&self.rdma))
                .flatten(),
        }
    }

    pub(crate) fn may_serve(&self, transport: Transport) -> bool {
        self.transports.is_empty() || self.transports.contains(&transport)
    }
}

/// See [`Serving::place_near_card`].
#[derive(Debug)]
#[must_use]
pub struct Placement {
    #[cfg(all(feature = "rdma", target_os = "linux"))]
    _near: Option<crate::rdma::NearCard>,
}
