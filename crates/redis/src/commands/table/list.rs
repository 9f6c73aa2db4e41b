//! Every command. One that a later cluster version adds must say so in its `since`.

use hedgerow_machine::Version;

use super::SessionCommand::{
    self, Acl, Auth, Client, Cluster, CommandLog, Config, Discard, Echo, Exec, Hello, Help, Info,
    Latency, Lolwut, Memory, Monitor, Multi, Persistence, Ping, Quit, Replication, Reset, Role,
    Select, Sentinel, Subscribe, Sync, Unwatch, Wait, Watch,
};
use super::{Command, Effect, Handler, Keys, ReadFn, ScriptFn, WriteFn};
use crate::commands::geo::search::{search, search_and_store};
use crate::commands::sorted::{self, algebra, ranges};
use crate::commands::streams::{self, claims, groups, info, reading};
use crate::commands::{
    bitfield, bits, channels, dumps, expiry, field_expiry, geo, hashes, hyperloglogs, importing,
    keys, lcs, libraries, lists, objects, scan, scripts, sets, settings, sort, strings, users,
};
use crate::keyspace::{Database, Keyspace};

const ONE: Keys = Keys::Range([1, 1, 1]);
const TWO: Keys = Keys::Range([1, 2, 1]);
const SECOND: Keys = Keys::Range([2, 2, 1]);
const ALL: Keys = Keys::Range([1, -1, 1]);
const ALL_BUT_LAST: Keys = Keys::Range([1, -2, 1]);
const PAIRS: Keys = Keys::Range([1, -1, 2]);
const STORED: Keys = Keys::Counted { at: 2, stores: true };
const CHANNEL: Keys = Keys::Channels { all: false };

const fn counted(at: usize) -> Keys {
    Keys::Counted { at, stores: false }
}

const fn command(name: &'static str, arity: i8, keys: Keys, handler: Handler) -> Command {
    let (mut at, mut depth) = (0, 1);
    while at < name.len() {
        depth += (name.as_bytes()[at] == b'|') as usize;
        at += 1;
    }
    Command {
        name,
        arity,
        keys,
        handler,
        effect: Effect::None,
        is_blocking: false,
        since: Version::V1,
        depth,
    }
}

const fn read(name: &'static str, arity: i8, keys: Keys, run: ReadFn<Database>) -> Command {
    command(name, arity, keys, Handler::Read(run))
}

const fn write(name: &'static str, arity: i8, keys: Keys, run: WriteFn<Database>) -> Command {
    Command { effect: Effect::Grow, ..command(name, arity, keys, Handler::Write(run)) }
}

const fn tidy(name: &'static str, arity: i8, keys: Keys, run: WriteFn<Database>) -> Command {
    Command { effect: Effect::Tidy, ..write(name, arity, keys, run) }
}

const fn read_all(name: &'static str, arity: i8, keys: Keys, run: ReadFn<Keyspace>) -> Command {
    command(name, arity, keys, Handler::ReadAll(run))
}

const fn write_all(
    name: &'static str,
    arity: i8,
    keys: Keys,
    effect: Effect,
    run: WriteFn<Keyspace>,
) -> Command {
    Command { effect, ..command(name, arity, keys, Handler::WriteAll(run)) }
}

const fn since_2(command: Command) -> Command {
    Command { since: Version::V2, ..command }
}

const fn blocking(command: Command) -> Command {
    Command { is_blocking: true, ..command }
}

/// Each command that it calls is checked against the caller's rights.
const fn script(name: &'static str, find: ScriptFn) -> Command {
    command(name, -3, counted(2), Handler::Script(find))
}

const fn session(name: &'static str, arity: i8, kind: SessionCommand) -> Command {
    command(name, arity, Keys::None, Handler::Session(kind))
}

const fn subscription(name: &'static str, arity: i8) -> Command {
    Command { keys: Keys::Channels { all: true }, ..session(name, arity, Subscribe) }
}

const fn family(name: &'static str, arity: i8, members: &'static [Command]) -> Command {
    command(name, arity, Keys::None, Handler::Subcommands(members))
}

