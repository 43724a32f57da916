//! What clients and tools ask about a server.

use super::{COMMANDS, Context, Outcome, Session, Spec, glob, keyspace, spec::Keys};
use crate::resp::{Args, Bounds, Reply};

/// Clients choose their commands by it.
pub const REDIS_VERSION: &str = "7.2.4";

pub fn role(_: Args<'_>) -> Outcome {
    Ok(Reply::Array(vec![Reply::bulk("master"), Reply::Integer(0), Reply::Array(Vec::new())]))
}

/// Many clients send INFO as they connect, so the sections that read the whole index come only when named.
pub fn info(Context { gateway, .. }: Context<'_>, args: Args<'_>) -> Outcome {
    let is_named = |name| (1..args.count()).any(|it| args.is(it, name));
    let is_wanted = |name| is_named(name) || is_named("all") || is_named("everything");
    let peers = gateway.peers.lock();
    let (clients, accepted, refused) = (peers.connected.len(), peers.accepted, peers.refused);
    drop(peers);
    let commands: u64 =
        (0..COMMANDS.len()).map(|index| gateway.sum(|it| &it.commands[index])).sum();
    let server = format!(
        "redis_version:{REDIS_VERSION} server_name:farkv farkv_version:{} farkv_transport:{} redis_mode:standalone \
         arch_bits:{} process_id:{} tcp_port:{} uptime_in_seconds:{}",
        env!("CARGO_PKG_VERSION"),
        gateway.client.transport(),
        usize::BITS,
        std::process::id(),
        gateway.address.port(),
        gateway.started.elapsed().as_secs(),
    );
    let stats = format!(
        "total_connections_received:{accepted} total_commands_processed:{commands} \
         rejected_connections:{refused} total_error_replies:{}",
        gateway.sum(|it| &it.errors),
    );
    let mut sections = vec![
        ("Server", server),
        (
            "Clients",
            format!(
                "connected_clients:{clients} maxclients:{} blocked_clients:0",
                gateway.limits.max_clients
            ),
        ),
        ("Persistence", "loading:0 aof_enabled:0".to_owned()),
        ("Stats", stats),
        ("Replication", "role:master connected_slaves:0".to_owned()),
        ("Cluster", "cluster_enabled:0".to_owned()),
    ];
    sections.retain(|it| args.count() == 1 || is_named("default") || is_wanted(it.0));
    if is_wanted("memory") || is_wanted("keyspace") {
        let store = gateway.client.stats()?;
        let policy = if store.evicts { "allkeys-lru" } else { "noeviction" };
        let (used, most) = (store.live_bytes + store.index_bytes, store.node.region_bytes);
        let memory = format!("used_memory:{used} maxmemory:{most} maxmemory_policy:{policy}");
        let all = [("Memory", memory), ("Keyspace", format!("db0:keys={}", store.keys))];
        sections.extend(all.into_iter().filter(|it| is_wanted(it.0)));
    }
    let lines = sections
        .iter()
        .map(|(name, fields)| format!("# {name}\r\n{}\r\n", fields.replace(' ', "\r\n")));
    Ok(Reply::Text(Vec::from_iter(lines).join("\r\n")))
}

pub fn config(session: &mut Session, args: Args<'_>) -> Outcome {
    let (gateway, limits) = (&session.gateway, session.gateway.limits);
    let settings = [
        ("appendonly", "no".to_owned()),
        ("client-query-buffer-limit", limits.max_buffer.to_string()),
        ("cluster-enabled", "no".to_owned()),
        ("databases", "1".to_owned()),
        ("maxclients", limits.max_clients.to_string()),
        ("notify-keyspace-events", String::new()),
        ("port", gateway.address.port().to_string()),
        ("proto-max-bulk-len", Bounds::BULK_BYTES.to_string()),
        ("save", String::new()),
        ("timeout", "0".to_owned()),
    ];
    let patterns = args.from(2).map(keyspace::pattern).collect::<Result<Vec<_>, _>>()?;
    let wanted = settings.into_iter().filter_map(|(name, value)| {
        let pattern =
            patterns.iter().find(|it| glob::matches(&it.to_ascii_lowercase(), name.as_bytes()))?;
        // A name comes back as it was typed.
        let name =
            if pattern.eq_ignore_ascii_case(name.as_bytes()) { pattern } else { name.as_bytes() };
        Some((Reply::bulk(name), Reply::Bulk(value.into())))
    });
    Ok(Reply::Map(wanted.collect()))
}

fn describe(spec: &Spec) -> Reply {
    let (places, has_count) = match spec.keys {
        Keys::None => ([0, 0, 0], false),
        Keys::First => ([1, 1, 1], false),
        Keys::FirstTwo => ([1, 2, 1], false),
        Keys::All => ([1, -1, 1], false),
        Keys::Pairs => ([1, -1, 2], false),
        Keys::Counted { .. } => ([0, 0, 0], true),
    };
    let only_reads = !spec.writes && places[0] > 0;
    let flags = [("write", spec.writes), ("readonly", only_reads), ("movablekeys", has_count)];
    let flags = flags.into_iter().filter(|it| it.1).map(|it| Reply::Status(it.0.into()));
    let mut fields = vec![
        Reply::bulk(spec.name),
        Reply::Integer(spec.arity.into()),
        Reply::Set(flags.collect()),
    ];
    fields.extend(places.map(Reply::Integer));
    // It has no categories, tips, specifications of keys or subcommands.
    fields.resize(10, Reply::Set(Vec::new()));
    Reply::Array(fields)
}

pub fn command(session: &mut Session, args: Args<'_>) -> Outcome {
    match &*args.text(1).to_lowercase() {
        "count" => Ok(Reply::count(COMMANDS.len())),
        "list" => Ok(Reply::Array(COMMANDS.iter().map(|it| Reply::bulk(it.name)).collect())),
        "info" if args.count() > 2 => {
            let mut found = session.context().new_list();
            for at in 2..args.count() {
                found.push(
                    COMMANDS.iter().find(|it| args.is(at, it.name)).map_or(Reply::Null, describe),
                )?;
            }
            Ok(found.into())
        }
        "getkeys" => {
            let args = args.after(2);
            let spec = &COMMANDS[Spec::find(args).or(Err("ERR Invalid command specified"))?];
            let keys = Vec::from_iter(spec.keys(args)?.map(Reply::bulk));
            if keys.is_empty() {
                Err("ERR The command has no key arguments".into())
            } else {
                Ok(Reply::Array(keys))
            }
        }
        _ => Ok(Reply::Array(COMMANDS.iter().map(describe).collect())),
    }
}
