//! The few things about RDMA that an operator may have to say.

use std::{fmt, net::IpAddr};

use crate::control::text_variable;

/// Overrides for hosts where the defaults will not do. What is not set comes from the variable
/// of its name, such as `FARKV_RDMA_MTU`.
#[derive(Clone, Debug, Default)]
pub struct RdmaSettings {
    /// The only device to consider. A client may have several, with commas between them.
    pub device: Option<String>,
    /// Selects the lossless priority of an Ethernet fabric.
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
#[non_exhaustive]
pub enum GidChoice {
    /// By its index, which can change when an address is removed and added.
    Index(u8),
    /// By the GID, or on RoCE by its IP address.
    Address(IpAddr),
}

impl fmt::Display for GidChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Index(index) => index.fmt(f),
            Self::Address(address) => address.fmt(f),
        }
    }
}

/// The values that one setting takes, whether from a flag, a variable or a call.
#[derive(Debug)]
pub struct Setting<T> {
    name: &'static str,
    variable: &'static str,
    expected: &'static str,
    read: fn(&str) -> Option<T>,
}

/// A value that its setting does not take.
#[derive(Debug, thiserror::Error)]
#[error("{name} is {value:?}, but must be {expected}")]
pub struct BadSetting {
    name: &'static str,
    value: String,
    expected: &'static str,
}

impl<T: fmt::Display> Setting<T> {
    /// Reads a value, or says what it must be.
    pub fn parse(&self, text: &str) -> Result<T, String> {
        (self.read)(text.trim()).ok_or_else(|| format!("must be {}", self.expected))
    }

    /// The value that was given, or else the variable's. Either is checked.
    fn resolve(&self, given: Option<T>, variable: Variables) -> Result<Option<T>, BadSetting> {
        let given = given.map(|it| (self.name, it.to_string()));
        let named = given.or_else(|| Some((self.variable, variable(self.variable)?)));
        let expected = self.expected;
        let read = |(name, value): (_, String)| {
            (self.read)(&value).ok_or(BadSetting { name, value, expected })
        };
        named.map(read).transpose()
    }
}

type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

/// A number in decimal, or in hexadecimal after `0x`.
fn number<T: TryFrom<u32>>(text: &str) -> Option<T> {
    let number = match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(digits) => u32::from_str_radix(digits, 16),
        None => text.parse(),
    };
    number.ok()?.try_into().ok()
}

#[allow(missing_docs)]
impl RdmaSettings {
    pub const GID: Setting<GidChoice> = Setting {
        name: "rdma_gid",
        variable: "FARKV_RDMA_GID",
        expected: "an index from 0 to 255, a GID or an IP address",
        read: |text| {
            let address = text.parse().ok().filter(|it: &IpAddr| !it.is_unspecified());
            number(text).map(GidChoice::Index).or(address.map(GidChoice::Address))
        },
    };
    pub const MTU: Setting<u16> = Setting {
        name: "rdma_mtu",
        variable: "FARKV_RDMA_MTU",
        expected: "256, 512, 1024, 2048 or 4096",
        read: |text| number(text).filter(|it| [256, 512, 1024, 2048, 4096].contains(it)),
    };
    pub const PARTITION_KEY: Setting<u16> = Setting {
        name: "rdma_partition_key",
        variable: "FARKV_RDMA_PARTITION_KEY",
        expected: "a number from 1 to 0xffff, other than 0x8000",
        // The top bit is the membership, and a key with no other bit marks an unused entry.
        read: |text| number(text).filter(|it| it & 0x7fff != 0),
    };
    pub const SERVICE_LEVEL: Setting<u8> = Setting {
        name: "rdma_service_level",
        variable: "FARKV_RDMA_SERVICE_LEVEL",
        expected: "a number from 0 to 15",
        read: |text| number(text).filter(|&it| it <= 15),
    };
    pub const TRAFFIC_CLASS: Setting<u8> = Setting {
        name: "rdma_traffic_class",
        variable: "FARKV_RDMA_TRAFFIC_CLASS",
        expected: "a number from 0 to 255",
        read: number,
    };
}

