//! The `--rdma-*` flags, which are the same in every program.

use fabric::{GidChoice, RdmaSettings};

/// For clap's `flatten`. The variables are read later, by the library.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "RDMA", about = None, long_about = None)]
pub struct Rdma {
    /// Use only this device, such as mlx5_1; a client takes several, with commas between them [default: $FARKV_RDMA_DEVICE, or any]
    #[arg(long, global = true, value_name = "NAME")]
    rdma_device: Option<String>,
    /// On RoCE, use only the addresses of this network interface [default: $FARKV_RDMA_INTERFACE, or any]
    #[arg(long, global = true, value_name = "NAME")]
    rdma_interface: Option<String>,
    /// Use only this GID, by its index or its address [default: $FARKV_RDMA_GID, or any]
    #[arg(long, global = true, value_name = "GID")]
    #[arg(value_parser = |it: &str| RdmaSettings::GID.parse(it))]
    rdma_gid: Option<GidChoice>,
    /// The largest path MTU: 256, 512, 1024, 2048 or 4096 [default: $FARKV_RDMA_MTU, or the port's]
    #[arg(long, global = true, value_name = "BYTES")]
    #[arg(value_parser = |it: &str| RdmaSettings::MTU.parse(it))]
    rdma_mtu: Option<u16>,
    /// The InfiniBand partition, such as 0x8001 [default: $FARKV_RDMA_PARTITION_KEY]
    #[arg(long, global = true, value_name = "KEY")]
    #[arg(value_parser = |it: &str| RdmaSettings::PARTITION_KEY.parse(it))]
    rdma_partition_key: Option<u16>,
    /// From 0 to 15; on RoCE it gives the VLAN priority [default: $FARKV_RDMA_SERVICE_LEVEL]
    #[arg(long, global = true, value_name = "LEVEL")]
    #[arg(value_parser = |it: &str| RdmaSettings::SERVICE_LEVEL.parse(it))]
    rdma_service_level: Option<u8>,
    /// For lossless Ethernet, often 106 [default: $FARKV_RDMA_TRAFFIC_CLASS, or the node's, or 0]
    #[arg(long, global = true, value_name = "CLASS")]
    #[arg(value_parser = |it: &str| RdmaSettings::TRAFFIC_CLASS.parse(it))]
    rdma_traffic_class: Option<u8>,
}

impl Rdma {
    /// What the flags say.
    pub fn settings(&self) -> RdmaSettings {
        RdmaSettings {
            device: self.rdma_device.clone(),
            interface: self.rdma_interface.clone(),
            gid: self.rdma_gid,
            mtu: self.rdma_mtu,
            partition_key: self.rdma_partition_key,
            service_level: self.rdma_service_level,
            traffic_class: self.rdma_traffic_class,
            ..RdmaSettings::default()
        }
    }

    /// Each flag, and whether it was given.
    pub fn given(&self) -> [(&'static str, bool); 7] {
        [
            ("--rdma-device", self.rdma_device.is_some()),
            ("--rdma-interface", self.rdma_interface.is_some()),
            ("--rdma-gid", self.rdma_gid.is_some()),
            ("--rdma-mtu", self.rdma_mtu.is_some()),
            ("--rdma-partition-key", self.rdma_partition_key.is_some()),
            ("--rdma-service-level", self.rdma_service_level.is_some()),
            ("--rdma-traffic-class", self.rdma_traffic_class.is_some()),
        ]
    }
}