pub(crate) static GROUPS: &[(&str, &[Command])] = &[
    ("Strings", STRINGS),
    ("Bitmaps", BITMAPS),
    ("Hashes", HASHES),
    ("Lists", LISTS),
    ("Sets", SETS),
    ("Sorted sets", SORTED_SETS),
    ("Streams", STREAMS),
    ("HyperLogLogs", HYPERLOGLOGS),
    ("Geo", GEO),
    ("Keys", KEYS),
    ("Expiry", EXPIRY),
    ("Pub/sub", PUB_SUB),
    ("Scripts", SCRIPTS),
    ("Transactions", TRANSACTIONS),
    ("Connection", CONNECTION),
    ("Server", SERVER),
];

const STRINGS: &[Command] = &[
    write("append", 3, ONE, strings::append),
    write("decr", 2, ONE, strings::decr),
    write("decrby", 3, ONE, strings::decrby),
    since_2(tidy("delifeq", 3, ONE, strings::delifeq)),
    read("get", 2, ONE, strings::get),
    tidy("getdel", 2, ONE, strings::getdel),
    tidy("getex", -2, ONE, strings::getex),
    read("getrange", 4, ONE, strings::getrange),
    write("getset", 3, ONE, strings::getset),
    write("incr", 2, ONE, strings::incr),
    write("incrby", 3, ONE, strings::incrby),
    write("incrbyfloat", 3, ONE, strings::incrbyfloat),
    read("lcs", -3, TWO, lcs::lcs),
    read("mget", -2, ALL, strings::mget),
    write("mset", -3, PAIRS, strings::mset),
    since_2(write("msetex", -4, Keys::CountedPairs, strings::msetex)),
    write("msetnx", -3, PAIRS, strings::msetnx),
    write("psetex", 4, ONE, strings::psetex),
    write("set", -3, ONE, strings::set),
    write("setex", 4, ONE, strings::setex),
    write("setnx", 3, ONE, strings::setnx),
    write("setrange", 4, ONE, strings::setrange),
    read("strlen", 2, ONE, strings::strlen),
    read("substr", 4, ONE, strings::getrange),
];

const BITMAPS: &[Command] = &[
    read("bitcount", -2, ONE, bits::bitcount),
    write("bitfield", -2, ONE, bitfield::bitfield),
    read("bitfield_ro", -2, ONE, bitfield::bitfield_ro),
    write("bitop", -4, Keys::Range([2, -1, 1]), bits::bitop),
    read("bitpos", -3, ONE, bits::bitpos),
    read("getbit", 3, ONE, bits::getbit),
    write("setbit", 4, ONE, bits::setbit),
];

const HASHES: &[Command] = &[
    tidy("hdel", -3, ONE, hashes::hdel),
    read("hexists", 3, ONE, hashes::hexists),
    since_2(tidy("hexpire", -6, ONE, field_expiry::hexpire)),
    since_2(tidy("hexpireat", -6, ONE, field_expiry::hexpire)),
    since_2(read("hexpiretime", -5, ONE, field_expiry::httl)),
    read("hget", 3, ONE, hashes::hget),
    read("hgetall", 2, ONE, hashes::list),
    since_2(tidy("hgetdel", -5, ONE, field_expiry::hgetdel)),
    since_2(tidy("hgetex", -5, ONE, field_expiry::hgetex)),
    write("hincrby", 4, ONE, hashes::hincrby),
    write("hincrbyfloat", 4, ONE, hashes::hincrbyfloat),
    read("hkeys", 2, ONE, hashes::list),
    read("hlen", 2, ONE, hashes::hlen),
    read("hmget", -3, ONE, hashes::hget),
    write("hmset", -4, ONE, hashes::hset),
    since_2(tidy("hpersist", -5, ONE, field_expiry::hpersist)),
    since_2(tidy("hpexpire", -6, ONE, field_expiry::hexpire)),
    since_2(tidy("hpexpireat", -6, ONE, field_expiry::hexpire)),
    since_2(read("hpexpiretime", -5, ONE, field_expiry::httl)),
    since_2(read("hpttl", -5, ONE, field_expiry::httl)),
    read("hrandfield", -2, ONE, hashes::hrandfield),
    read("hscan", -3, ONE, scan::scan_members),
    write("hset", -4, ONE, hashes::hset),
    since_2(write("hsetex", -6, ONE, field_expiry::hsetex)),
    write("hsetnx", 4, ONE, hashes::hsetnx),
    read("hstrlen", 3, ONE, hashes::hstrlen),
    since_2(read("httl", -5, ONE, field_expiry::httl)),
    read("hvals", 2, ONE, hashes::list),
];

