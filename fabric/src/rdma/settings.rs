//! The two things about RDMA that an operator may have to say.

use super::Error;

/// Overrides for hosts where the defaults will not do.
#[derive(Clone, Debug, Default)]
pub(crate) struct Settings {
    /// The only device to consider.
    pub device: Option<String>,
    /// Selects the lossless priority of an Ethernet fabric.
    pub traffic_class: Option<u8>,
}

impl Settings {
    /// Reads `FARKV_RDMA_DEVICE` and `FARKV_RDMA_TRAFFIC_CLASS`.
    pub fn from_environment() -> Result<Self, Error> {
        let read = |name| {
            let value = std::env::var_os(name).filter(|value| !value.is_empty())?;
            Some(value.to_string_lossy().into_owned())
        };
        let (name, expected) = ("FARKV_RDMA_TRAFFIC_CLASS", "a number from 0 to 255");
        let parse = |value: String| value.parse().or(Err(Error::Setting { name, value, expected }));
        let traffic_class = read(name).map(parse).transpose()?;
        Ok(Self { device: read("FARKV_RDMA_DEVICE"), traffic_class })
    }
}
