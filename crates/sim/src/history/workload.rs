//! What clients do. Every write carries a token of its own, so its effect can be counted.

use rand::RngExt;
use rand::seq::IndexedRandom;

/// A list moves on to a new key after this many appends, which keeps each key's history short.
const APPENDS_PER_KEY: u64 = 24;
const LISTS: u64 = 2;

/// A list whose key starts with one of these names is a collection of that type. A script adds each
/// part behind the length so far, with these arguments, and the last command reads them all.
const COLLECTIONS: [(&str, &str, &str); 5] = [
    ("elements", "'rpush',k,p", "LRANGE @ 0 -1"),
    ("set", "'sadd',k,p", "SMEMBERS @"),
    ("hash", "'hset',k,p,''", "HKEYS @"),
    ("sorted", "'zadd',k,n,p", "ZRANGE @ 0 -1"),
    ("stream", "'xadd',k,'*','f',p", "XRANGE @ - +"),
];

/// Their replies are not checked. They depend on time, chance or order, which must be the same on
/// every member. `#` stands for a random number.
const CHURN: [&str; 52] = [
    "SADD s # # # #",
    "SPOP s",
    "HINCRBYFLOAT h # 0.#",
    "ZUNIONSTORE z 2 z s WEIGHTS 0.5 #",
    "BZPOPMIN z 0.0#",
    "SORT s LIMIT 0 # STORE l",
    "BLMOVE l l LEFT RIGHT 0.0#",
    "XADD x MAXLEN ~ 8 * f #",
    "XGROUP CREATE x g $ MKSTREAM",
    "XREADGROUP GROUP g c# BLOCK 1# STREAMS x >",
    "XAUTOCLAIM x g c# # 0",
    "BITFIELD b INCRBY u8 # #",
    "COPY z z DB 1 REPLACE",
    "PEXPIRE s #",
    "PUBLISH c #",
    "HSETEX h PX # FIELDS 2 # # # #",
    "HPEXPIRE h # FIELDS 3 # # #",
    "HPEXPIRE h #000 GT FIELDS 2 # #",
    "HEXPIRE h # NX FIELDS 2 # #",
    "HEXPIREAT h #00000000 FIELDS 2 # #",
    "HPEXPIREAT h #00000000000 LT FIELDS 2 # #",
    "HPERSIST h FIELDS 2 # #",
    "HGETEX h PX # FIELDS 2 # #",
    "HGETDEL h FIELDS 2 # #",
    "MSETEX 2 m# # m# # PX #",
    "SET m# # IFEQ #",
    "DELIFEQ m# #",
    "PFADD p # # #",
    "PFCOUNT p",
    "PFMERGE p# p p#",
    "GEOADD g #.# #.# #",
    "GEOSEARCHSTORE z g FROMLONLAT # # BYRADIUS #00 km STOREDIST",
    "GEORADIUS g # # #00 km COUNT # STORE z",
    "GEORADIUSBYMEMBER g # #00 km STOREDIST z",
    "FUNCTION FLUSH",
    "FUNCTION RESTORE \"\\xf5@A\\x23!lua name=l\\x0a\
     redis.register_function('f',function() return 1 end)P\\x00 \\x1a\\x8ct[\\x84\\xeav\" REPLACE",
    "EVAL \"return redis.call('restore','d',#,redis.call('dump',({'h','x','z','s'})[#%4+1]),'replace')\" 0",
    "CONFIG SET notify-keyspace-events KEA",
    "CONFIG SET notify-keyspace-events Enm",
    "CONFIG SET notify-keyspace-events ''",
    "CONFIG SET maxmemory-policy volatile-lfu lfu-log-factor #",
    "CONFIG SET maxmemory-policy volatile-lru",
    "CONFIG SET maxmemory-policy noeviction",
    "ACL SETUSER u# on >p# ~k#* -@write (+set ~m#)",
    "ACL DELUSER u# u# u#",
    "SCRIPT KILL",
    "SCRIPT KILL",
    "ZADD z # #",
    "EVAL \"return redis.call('set','i',tostring(redis.pcall('info','stats')):len())\" 0",
    "EVAL_RO \"return redis.call('keys','*')\" 0",
    "EVAL \"redis.call('select',1) redis.call('flushdb') redis.call('swapdb',1,2) \
     return redis.call('publish','c',redis.call('sadd','s',#,#,#))\" 0",
    "EVAL \"local t={} for i=1,9 do t[{}]=math.random() end local k,v=next(t) \
     return redis.call('set','r',tostring(k)..v..redis.call('time')[2])\" 0",
];