impl RdmaSettings {
    /// Checks the values that are set, without the variables or any device.
    pub fn check(&self) -> Result<(), BadSetting> {
        self.or_variables(&|_| None).map(drop)
    }

    /// Fills in what is not set from the environment, and checks every value.
    pub fn resolved(&self) -> Result<Self, BadSetting> {
        self.or_variables(&text_variable)
    }

    #[cfg(all(feature = "rdma", target_os = "linux"))]
    pub(crate) fn or_environment(&self) -> Result<Self, crate::rdma::Error> {
        self.resolved().map_err(|BadSetting { name, value, expected }| {
            crate::rdma::Error::Setting { name, value, expected }
        })
    }

    fn or_variables(&self, variable: Variables) -> Result<Self, BadSetting> {
        let name = |given: &Option<String>, fallback| {
            let given = given.as_deref().map(str::trim).filter(|it| !it.is_empty());
            given.map(Into::into).or_else(|| variable(fallback))
        };
        Ok(Self {
            device: name(&self.device, "FARKV_RDMA_DEVICE"),
            interface: name(&self.interface, "FARKV_RDMA_INTERFACE"),
            gid: Self::GID.resolve(self.gid, variable)?,
            mtu: Self::MTU.resolve(self.mtu, variable)?,
            partition_key: Self::PARTITION_KEY.resolve(self.partition_key, variable)?,
            service_level: Self::SERVICE_LEVEL.resolve(self.service_level, variable)?,
            traffic_class: Self::TRAFFIC_CLASS.resolve(self.traffic_class, variable)?,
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

#[cfg(test)]
mod tests {
    use super::*;

    fn with(given: &RdmaSettings, variables: &[(&str, &str)]) -> Result<RdmaSettings, BadSetting> {
        given.or_variables(&|name| {
            let found = variables.iter().find(|it| name.strip_prefix("FARKV_RDMA_") == Some(it.0));
            found.map(|it| it.1.to_owned())
        })
    }

    #[test]
    fn a_variable_fills_in_only_what_is_not_set() {
        let variables = [
            ("DEVICE", "mlx5_0,mlx5_1"),
            ("INTERFACE", "eth1"),
            ("GID", "10.0.0.1"),
            ("MTU", "1024"),
            ("PARTITION_KEY", "0x8001"),
            ("SERVICE_LEVEL", "3"),
            ("TRAFFIC_CLASS", "106"),
        ];
        let all = with(&RdmaSettings::default(), &variables).unwrap();
        assert_eq!([all.device.unwrap(), all.interface.unwrap()], ["mlx5_0,mlx5_1", "eth1"]);
        assert_eq!(all.gid, Some(GidChoice::Address([10, 0, 0, 1].into())));
        assert_eq!((all.mtu, all.partition_key), (Some(1024), Some(0x8001)));
        assert_eq!((all.service_level, all.traffic_class), (Some(3), Some(106)));

        let gid = Some(GidChoice::Index(3));
        let given = RdmaSettings { gid, mtu: Some(256), ..RdmaSettings::default() };
        let mixed = with(&given, &variables).unwrap();
        assert_eq!((mixed.gid, mixed.mtu, mixed.service_level), (gid, Some(256), Some(3)));
    }

    #[test]
    fn a_bad_value_is_named_as_it_was_given() {
        for (name, value) in [
            ("GID", "256"),
            ("GID", "::"),
            ("MTU", "1500"),
            ("PARTITION_KEY", "0x8000"),
            ("PARTITION_KEY", "0x10001"),
            ("SERVICE_LEVEL", "16"),
            ("TRAFFIC_CLASS", "-1"),
        ] {
            let why = with(&RdmaSettings::default(), &[(name, value)]).unwrap_err().to_string();
            assert!(why.starts_with(&format!("FARKV_RDMA_{name} is {value:?}, but must")), "{why}");
        }
        let why = RdmaSettings { mtu: Some(9000), ..RdmaSettings::default() }.check().unwrap_err();
        assert!(why.to_string().starts_with("rdma_mtu is \"9000\", but must be 256,"), "{why}");
    }
}