const LISTS: &[Command] = &[
    blocking(write("blmove", 6, TWO, lists::transfer)),
    blocking(tidy("blmpop", -5, counted(2), lists::multi_pop)),
    blocking(tidy("blpop", -3, ALL_BUT_LAST, lists::blocking_pop)),
    blocking(tidy("brpop", -3, ALL_BUT_LAST, lists::blocking_pop)),
    blocking(write("brpoplpush", 4, TWO, lists::transfer)),
    read("lindex", 3, ONE, lists::lindex),
    write("linsert", 5, ONE, lists::linsert),
    read("llen", 2, ONE, lists::llen),
    write("lmove", 5, TWO, lists::transfer),
    tidy("lmpop", -4, counted(1), lists::multi_pop),
    tidy("lpop", -2, ONE, lists::pop),
    read("lpos", -3, ONE, lists::lpos),
    write("lpush", -3, ONE, lists::push),
    write("lpushx", -3, ONE, lists::push),
    read("lrange", 4, ONE, lists::lrange),
    tidy("lrem", 4, ONE, lists::lrem),
    write("lset", 4, ONE, lists::lset),
    tidy("ltrim", 4, ONE, lists::ltrim),
    tidy("rpop", -2, ONE, lists::pop),
    write("rpoplpush", 3, TWO, lists::transfer),
    write("rpush", -3, ONE, lists::push),
    write("rpushx", -3, ONE, lists::push),
];

const SETS: &[Command] = &[
    write("sadd", -3, ONE, sets::sadd),
    read("scard", 2, ONE, sets::scard),
    read("sdiff", -2, ALL, sets::combine),
    write("sdiffstore", -3, ALL, sets::store),
    read("sinter", -2, ALL, sets::combine),
    read("sintercard", -3, counted(1), sets::sintercard),
    write("sinterstore", -3, ALL, sets::store),
    read("sismember", 3, ONE, sets::sismember),
    read("smembers", 2, ONE, sets::smembers),
    read("smismember", -3, ONE, sets::sismember),
    tidy("smove", 4, TWO, sets::smove),
    tidy("spop", -2, ONE, sets::spop),
    read("srandmember", -2, ONE, sets::srandmember),
    tidy("srem", -3, ONE, sets::srem),
    read("sscan", -3, ONE, scan::scan_members),
    read("sunion", -2, ALL, sets::combine),
    write("sunionstore", -3, ALL, sets::store),
];

const SORTED_SETS: &[Command] = &[
    blocking(tidy("bzmpop", -5, counted(2), sorted::multi_pop)),
    blocking(tidy("bzpopmax", -3, ALL_BUT_LAST, sorted::blocking_pop)),
    blocking(tidy("bzpopmin", -3, ALL_BUT_LAST, sorted::blocking_pop)),
    write("zadd", -4, ONE, sorted::zadd),
    read("zcard", 2, ONE, sorted::zcard),
    read("zcount", 4, ONE, ranges::zcount),
    read("zdiff", -3, counted(1), algebra::combine),
    write("zdiffstore", -4, STORED, algebra::combine_and_store),
    write("zincrby", 4, ONE, sorted::zadd),
    read("zinter", -3, counted(1), algebra::combine),
    read("zintercard", -3, counted(1), algebra::zintercard),
    write("zinterstore", -4, STORED, algebra::combine_and_store),
    read("zlexcount", 4, ONE, ranges::zcount),
    tidy("zmpop", -4, counted(1), sorted::multi_pop),
    read("zmscore", -3, ONE, sorted::zscore),
    tidy("zpopmax", -2, ONE, sorted::pop),
    tidy("zpopmin", -2, ONE, sorted::pop),
    read("zrandmember", -2, ONE, sorted::zrandmember),
    read("zrange", -4, ONE, ranges::zrange),
    read("zrangebylex", -4, ONE, ranges::zrange),
    read("zrangebyscore", -4, ONE, ranges::zrange),
    write("zrangestore", -5, TWO, ranges::zrangestore),
    read("zrank", -3, ONE, sorted::zrank),
    tidy("zrem", -3, ONE, sorted::zrem),
    tidy("zremrangebylex", 4, ONE, ranges::zremrange),
    tidy("zremrangebyrank", 4, ONE, ranges::zremrange),
    tidy("zremrangebyscore", 4, ONE, ranges::zremrange),
    read("zrevrange", -4, ONE, ranges::zrange),
    read("zrevrangebylex", -4, ONE, ranges::zrange),
    read("zrevrangebyscore", -4, ONE, ranges::zrange),
    read("zrevrank", -3, ONE, sorted::zrank),
    read("zscan", -3, ONE, scan::scan_members),
    read("zscore", 3, ONE, sorted::zscore),
    read("zunion", -3, counted(1), algebra::combine),
    write("zunionstore", -4, STORED, algebra::combine_and_store),
];

