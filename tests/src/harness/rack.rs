//! Soft-RoCE cards on a switch within a guest, and the faults that befall them.

use std::{
    fs,
    net::{Ipv4Addr, Ipv6Addr},
    path::PathBuf,
    process::Command,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
};

use anyhow::{Context, Result, ensure};

use super::{eventually, is_guest, programs::output_of};

/// The device `rxeN`, on the interface `ethN`. It can be had only within a guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Card(u8);

/// Three cards on one switch, with no fault of an earlier user left.
#[derive(Debug)]
pub struct Rack {
    /// They have 198.51.100.50, .100 and .150.
    pub cards: [Card; 3],
    _turn: MutexGuard<'static, ()>,
}

/// The cards that have been changed. Each command takes an emulated CPU a good part of a second,
/// so only these are restored.
static CHANGED: [AtomicBool; 4] = [const { AtomicBool::new(false) }; 4];

/// Runs `ip`, `tc` or `rdma` once, for some lines of commands.
fn batch(program: &str, lines: &str) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, format!("{lines}\n"))?;
    output_of(Command::new(program).arg("-b").arg(file.path())).map(drop).context(lines.to_owned())
}

impl Rack {
    /// Waits until no other thread has one.
    pub fn new() -> Result<Self> {
        static TURN: Mutex<()> = Mutex::new(());
        Card::of_guest()?;
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let this = Self { cards: [1, 2, 3].map(Card), _turn: turn };
        if !fs::exists("/sys/class/net/switch")? {
            this.wire()?;
        }
        for card in this.cards {
            if card.changed().load(Relaxed) {
                card.restore()?;
            }
            let gid = card.address().to_ipv6_mapped();
            card.await_port(true)?;
            eventually("the card has its address", || Ok(card.gids()?.contains(&gid)))?;
        }
        Ok(this)
    }

    fn wire(&self) -> Result<()> {
        // All the addresses are one kernel's. It must take packets that come from its own, and
        // answer ARP for each only on that address's interface.
        for (name, value) in [("accept_local", "1"), ("arp_ignore", "1"), ("arp_announce", "2")] {
            fs::write(format!("/proc/sys/net/ipv4/conf/all/{name}"), value)?;
        }
        let cable = |card @ Card(n)| {
            format!(
                "link add eth{n} mtu 4200 up type veth peer name port{n} mtu 4200
                link set port{n} master switch up
                address add {}/24 dev eth{n}",
                card.address()
            )
        };
        batch(
            "ip",
            &format!("link add switch up type bridge\n{}", self.cards.map(cable).join("\n")),
        )?;
        batch("rdma", &self.cards.map(Card::line_to_add).join("\n"))
    }
}

impl Card {
    /// The card that every guest has, which is in no rack.
    pub fn of_guest() -> Result<Self> {
        ensure!(is_guest(), "this changes devices, and is only for a guest of scripts/rdma-vm");
        Ok(Self(0))
    }

    /// The name of its device.
    pub fn device(self) -> String {
        format!("rxe{}", self.0)
    }

    /// The name of its network interface.
    pub fn interface(self) -> String {
        format!("eth{}", self.0)
    }

    pub(super) fn sysfs(self) -> PathBuf {
        PathBuf::from("/sys/class/infiniband").join(self.device())
    }

    fn port_file(self, name: &str) -> Result<String> {
        Ok(fs::read_to_string(self.sysfs().join("ports/1").join(name))?.trim().to_owned())
    }

    /// The address that a rack gives it. They differ in how many bits they share with the first.
    pub fn address(self) -> Ipv4Addr {
        Ipv4Addr::new(198, 51, 100, 50 * self.0)
    }

    /// The first entries of its GID table.
    pub fn gids(self) -> Result<Vec<Ipv6Addr>> {
        (0..8).map(|index| Ok(self.port_file(&format!("gids/{index}"))?.parse()?)).collect()
    }

