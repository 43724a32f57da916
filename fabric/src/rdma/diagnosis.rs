//! Checks this host's devices, ports and limits.

use std::{fs, sync::Arc};

use layouts::{
    rdma::Network,
    region::{PROBE_ADDRESS, PROBE_VALUE},
};
use rustix::process::{Resource, getrlimit};

use super::{
    Error,
    card::Card,
    choice,
    loopback::Loopback,
    ports::{self, OpenPort},
};
use crate::{Finding, RdmaSettings, Region, Verdict};

const CAP_IPC_LOCK: u32 = 14;

pub fn diagnose(settings: &RdmaSettings, bytes: u64) -> Vec<Finding> {
    let failed = |subject, error: Error| {
        Finding::new(
            if error.is_absence() { Verdict::Absent } else { Verdict::Broken },
            subject,
            error,
        )
    };
    let ports = match settings
        .or_environment()
        .and_then(|it| ports::list(it.device.as_deref(), it.is_managed))
    {
        Ok(ports) => ports,
        Err(error) => return vec![failed("device", error)],
    };
    let has_port = ports.iter().any(Result::is_ok);
    let mut findings = Vec::new();
    for port in ports {
        match port {
            Ok(port) => findings.extend(describe(&port)),
            // Many a card has a second port with no cable.
            Err(error) if has_port => findings.push(Finding::new(Verdict::Slow, "port", error)),
            Err(error) => findings.push(failed("port", error)),
        }
    }
    let limit = getrlimit(Resource::Memlock).current.filter(|_| !may_pin_anything());
    findings.push(match limit {
        Some(limit) if limit < bytes => failed("memlock", Error::Memlock { bytes, limit }),
        Some(limit) => Finding::new(Verdict::Fine, "memlock", format_args!("{limit} bytes")),
        None => Finding::new(Verdict::Fine, "memlock", "no limit"),
    });
    findings.extend(
        has_port.then(|| try_atomics(settings).unwrap_or_else(|error| failed("atomics", error))),
    );
    findings
}

fn may_pin_anything() -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status
        .lines()
        .find_map(|it| u64::from_str_radix(it.strip_prefix("CapEff:")?.trim(), 16).ok());
    // A capability in a user namespace does not count.
    let is_whole =
        fs::read_to_string("/proc/self/uid_map").map_or(true, |it| it.contains("4294967295"));
    is_whole && mask.is_some_and(|it| it >> CAP_IPC_LOCK & 1 == 1)
}

fn describe(port: &OpenPort) -> [Finding; 3] {
    let (name, mtu) = (&port.name, port.limits.mtu_bytes);
    let layer = match port.gids[0].address.network {
        Network::InfiniBand { .. } => "InfiniBand",
        _ => "Ethernet",
    };
    let speed =
        if port.emulated { "emulated".to_owned() } else { format!("{} Gb/s", port.gigabits) };
    let addresses = choice::list(port.gids.iter().map(|it| &it.address));
    [
        Finding::new(Verdict::Fine, "port", format_args!("{name} is active: {layer}, {speed}")),
        match port.is_configured() {
            true => Finding::new(Verdict::Fine, "gids", addresses),
            false => Finding::new(
                Verdict::Slow,
                "gids",
                format_args!(
                    "{addresses}: none can be routed; give the interface of {name} an IP address"
                ),
            ),
        },
        match mtu {
            4096 => Finding::new(Verdict::Fine, "mtu", mtu),
            _ => Finding::new(
                Verdict::Slow,
                "mtu",
                format_args!(
                    "{mtu} on {name}; for 4096, raise the MTU of its interface and switches to 4200"
                ),
            ),
        },
    ]
}

fn try_atomics(settings: &RdmaSettings) -> Result<Finding, Error> {
    let unusable = |cause| Error::CannotRegister { bytes: 4096, cause };
    let region = Region::private(4096).map_err(unusable)?;
    region.write(PROBE_ADDRESS, &PROBE_VALUE.to_le_bytes()).expect("the probe is in the header");
    let card = Arc::new(Card::new(Arc::new(region), settings, false, u64::MAX)?);
    let name = card.port.name.clone();
    Ok(match card.offer.has_atomics {
        true => Loopback::new(card)
            .map(|_| Finding::new(Verdict::Fine, "atomics", format_args!("they work on {name}")))?,
        false => Finding::new(
            Verdict::Slow,
            "atomics",
            format_args!(
                "{name} has none, so a node's CPU does them; RoCE and InfiniBand cards have"
            ),
        ),
    })
}