const STREAMS: &[Command] = &[
    tidy("xack", -4, ONE, groups::xack),
    write("xadd", -5, ONE, streams::xadd),
    tidy("xautoclaim", -6, ONE, claims::xautoclaim),
    tidy("xclaim", -6, ONE, claims::xclaim),
    tidy("xdel", -3, ONE, streams::xdel),
    family(
        "xgroup",
        -2,
        &[
            write("xgroup|create", -5, SECOND, groups::place),
            write("xgroup|createconsumer", 5, SECOND, groups::create_consumer),
            tidy("xgroup|delconsumer", 5, SECOND, groups::delete_consumer),
            tidy("xgroup|destroy", 4, SECOND, groups::destroy),
            tidy("xgroup|setid", -5, SECOND, groups::place),
            session("xgroup|help", 2, Help),
        ],
    ),
    family(
        "xinfo",
        -2,
        &[
            read("xinfo|consumers", 4, SECOND, info::consumers),
            read("xinfo|groups", 3, SECOND, info::groups),
            read("xinfo|stream", -3, SECOND, info::stream),
            session("xinfo|help", 2, Help),
        ],
    ),
    read("xlen", 2, ONE, streams::xlen),
    read("xpending", -3, ONE, claims::xpending),
    read("xrange", -4, ONE, streams::xrange),
    blocking(read("xread", -4, Keys::Streams, reading::xread)),
    blocking(tidy("xreadgroup", -7, Keys::Streams, reading::xreadgroup)),
    read("xrevrange", -4, ONE, streams::xrange),
    write("xsetid", -3, ONE, streams::xsetid),
    tidy("xtrim", -4, ONE, streams::xtrim),
];

const HYPERLOGLOGS: &[Command] = &[
    since_2(write("pfadd", -2, ONE, hyperloglogs::pfadd)),
    since_2(command(
        "pfcount",
        -2,
        ALL,
        Handler::Caching { read: hyperloglogs::pfcount, refresh: hyperloglogs::pfcount_and_cache },
    )),
    since_2(write("pfmerge", -2, ALL, hyperloglogs::pfmerge)),
];

const GEO: &[Command] = &[
    since_2(write("geoadd", -5, ONE, geo::geoadd)),
    since_2(read("geodist", -4, ONE, geo::geodist)),
    since_2(read("geohash", -2, ONE, geo::locate)),
    since_2(read("geopos", -2, ONE, geo::locate)),
    since_2(write("georadius", -6, Keys::Radius { options: 6 }, search_and_store)),
    since_2(read("georadius_ro", -6, ONE, search)),
    since_2(write("georadiusbymember", -5, Keys::Radius { options: 5 }, search_and_store)),
    since_2(read("georadiusbymember_ro", -5, ONE, search)),
    since_2(read("geosearch", -7, ONE, search)),
    since_2(write("geosearchstore", -8, TWO, search_and_store)),
];

const KEYS: &[Command] = &[
    write_all("copy", -3, TWO, Effect::Grow, keys::copy),
    read("dbsize", 1, Keys::Whole, keys::dbsize),
    tidy("del", -2, ALL, keys::del),
    since_2(read("dump", 2, ONE, dumps::dump)),
    read("exists", -2, ALL, keys::exists),
    write_all("flushall", -1, Keys::Whole, Effect::Tidy, keys::flush),
    write_all("flushdb", -1, Keys::Whole, Effect::Tidy, keys::flush),
    read("keys", 2, Keys::Whole, scan::keys),
    family(
        "memory",
        -2,
        &[
            since_2(session("memory|doctor", 2, Memory)),
            since_2(session("memory|malloc-stats", 2, Memory)),
            since_2(session("memory|purge", 2, Memory)),
            since_2(session("memory|stats", 2, Memory)),
            read("memory|usage", -3, SECOND, keys::memory_usage),
            session("memory|help", 2, Help),
        ],
    ),
    write_all("move", 3, ONE, Effect::Tidy, keys::move_key),
    since_2(family(
        "object",
        -2,
        &[
            read("object|encoding", 3, SECOND, objects::object),
            read("object|freq", 3, SECOND, objects::object),
            read("object|idletime", 3, SECOND, objects::object),
            read("object|refcount", 3, SECOND, objects::object),
            session("object|help", 2, Help),
        ],
    )),
    read("randomkey", 1, Keys::Whole, keys::randomkey),
    tidy("rename", 3, TWO, keys::rename),
    tidy("renamenx", 3, TWO, keys::rename),
    since_2(write("restore", -4, ONE, dumps::restore)),
    read("scan", -2, Keys::Whole, scan::scan),
    write("sort", -2, Keys::Sort, sort::sort),
    read("sort_ro", -2, Keys::Sort, sort::sort_ro),
    write_all("swapdb", 3, Keys::Whole, Effect::Tidy, keys::swapdb),
    read("touch", -2, ALL, keys::exists),
    read("type", 2, ONE, keys::type_of),
    tidy("unlink", -2, ALL, keys::del),
];

