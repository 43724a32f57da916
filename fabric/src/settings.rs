//! The few things about RDMA that an operator may have to say.

/// Overrides for hosts where the defaults will not do.
#[derive(Clone, Debug, Default)]
pub struct RdmaSettings {
    /// The only device to consider. The default is `FARKV_RDMA_DEVICE`.
    pub device: Option<String>,
    /// Selects the lossless priority of an Ethernet fabric. The default is `FARKV_RDMA_TRAFFIC_CLASS`.
    pub traffic_class: Option<u8>,
    /// On RoCE: only GIDs of this network interface.
    pub interface: Option<String>,
    /// Only this GID.
    pub gid: Option<GidChoice>,
    /// The largest path MTU to use: 256, 512, 1024, 2048 or 4096.
    pub mtu: Option<u16>,
    /// The InfiniBand partition. Its membership bit is ignored.
    pub partition_key: Option<u16>,
    /// From 0 to 15. On RoCE, it gives the VLAN priority.
    pub service_level: Option<u8>,
    /// On a node: its CPU does the atomics, even if its card could.
    pub swaps_on_cpu: bool,
    /// On a node: lanes are joined by the connection manager, even if the card is not iWARP.
    pub is_managed: bool,
}

/// Names an entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GidChoice {
    /// By its index, which can change when an address is removed and added.
    Index(u8),
    /// By the GID, or on RoCE by its IP address.
    Address(std::net::IpAddr),
}

#[cfg(all(feature = "rdma", target_os = "linux"))]
impl RdmaSettings {
    pub(crate) fn or_environment(&self) -> Result<Self, crate::rdma::Error> {
        use crate::control::text_variable as read;

        let (name, expected) = ("FARKV_RDMA_TRAFFIC_CLASS", "a number from 0 to 255");
        let parse = |value: String| {
            value.parse().or(Err(crate::rdma::Error::Setting { name, value, expected }))
        };
        let traffic_class =
            self.traffic_class.map(Ok).or_else(|| read(name).map(parse)).transpose()?;
        let device =
            self.device.as_deref().map(str::trim).filter(|it| !it.is_empty()).map(Into::into);
        Ok(Self {
            device: device.or_else(|| read("FARKV_RDMA_DEVICE")),
            traffic_class,
            ..self.clone()
        })
    }
}

/// Why this build lacks a transport, if it does.
pub(crate) fn why_absent(transport: layouts::Transport) -> Option<&'static str> {
    match transport {
        layouts::Transport::Tcp => None,
        _ if cfg!(not(target_os = "linux")) => Some("this transport needs Linux"),
        layouts::Transport::Rdma if cfg!(not(feature = "rdma")) => Some(
            "this program was built without the `rdma` feature; build it with `--features rdma`",
        ),
        _ => None,
    }
}
