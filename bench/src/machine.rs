//! What a row was measured on.

use std::{fs, path::PathBuf, thread};

/// The value of the first line of a `/proc` file that has this name.
pub fn field(path: &str, name: &str) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    fields.find(|field| field.0.trim() == name).map(|field| field.1.trim().to_owned())
}

/// Such a field that is a size, in bytes.
pub fn bytes(path: &str, name: &str) -> Option<f64> {
    Some(field(path, name)?.strip_suffix(" kB")?.parse::<f64>().ok()? * 1024.0)
}

/// The hardware and the kernel, in a line.
pub fn describe() -> String {
    let cpu = |name| field("/proc/cpuinfo", name);
    let is_virtual = cpu("flags").is_some_and(|flags| flags.contains("hypervisor"));
    let cache = read("/sys/devices/system/cpu/cpu0/cache/index3/size".into());
    let parts = [
        is_virtual.then(|| "a virtual machine".to_owned()),
        cpu("model name"),
        cpu("cpu family").map(|family| format!("family {family}")),
        thread::available_parallelism().ok().map(|cores| format!("{cores} cores")),
        cache.map(|size| format!("{size} of L3 cache")),
        bytes("/proc/meminfo", "MemTotal").map(|all| format!("{:.0} GiB", all / 2f64.powi(30))),
        read("/proc/sys/kernel/osrelease".into()).map(|release| format!("Linux {release}")),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

/// The memory of a process that is its own, and no file's.
pub fn resident_bytes(process: u32) -> Option<f64> {
    bytes(&format!("/proc/{process}/status"), "RssAnon")
}

fn read(path: PathBuf) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

/// An RDMA device with an active port.
pub struct Device {
    pub name: String,
    pub is_emulated: bool,
}

/// A card if there is one, and else any device. `FARKV_RDMA_DEVICE` narrows the choice.
pub fn rdma_device() -> Option<Device> {
    let wanted = std::env::var("FARKV_RDMA_DEVICE").ok();
    let devices = fs::read_dir("/sys/class/infiniband").ok()?.flatten().filter_map(|device| {
        let mut ports = fs::read_dir(device.path().join("ports")).ok()?.flatten();
        ports.find(|port| {
            read(port.path().join("state")).is_some_and(|it| it.ends_with(" ACTIVE"))
        })?;
        let is_named = |list: &String| list.split(',').any(|it| device.file_name() == it.trim());
        wanted.as_ref().is_none_or(is_named).then(|| Device {
            name: device.file_name().to_string_lossy().into(),
            // Only Soft-RoCE names the network interface that it runs on.
            is_emulated: device.path().join("parent").exists(),
        })
    });
    devices.min_by_key(|device| device.is_emulated)
}