const EXPIRY: &[Command] = &[
    tidy("expire", -3, ONE, expiry::expire),
    tidy("expireat", -3, ONE, expiry::expireat),
    read("expiretime", 2, ONE, expiry::expiretime),
    tidy("persist", 2, ONE, expiry::persist),
    tidy("pexpire", -3, ONE, expiry::pexpire),
    tidy("pexpireat", -3, ONE, expiry::pexpireat),
    read("pexpiretime", 2, ONE, expiry::pexpiretime),
    read("pttl", 2, ONE, expiry::pttl),
    read("time", 1, Keys::None, expiry::time),
    read("ttl", 2, ONE, expiry::ttl),
];

const PUB_SUB: &[Command] = &[
    subscription("psubscribe", -2),
    write_all("publish", 3, CHANNEL, Effect::Tidy, channels::publish),
    family(
        "pubsub",
        -2,
        &[
            read_all("pubsub|channels", -2, Keys::Whole, channels::channels),
            read_all("pubsub|numpat", 2, Keys::None, channels::numpat),
            read_all("pubsub|numsub", -2, Keys::Whole, channels::numsub),
            read_all("pubsub|shardchannels", -2, Keys::Whole, channels::channels),
            read_all("pubsub|shardnumsub", -2, Keys::Whole, channels::numsub),
            session("pubsub|help", 2, Help),
        ],
    ),
    subscription("punsubscribe", -1),
    write_all("spublish", 3, CHANNEL, Effect::Tidy, channels::publish),
    subscription("ssubscribe", -2),
    subscription("subscribe", -2),
    subscription("sunsubscribe", -1),
    subscription("unsubscribe", -1),
];

const SCRIPTS: &[Command] = &[
    script("eval", scripts::eval),
    script("eval_ro", scripts::eval),
    script("evalsha", scripts::evalsha),
    script("evalsha_ro", scripts::evalsha),
    script("fcall", scripts::fcall),
    script("fcall_ro", scripts::fcall),
    family(
        "function",
        -2,
        &[
            write_all("function|delete", 3, Keys::Whole, Effect::Tidy, libraries::delete_library),
            since_2(read_all("function|dump", 2, Keys::None, libraries::dump)),
            write_all("function|flush", -2, Keys::Whole, Effect::Tidy, scripts::flush),
            write_all("function|kill", 2, Keys::None, Effect::None, scripts::kill),
            read_all("function|list", -2, Keys::None, libraries::list_libraries),
            write_all("function|load", -3, Keys::Whole, Effect::Grow, libraries::load_library),
            since_2(write_all(
                "function|restore",
                -3,
                Keys::Whole,
                Effect::Grow,
                libraries::restore,
            )),
            read_all("function|stats", 2, Keys::None, libraries::library_stats),
            session("function|help", 2, Help),
        ],
    ),
    family(
        "script",
        -2,
        &[
            read_all("script|exists", -3, Keys::None, scripts::exists),
            write_all("script|flush", -2, Keys::Whole, Effect::Tidy, scripts::flush),
            write_all("script|kill", 2, Keys::None, Effect::None, scripts::kill),
            write_all("script|load", 3, Keys::None, Effect::None, scripts::load),
            since_2(read_all("script|show", 3, Keys::Whole, scripts::show)),
            session("script|help", 2, Help),
        ],
    ),
];

