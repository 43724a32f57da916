//! Checks this host's devices, ports and limits.

use std::{fs, sync::Arc};

use layouts::{
    rdma::Network,
    region::{PROBE_ADDRESS, PROBE_VALUE},
};
use rustix::process::{Resource, getrlimit};

use super::{
    Error,
    card::{Card, Terms},
    choice,
    devices::Devices,
    loopback::Loopback,
    ports::{self, OpenPort},
    served_port::ServedPort,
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
    let listed = settings.or_environment().and_then(|settings| {
        let devices = Devices::of_process()?;
        Ok((ports::list(&devices, &settings)?, settings))
    });
    let (ports, settings) = match listed {
        Ok(listed) => listed,
        Err(error) => return vec![failed("device", error)],
    };
    let best = choice::node_port(ports.iter().flatten().cloned());
    let has_port = best.is_some();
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
        best.map(|port| {
            try_atomics(port, &settings).unwrap_or_else(|error| failed("atomics", error))
        }),
    );
    findings
}

pub fn usable_devices(settings: &RdmaSettings) -> Result<Vec<String>, Error> {
    let ports = ports::find(&*Devices::of_process()?, &settings.or_environment()?)?;
    let mut names = Vec::from_iter(ports.iter().map(|it| it.device.context().name().to_owned()));
    names.dedup();
    Ok(names)
}

/// What the maker of a card would ask first.
fn identify(port: &OpenPort) -> String {
    let (context, limits) = (port.device.context(), port.limits);
    let attributes = &context.attributes;
    let firmware = attributes.fw_ver.iter().take_while(|&&it| it != 0).map(|&it| it as u8 as char);
    let driver = fs::read_link(context.sysfs().join("device/driver")).unwrap_or_default();
    let or_unknown = |text: String| if text.is_empty() { "unknown".to_owned() } else { text };
    format!(
        "{}: vendor {:#x}, part {}, driver {}, firmware {}, NUMA node {}; at most {} queue pairs, \
         {} READs in flight on each, and {} bytes in a message",
        context.name(),
        attributes.vendor_id,
        attributes.vendor_part_id,
        or_unknown(driver.file_name().unwrap_or_default().to_string_lossy().into()),
        or_unknown(firmware.collect()),
        or_unknown(port.device.numa_node.iter().map(u32::to_string).collect()),
        context.max_queue_pairs(),
        limits.reads_in_flight,
        limits.message_bytes,
    )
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

fn describe(port: &OpenPort) -> [Finding; 4] {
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
        Finding::new(Verdict::Fine, "device", identify(port)),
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

fn try_atomics(port: OpenPort, settings: &RdmaSettings) -> Result<Finding, Error> {
    let unusable = |cause| Error::CannotRegister { bytes: 4096, cause };
    let region = Region::private(4096).map_err(unusable)?;
    region.write(PROBE_ADDRESS, &PROBE_VALUE.to_le_bytes()).expect("the probe is in the header");
    let (name, terms) = (port.name.clone(), Terms::new(&region, port.has_atomics, false));
    let card = Card::new(port.device.clone(), Arc::new(region), terms, Arc::new(drop))?;
    Loopback::new(&ServedPort::new(card, port, settings, 0))?;
    Ok(match terms.has_atomics {
        true => Finding::new(Verdict::Fine, "atomics", format_args!("they work on {name}")),
        false => Finding::new(
            Verdict::Slow,
            "atomics",
            format_args!(
                "{name} has none, so a node's CPU does them; RoCE and InfiniBand cards have"
            ),
        ),
    })
}
