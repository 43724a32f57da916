//! Every command.

use super::{
    Plain, connection, counters, expiry, introspection, keys, keyspace, lcs, several,
    spec::{Keys, OnKey, OnStore, Run, Spec},
    strings,
};
use crate::resp::Args;

const fn other(name: &'static str, arity: i8, run: Run) -> Spec {
    Spec { name, arity, writes: false, keys: Keys::None, run, plain: |_| None }
}

/// A command that reads its key's value.
const fn value(name: &'static str, arity: i8, one: OnKey) -> Spec {
    Spec {
        keys: Keys::First,
        ..other(name, arity, Run::Key { one, reads_value: true, several: None })
    }
}

/// One that needs only its key's length and expiry.
const fn key(name: &'static str, arity: i8, one: OnKey) -> Spec {
    Spec {
        keys: Keys::First,
        ..other(name, arity, Run::Key { one, reads_value: false, several: None })
    }
}

const fn script(name: &'static str) -> Spec {
    Spec { keys: Keys::Counted { at: 2, step: 1 }, ..other(name, -3, Run::Script) }
}

impl Spec {
    const fn writes(self) -> Self {
        Self { writes: true, ..self }
    }

    const fn plain(self, plain: fn(Args<'_>) -> Option<Plain>) -> Self {
        Self { plain, ..self }
    }

    const fn several(self, keys: Keys, run: OnStore) -> Self {
        let Run::Key { one, reads_value, .. } = self.run else { panic!("it has no key") };
        Self { keys, run: Run::Key { one, reads_value, several: Some(run) }, ..self }
    }
}

/// It is searched in order, so the commonest come first.
#[rustfmt::skip]
pub static COMMANDS: [Spec; 72] = [
    value("get", 2, strings::get).plain(Plain::get),
    key("set", -3, strings::set).writes().plain(Plain::set),
    value("incr", 2, counters::incr).writes(),
    key("del", -2, keys::del).writes().plain(Plain::delete).several(Keys::All, several::del),
    key("exists", -2, keys::exists).plain(Plain::exists).several(Keys::All, several::exists),
    key("setex", 4, strings::setex::<1000>).writes().plain(Plain::setex::<1000>),
    key("psetex", 4, strings::setex::<1>).writes().plain(Plain::setex::<1>),
    value("mget", -2, strings::mget).several(Keys::All, several::mget),
    key("mset", -3, strings::mset).writes().several(Keys::Pairs, several::mset),
    key("msetnx", -3, strings::msetnx).writes().several(Keys::Pairs, several::msetnx),
    key("msetex", -4, strings::msetex).writes().several(Keys::Counted { at: 1, step: 2 }, several::msetex),
    key("setnx", 3, strings::msetnx).writes(),
    value("getset", 3, strings::getset).writes(),
    value("getdel", 2, strings::getdel).writes(),
    value("getex", -2, strings::getex).writes(),
    value("delifeq", 3, strings::delifeq).writes(),
    value("append", 3, strings::append).writes(),
    key("strlen", 2, strings::strlen),
    value("getrange", 4, strings::getrange),
    value("substr", 4, strings::getrange),
    value("setrange", 4, strings::setrange).writes(),
    value("lcs", -3, lcs::of_one).several(Keys::FirstTwo, lcs::of_two),
    value("decr", 2, counters::decr).writes(),
    value("incrby", 3, counters::incrby).writes(),
    value("decrby", 3, counters::decrby).writes(),
    value("incrbyfloat", 3, counters::incrbyfloat).writes(),

    key("expire", -3, expiry::expire::<1000, true>).writes(),
    key("pexpire", -3, expiry::expire::<1, true>).writes(),
    key("expireat", -3, expiry::expire::<1000, false>).writes(),
    key("pexpireat", -3, expiry::expire::<1, false>).writes(),
    key("persist", 2, expiry::persist).writes(),
    key("ttl", 2, expiry::ttl::<1000, true>),
    key("pttl", 2, expiry::ttl::<1, true>),
    key("expiretime", 2, expiry::ttl::<1000, false>),
    key("pexpiretime", 2, expiry::ttl::<1, false>),

    key("unlink", -2, keys::del).writes().plain(Plain::delete).several(Keys::All, several::del),
    key("touch", -2, keys::exists).plain(Plain::touch).several(Keys::All, several::touch),
    key("type", 2, keys::kind),
    key("rename", 3, keys::rename).writes().several(Keys::FirstTwo, several::rename),
    key("renamenx", 3, keys::renamenx).writes().several(Keys::FirstTwo, several::renamenx),
    key("copy", -3, keys::copy).writes().several(Keys::FirstTwo, several::copy),
    other("scan", -2, Run::Walk(keyspace::scan)),
    other("keys", 2, Run::Walk(keyspace::keys)),
    other("randomkey", 1, Run::Walk(keyspace::randomkey)),
    other("dbsize", 1, Run::Walk(keyspace::dbsize)),
    other("flushdb", -1, Run::Walk(keyspace::flush)).writes(),
    other("flushall", -1, Run::Walk(keyspace::flush)).writes(),

    other("multi", 1, Run::Multi),
    other("exec", 1, Run::Exec),
    other("discard", 1, Run::Discard),
    Spec { keys: Keys::All, ..other("watch", -2, Run::Watch) },
    other("unwatch", 1, Run::Session(connection::unwatch)),
    script("evalsha"),
    script("eval"),
    script("evalsha_ro"),
    script("eval_ro"),
    other("script", -2, Run::Session(crate::script::manage)),

    other("ping", -1, Run::Alone(connection::ping)),
    other("echo", 2, Run::Alone(connection::echo)),
    other("time", 1, Run::Alone(connection::time)),
    other("select", 2, Run::Alone(connection::select)),
    other("hello", -1, Run::Session(connection::hello)),
    other("auth", -2, Run::Session(connection::auth)),
    other("client", -2, Run::Session(connection::client)),
    other("reset", 1, Run::Session(connection::reset)),
    other("quit", -1, Run::Quit),
    other("readonly", 1, Run::Alone(connection::no_cluster)),
    other("readwrite", 1, Run::Alone(connection::no_cluster)),
    other("info", -1, Run::Info),
    other("role", 1, Run::Alone(introspection::role)),
    other("command", -1, Run::Session(introspection::command)),
    other("config", -2, Run::Session(introspection::config)),
];

/// The subcommands that are served, and their arities.
pub const SUBCOMMANDS: [(&str, i8); 16] = [
    ("client|id", 2),
    ("client|getname", 2),
    ("client|setname", 3),
    ("client|setinfo", 4),
    ("client|info", 2),
    ("client|list", 2),
    ("client|no-evict", 3),
    ("client|capa", -3),
    ("command|count", 2),
    ("command|list", 2),
    ("command|info", -2),
    ("command|getkeys", -3),
    ("config|get", -3),
    ("script|load", 3),
    ("script|exists", -3),
    ("script|flush", -2),
];

/// Redis's other commands.
pub const UNSERVED: &str = "
    acl asking bgrewriteaof bgsave bitcount bitfield bitfield_ro bitop bitpos blmove blmpop blpop brpop
    brpoplpush bzmpop bzpopmax bzpopmin cluster debug dump failover fcall fcall_ro function geoadd geodist
    geohash geopos georadius georadiusbymember geosearch geosearchstore getbit hdel hexists hexpire hget
    hgetall hgetdel hgetex hincrby hincrbyfloat hkeys hlen hmget hmset hpersist hpexpire hpttl hrandfield
    hscan hset hsetex hsetnx hstrlen httl hvals lastsave latency lindex linsert llen lmove lmpop lpop lpos
    lpush lpushx lrange lrem lset ltrim memory migrate module monitor move object pfadd pfcount pfmerge
    psubscribe psync publish pubsub punsubscribe replconf replicaof restore rpop rpoplpush rpush rpushx sadd
    save scard sdiff sdiffstore setbit shutdown sinter sintercard sinterstore sismember slaveof slowlog
    smembers smismember smove sort sort_ro spop spublish srandmember srem sscan ssubscribe subscribe sunion
    sunionstore sunsubscribe swapdb sync unsubscribe wait waitaof xack xadd xautoclaim xclaim xdel xgroup
    xinfo xlen xpending xrange xread xreadgroup xrevrange xtrim zadd zcard zcount zdiff zdiffstore zincrby
    zinter zintercard zinterstore zlexcount zmpop zmscore zpopmax zpopmin zrandmember zrange zrangebylex
    zrangebyscore zrangestore zrank zrem zremrangebylex zremrangebyrank zremrangebyscore zrevrange
    zrevrangebylex zrevrangebyscore zrevrank zscan zscore zunion zunionstore";