const TRANSACTIONS: &[Command] = &[
    session("discard", 1, Discard),
    session("exec", 1, Exec),
    session("multi", 1, Multi),
    session("unwatch", 1, Unwatch),
    Command { keys: ALL, ..session("watch", -2, Watch) },
];

const CONNECTION: &[Command] = &[
    since_2(session("asking", 1, Cluster)),
    session("auth", -2, Auth),
    family(
        "client",
        -2,
        &[
            since_2(session("client|caching", 3, Client)),
            since_2(session("client|capa", -3, Client)),
            session("client|getname", 2, Client),
            since_2(session("client|getredir", 2, Client)),
            session("client|id", 2, Client),
            since_2(session("client|import-source", 3, Client)),
            session("client|info", 2, Client),
            session("client|kill", -3, Client),
            session("client|list", -2, Client),
            session("client|no-evict", 3, Client),
            session("client|no-touch", 3, Client),
            since_2(session("client|pause", -3, Client)),
            since_2(session("client|reply", 3, Client)),
            session("client|setinfo", 4, Client),
            session("client|setname", 3, Client),
            since_2(session("client|tracking", -3, Client)),
            since_2(session("client|trackinginfo", 2, Client)),
            since_2(session("client|unblock", -3, Client)),
            since_2(session("client|unpause", 2, Client)),
            session("client|help", 2, Help),
        ],
    ),
    session("echo", 2, Echo),
    session("hello", -1, Hello),
    session("ping", -1, Ping),
    session("quit", -1, Quit),
    since_2(session("readonly", 1, Cluster)),
    since_2(session("readwrite", 1, Cluster)),
    session("reset", 1, Reset),
    session("select", 2, Select),
];