    /// How many packets it has sent and received, by the kernel's count.
    pub fn packets(self) -> Result<u64> {
        // The kernel otherwise shows a count that is up to 10 ms old.
        fs::write(self.sysfs().join("ports/1/hw_counters/lifespan"), "0")?;
        let count = |name| Ok(self.port_file(&format!("hw_counters/{name}"))?.parse::<u64>()?);
        ["sent_pkts", "rcvd_pkts"].into_iter().map(count).sum()
    }

    fn changed(self) -> &'static AtomicBool {
        &CHANGED[usize::from(self.0)]
    }

    fn change(self, program: &str, lines: &str) -> Result<()> {
        self.changed().store(true, Relaxed);
        batch(program, lines)
    }

    fn restore(self) -> Result<()> {
        let (interface, address) = (self.interface(), self.address());
        let flush = format!("address flush dev {interface} scope global");
        batch(
            "ip",
            &format!("{flush}\naddress add {address}/24 dev {interface}\nlink set {interface} up"),
        )?;
        self.pass_packets()?;
        if !fs::exists(self.sysfs())? {
            self.add()?;
        }
        self.changed().store(false, Relaxed);
        Ok(())
    }

    /// Brings its port up or down.
    pub fn set_up(self, is_up: bool) -> Result<()> {
        let state = if is_up { "up" } else { "down" };
        self.change("ip", &format!("link set {} {state}", self.interface()))?;
        self.await_port(is_up)
    }

    fn await_port(self, is_up: bool) -> Result<()> {
        eventually("the port follows", || Ok(self.port_file("state")?.ends_with("ACTIVE") == is_up))
    }

    /// Gives it an address.
    pub fn add_address(self, address: Ipv4Addr) -> Result<()> {
        self.change("ip", &format!("address add {address}/24 dev {}", self.interface()))
    }

    /// Takes its addresses away. Its link-local GID stays.
    pub fn remove_addresses(self) -> Result<()> {
        self.change("ip", &format!("address flush dev {} scope global", self.interface()))
    }

    /// Deletes its device. Soft-RoCE waits until every process has closed the device.
    pub fn delete(self) -> Result<()> {
        // The command cannot be killed while it waits, so it has a thread that can be left behind.
        let line = format!("link delete {}", self.device());
        let deletion = thread::spawn(move || self.change("rdma", &line));
        eventually("every process has closed the deleted device", || Ok(deletion.is_finished()))?;
        deletion.join().expect("it does not panic")
    }

    fn line_to_add(self) -> String {
        format!("link add {} type rxe netdev {}", self.device(), self.interface())
    }

    /// Adds its device.
    pub fn add(self) -> Result<()> {
        self.change("rdma", &self.line_to_add())?;
        self.await_port(true)
    }

    /// Silently drops the RoCE packets of more than so many bytes, at `ingress`, `egress` or both.
    pub fn drop_packets(self, above_bytes: u16, directions: &[&str]) -> Result<()> {
        let interface = self.interface();
        let mut lines = vec![format!("qdisc add dev {interface} clsact")];
        // IPv6 has its length at another offset, and leaves its header of 40 bytes out of it.
        for (priority, protocol, header, offset, most) in
            [(1, "ip", "ip", 2, above_bytes), (2, "ipv6", "ip6", 4, above_bytes.saturating_sub(40))]
        {
            // A filter can only match bits. A length is greater if it agrees with `most` down to a
            // bit that it has and `most` lacks.
            for bit in (0..16).map(|it| 1u16 << it).filter(|it| most & it == 0) {
                let mask = !(bit - 1);
                let length = (most | bit) & mask;
                lines.extend(directions.iter().map(|direction| format!(
                    "filter add dev {interface} {direction} prio {priority} protocol {protocol} u32 \
                     match {header} protocol 17 0xff match {header} dport 4791 0xffff \
                     match u16 {length:#x} {mask:#x} at {offset} action drop"
                )));
            }
        }
        self.change("tc", &lines.join("\n"))
    }

    /// Undoes [`Card::drop_packets`], if that is in force.
    pub fn pass_packets(self) -> Result<()> {
        let qdisc = format!("dev {} clsact", self.interface());
        self.change("tc", &format!("qdisc replace {qdisc}\nqdisc delete {qdisc}"))
    }
}