fn collection(key: &str) -> Option<(&str, &str)> {
    COLLECTIONS.iter().find(|it| key.starts_with(it.0)).map(|it| (it.1, it.2))
}

/// One operation of a client.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// `APPEND` of each part, or its like for a collection; in a `MULTI` block if there are several.
    Append {
        /// The key.
        key: String,
        /// What to append.
        parts: Vec<String>,
    },
    /// `SET` with `PX`.
    SetExpiring {
        /// The key, which starts with `expiring`.
        key: String,
        /// The value.
        token: String,
        /// Its time to live.
        millis: u32,
    },
    /// `GET`, or its like for a collection.
    Get {
        /// The key.
        key: String,
    },
    /// `RPUSH` of a token to the queue.
    Push(String),
    /// `BLPOP` from the queue, for this many milliseconds.
    Pop(u32),
    /// A command that only the members' digests check.
    Churn(String),
}

impl Action {
    pub(super) const QUEUE: &str = "queue";

    pub(super) fn key(&self) -> &str {
        match self {
            Self::Append { key, .. } | Self::SetExpiring { key, .. } | Self::Get { key } => key,
            Self::Push(_) | Self::Pop(_) | Self::Churn(_) => Self::QUEUE,
        }
    }

    /// The commands, each of which gets one reply.
    pub(super) fn commands(&self) -> Vec<String> {
        match self {
            Self::Append { key, parts } => {
                let appends = parts.iter().map(|part| match collection(key) {
                    None => format!("APPEND {key} {part}"),
                    Some((add, _)) => format!(
                        "EVAL \"local k=KEYS[1] local n=redis.call('incrby',k..'#',#ARGV[1]) \
                         local p=n+1e4 ..ARGV[1] redis.call({add}) return n\" 1 {key} {part}"
                    ),
                });
                match parts.len() {
                    1 => appends.collect(),
                    _ => {
                        ["MULTI".into()].into_iter().chain(appends).chain(["EXEC".into()]).collect()
                    }
                }
            }
            Self::SetExpiring { key, token, millis } => {
                vec![format!("SET {key} {token} PX {millis}")]
            }
            Self::Get { key } if key == Self::QUEUE => vec![format!("LRANGE {key} 0 -1")],
            Self::Get { key } => vec![collection(key).map_or("GET @", |it| it.1).replace('@', key)],
            Self::Push(token) => vec![format!("RPUSH {} {token}", Self::QUEUE)],
            Self::Pop(millis) => {
                vec![format!("BLPOP {} {}", Self::QUEUE, f64::from(*millis) / 1000.0)]
            }
            Self::Churn(command) => vec![command.clone()],
        }
    }
}

/// Makes actions on a few keys at a time, so that clients contend.
#[derive(Debug, Default)]
pub struct Workload {
    tokens: u64,
}

impl Workload {
    /// The actions that one client pipelines next.
    pub fn burst(&mut self, rng: &mut impl RngExt) -> Vec<Action> {
        let length = if rng.random_bool(0.7) { 1 } else { rng.random_range(2..=5) };
        (0..length).map(|_| self.action(rng)).collect()
    }

    fn action(&mut self, rng: &mut impl RngExt) -> Action {
        let era = self.tokens / (APPENDS_PER_KEY * LISTS);
        let number = rng.random_range(0..LISTS);
        let kind =
            if number == 0 { "list" } else { COLLECTIONS[era as usize % COLLECTIONS.len()].0 };
        let (list, expiring) = (format!("{kind}:{era}"), format!("expiring:{era}"));
        let mut token = || {
            self.tokens += 1;
            format!("<{}>", self.tokens)
        };
        match rng.random_range(0..24) {
            0..7 => Action::Append { key: list, parts: vec![token()] },
            7..9 => Action::Append { key: list, parts: vec![token(), token()] },
            9 => Action::SetExpiring {
                key: expiring,
                token: token(),
                millis: rng.random_range(1..60),
            },
            10..13 => Action::Get { key: expiring },
            13 => Action::Push(token()),
            14 => Action::Pop(rng.random_range(1..100)),
            15..17 => {
                let parts = CHURN.choose(rng).expect("there are some").split('#');
                let command = parts
                    .map(String::from)
                    .reduce(|all, part| format!("{all}{}{part}", rng.random_range(1..30)));
                Action::Churn(command.unwrap_or_default())
            }
            _ => Action::Get { key: list },
        }
    }
}