const SERVER: &[Command] = &[
    family(
        "acl",
        -2,
        &[
            since_2(session("acl|cat", -2, Acl)),
            since_2(session("acl|genpass", -2, Acl)),
            read_all("acl|getuser", 3, Keys::Whole, users::get),
            read_all("acl|list", 2, Keys::Whole, users::list),
            read_all("acl|users", 2, Keys::Whole, users::names),
            since_2(read_all("acl|dryrun", -4, Keys::Whole, users::dry_run)),
            write_all("acl|deluser", -3, Keys::None, Effect::Tidy, users::delete),
            write_all("acl|setuser", -3, Keys::None, Effect::Tidy, users::set),
            since_2(session("acl|load", 2, Acl)),
            since_2(session("acl|log", -2, Acl)),
            since_2(session("acl|save", 2, Acl)),
            session("acl|whoami", 2, Acl),
            session("acl|help", 2, Help),
        ],
    ),
    since_2(session("bgrewriteaof", 1, Persistence)),
    since_2(session("bgsave", -1, Persistence)),
    since_2(family(
        "cluster",
        -2,
        &[
            session("cluster|addslots", -3, Cluster),
            session("cluster|addslotsrange", -4, Cluster),
            session("cluster|bumpepoch", 2, Cluster),
            session("cluster|cancelslotmigrations", 2, Cluster),
            session("cluster|count-failure-reports", 3, Cluster),
            session("cluster|countkeysinslot", 3, Cluster),
            session("cluster|delslots", -3, Cluster),
            session("cluster|delslotsrange", -4, Cluster),
            session("cluster|failover", -2, Cluster),
            session("cluster|flushslot", -3, Cluster),
            session("cluster|flushslots", 2, Cluster),
            session("cluster|forget", 3, Cluster),
            session("cluster|getkeysinslot", 4, Cluster),
            session("cluster|getslotmigrations", 2, Cluster),
            session("cluster|help", 2, Cluster),
            session("cluster|info", 2, Cluster),
            session("cluster|keyslot", 3, Cluster),
            session("cluster|links", 2, Cluster),
            session("cluster|meet", -4, Cluster),
            session("cluster|migrateslots", -4, Cluster),
            session("cluster|myid", 2, Cluster),
            session("cluster|myshardid", 2, Cluster),
            session("cluster|nodes", 2, Cluster),
            session("cluster|replicas", 3, Cluster),
            session("cluster|replicate", -3, Cluster),
            session("cluster|reset", -2, Cluster),
            session("cluster|saveconfig", 2, Cluster),
            session("cluster|set-config-epoch", 3, Cluster),
            session("cluster|setslot", -4, Cluster),
            session("cluster|shards", 2, Cluster),
            session("cluster|slaves", 3, Cluster),
            session("cluster|slot-stats", -4, Cluster),
            session("cluster|slots", 2, Cluster),
            session("cluster|syncslots", -3, Cluster),
        ],
    )),
    since_2(session("clusterscan", -2, Cluster)),
    family(
        "command",
        -1,
        &[
            session("command|count", 2, SessionCommand::Command),
            since_2(session("command|docs", -2, SessionCommand::Command)),
            session("command|getkeys", -3, SessionCommand::Command),
            since_2(session("command|getkeysandflags", -3, SessionCommand::Command)),
            session("command|info", -2, SessionCommand::Command),
            session("command|list", -2, SessionCommand::Command),
            session("command|help", 2, Help),
        ],
    ),
    since_2(family(
        "commandlog",
        -2,
        &[
            session("commandlog|get", 4, CommandLog),
            session("commandlog|len", 3, CommandLog),
            session("commandlog|reset", 3, CommandLog),
            session("commandlog|help", 2, Help),
        ],
    )),
    family(
        "config",
        -2,
        &[
            session("config|get", -3, Config),
            since_2(session("config|resetstat", 2, Config)),
            since_2(session("config|rewrite", 2, Config)),
            write_all("config|set", -4, Keys::None, Effect::Tidy, settings::set),
            session("config|help", 2, Help),
        ],
    ),
    since_2(family(
        "import",
        -2,
        &[
            write_all("import|begin", 4, Keys::Whole, Effect::Tidy, importing::begin),
            write("import|consumer", -7, SECOND, importing::consumer),
            write_all("import|end", -2, Keys::Whole, Effect::Tidy, importing::end),
            write_all("import|note", -4, Keys::Whole, Effect::Tidy, importing::note),
            read_all("import|notes", 2, Keys::Whole, importing::notes),
            write_all("import|resume", 4, Keys::Whole, Effect::Tidy, importing::resume),
            session("import|help", 2, Help),
        ],
    )),
    session("info", -1, Info),
    since_2(session("lastsave", 1, Persistence)),
    since_2(family(
        "latency",
        -2,
        &[
            session("latency|doctor", 2, Latency),
            session("latency|graph", 3, Latency),
            session("latency|histogram", -2, Latency),
            session("latency|history", 3, Latency),
            session("latency|latest", 2, Latency),
            session("latency|reset", -2, Latency),
            session("latency|help", 2, Help),
        ],
    )),
    since_2(session("lolwut", -1, Lolwut)),
    since_2(session("monitor", 1, Monitor)),
    since_2(session("replconf", -1, Replication)),
    session("role", 1, Role),
    since_2(session("save", 1, Persistence)),
    family(
        "sentinel",
        -2,
        &[
            since_2(session("sentinel|ckquorum", 3, Sentinel)),
            since_2(session("sentinel|config", -4, Sentinel)),
            since_2(session("sentinel|failover", -3, Sentinel)),
            since_2(session("sentinel|flushconfig", 2, Sentinel)),
            session("sentinel|get-master-addr-by-name", 3, Sentinel),
            since_2(session("sentinel|get-primary-addr-by-name", 3, Sentinel)),
            session("sentinel|master", 3, Sentinel),
            session("sentinel|masters", 2, Sentinel),
            since_2(session("sentinel|monitor", 6, Sentinel)),
            since_2(session("sentinel|myid", 2, Sentinel)),
            since_2(session("sentinel|pending-scripts", 2, Sentinel)),
            since_2(session("sentinel|primaries", 2, Sentinel)),
            since_2(session("sentinel|primary", 3, Sentinel)),
            since_2(session("sentinel|remove", 3, Sentinel)),
            session("sentinel|replicas", 3, Sentinel),
            since_2(session("sentinel|reset", 3, Sentinel)),
            session("sentinel|sentinels", 3, Sentinel),
            since_2(session("sentinel|set", -5, Sentinel)),
            session("sentinel|slaves", 3, Sentinel),
            session("sentinel|help", 2, Help),
        ],
    ),
    since_2(family(
        "slowlog",
        -2,
        &[
            session("slowlog|get", -2, CommandLog),
            session("slowlog|len", 2, CommandLog),
            session("slowlog|reset", 2, CommandLog),
            session("slowlog|help", 2, Help),
        ],
    )),
    since_2(Command { keys: Keys::Whole, ..session("sync", 1, Sync) }),
    session("wait", 3, Wait),
    session("waitaof", 4, Wait),
];
