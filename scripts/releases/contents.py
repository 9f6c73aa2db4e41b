"""The commands that fill a cluster. No key starts with a plus, which is kept for later writes."""

import hashlib
from collections.abc import Callable
from typing import Protocol

from differential.etcd import Json, text

# Deadlines lie centuries ahead, so that the fixtures can be opened at any time.
FAR_DATE_MILLIS = 99_999_999_999_999
FAR_SECONDS = 9_000_000_000

EARLY_SCRIPT = "return 'early'"
EARLY_SCRIPT_SHA = hashlib.sha1(EARLY_SCRIPT.encode()).hexdigest()

# It keeps what it wrote until its steps ran out.
ENDLESS_SCRIPT = """
    while true do
        redis.call('INCR', 'rounds-until-stopped')
        string.rep('x', 1000000)
    end
"""

STAGES = ["old", "middle", "new"]
REVOKED_LEASES: list[Json] = [{"ID": 200 + at} for at in range(len(STAGES))]


class RedisWrite(Protocol):
    def __call__(self, *command: str) -> object: ...


EtcdWrite = Callable[[str, Json], Json]


def password(user: str) -> str:
    return f"password of {user}"


def write_lines(write: RedisWrite, lines: str) -> None:
    for command in lines.strip().replace("\n", ";").split(";"):
        write(*command.split())


def load_library(write: RedisWrite, name: str) -> None:
    terms = (
        f"function_name='{name}', callback=function() return '{name}' end, flags={{'no-writes'}}"
    )
    write("FUNCTION", "LOAD", f"#!lua name={name}\nredis.register_function{{{terms}}}")


def write_redis_types(write: RedisWrite) -> None:
    """Every type, both within its key's record and in parts of its own."""
    write_lines(
        write,
        f"""
        SET small-string hello; SET counter 41; SET app:key value PXAT {FAR_DATE_MILLIS}
        HSET small-hash a 1 b 2; SADD small-set a b c; RPUSH small-list a b a
        ZADD small-sorted 0.1 a inf b -3 c; PEXPIREAT small-sorted {FAR_DATE_MILLIS - 1}
        SETRANGE sparse-string 70000 end; SETBIT bitmap 77 1; BITFIELD bitmap SET u8 0 200
        XADD small-stream 1-1 a 1; XADD small-stream 2-1 b 2 c 3; XADD small-stream 3-1 d 4
        XGROUP CREATE small-stream group 0; XGROUP CREATECONSUMER small-stream group idler
        XREADGROUP GROUP group reader COUNT 2 STREAMS small-stream >
        XGROUP CREATE empty-stream group $ MKSTREAM
        SELECT 3; SET elsewhere three; HSET swapped a 1; SELECT 7; SET flushed seven
        SELECT 15; SADD last-database member; EXPIRE last-database {FAR_SECONDS}; SELECT 0
        """,
    )
    write("SET", "empty-string", "")
    fill = r"""
        redis.call('SET', 'binary-string', '\0\1\r\n\127\128\255')
        redis.call('SET', 'long-string', string.rep('0123456789abcdefg', 2000))
        for n = 1, 600 do
            redis.call('HSET', 'large-hash', 'field' .. n, n * n)
            redis.call('SADD', 'large-set', 'member' .. n)
            redis.call('RPUSH', 'large-list', 'element' .. n)
            redis.call('ZADD', 'large-sorted', n % 97 / 8, 'member' .. n)
            redis.call('XADD', 'large-stream', n .. '-1', 'n', n)
        end
        local wide = string.rep('wide', 3000)
        redis.call('HSET', 'large-hash', 'wide', wide, wide, 'name')
        redis.call('SADD', 'large-set', wide)
        redis.call('RPUSH', 'large-list', wide)
        redis.call('ZADD', 'large-sorted', 5, wide)
        redis.call('XADD', 'large-stream', '601-1', 'wide', wide)
    """
    write("EVAL", fill, "0")
    write_lines(write, "XGROUP CREATE large-stream group 0")
    write_lines(write, "XREADGROUP GROUP group one COUNT 150 STREAMS large-stream >")
    write("SCRIPT", "LOAD", EARLY_SCRIPT)
    load_library(write, "early")


def change_redis_types(write: RedisWrite) -> None:
    """None of this may run twice, or be skipped, on a member whose checkpoint is elsewhere."""
    write_lines(
        write,
        f"""
        INCR counter; APPEND long-string more; SETRANGE long-string 8190 across
        HINCRBY large-hash field7 1; HDEL large-hash field8; SREM large-set member9
        LPOP large-list 3; LINSERT large-list BEFORE element300 inserted
        ZINCRBY large-sorted 0.1 member5; ZPOPMIN large-sorted 2; EXPIRE large-set {FAR_SECONDS}
        XACK large-stream group 2-1; XDEL large-stream 3-1; XCLAIM large-stream group two 0 4-1
        COPY large-hash doomed; COPY large-sorted copied DB 3; SWAPDB 3 4
        SELECT 7; FLUSHDB; SELECT 0
        """,
    )


def write_what_must_replay(write: RedisWrite) -> None:
    """Commands whose effects rest on chance, time, order, arithmetic or a limit of the release."""
    write_lines(
        write,
        f"""
        SPOP large-set 25; SPOP small-set; INCR counter; DEL doomed; RENAME bitmap renamed
        ZADD lexical 10 ant 20 bee 30 cat; ZREMRANGEBYLEX lexical [ant [bee
        ZADD lexical-source 10 ant 20 bee 30 cat
        ZRANGESTORE lexical-copy lexical-source [ant [bee BYLEX
        INCRBYFLOAT float 0.1; INCRBYFLOAT float 1e-17; HINCRBYFLOAT small-hash a 0.2
        ZUNIONSTORE union 2 small-sorted lexical WEIGHTS 0.1 3; SORT small-set ALPHA STORE sorted
        XADD small-stream * stamped now; XREADGROUP GROUP group late STREAMS small-stream >
        SET relative value EX {FAR_SECONDS}; SET expired value PX 1
        MULTI; INCR counter; LMOVE large-list small-list LEFT RIGHT; EXEC
        """,
    )
    long_script = """
        local x = 12345
        for n = 1, 1000000 do x = (x * 1103515245 + 12345) % 2147483647 end
        for n = 1, 2000 do redis.call('HINCRBY', 'long-script', n % 50, x % n) end
    """
    chance = """
        for n = 1, 5 do redis.call('RPUSH', 'chance', math.random(1000000), math.random()) end
        redis.call('RPUSH', 'chance', redis.call('SPOP', 'large-set'), redis.call('RANDOMKEY'))
        redis.call('RPUSH', 'chance', redis.call('SRANDMEMBER', 'large-set'))
        redis.call('RPUSH', 'chance', redis.call('HRANDFIELD', 'large-hash'))
        redis.call('RPUSH', 'chance', unpack(redis.call('TIME')))
        math.randomseed(7)
        redis.call('RPUSH', 'chance', math.random(1000000))
    """
    order = """
        redis.call('RPUSH', 'order', unpack(redis.call('KEYS', '*')))
        redis.call('RPUSH', 'order', unpack(redis.call('SCAN', 0, 'COUNT', 5)[2]))
        redis.call('RPUSH', 'order', unpack(redis.call('HKEYS', 'long-script')))
        for name in pairs{ant = 1, bee = 2, cat = 3} do redis.call('RPUSH', 'order', name) end
        redis.call('RPUSH', 'order', tostring({}), cjson.encode{ant = 1, bee = {0.1}, cat = 'c'})
    """
    arithmetic = """
        local numbers = {10 % 0.1, -7 % 0.3, 0.1 * 3 - 0.3, 2 ^ 0.5, 10 ^ -5, 1e15 + 0.5, 2 ^ 63,
            math.exp(1.5), math.log(10), math.sin(1e6), math.pow(1.1, 77), math.fmod(5.5, 0.7)}
        for _, it in ipairs(numbers) do
            local formatted = string.format('%.17g %5.2f', it, it)
            redis.call('RPUSH', 'arithmetic', it, tostring(it), formatted)
        end
        redis.call('RPUSH', 'arithmetic', string.format('%x', -1), string.format('%d', 0 / 0),
            tostring(0 / 0), tostring(-(0 / 0)), tostring(1 / 0), ('abcdef'):sub(2, math.huge),
            string.format('%d', 2 ^ 63), bit.tohex(2 ^ 40 + 5), tonumber('0x10'),
            cmsgpack.pack(0.1, 2 ^ 53), struct.pack('>fi', 0.1, -2))
    """
    for script in (long_script, chance, order, arithmetic):
        write("EVAL", script, "0")
    load_library(write, "late")


def write_etcd_history(write: EtcdWrite, stage: str) -> None:
    """Keys under `stage/` with several versions, leases, a transaction and a lock."""

    def put(name: str, value: str, lease: object = 0) -> Json:
        return {"key": text(f"{stage}/{name}"), "value": text(value), "lease": lease}

    number = STAGES.index(stage)
    named, revoked = {"ID": 100 + number}, REVOKED_LEASES[number]
    leases = [write("lease/grant", it | {"TTL": FAR_SECONDS})["ID"] for it in (named, revoked, {})]
    for version in range(3):
        write("kv/put", put("kept", f"version {version}"))
    write("kv/put", put("wide", "wide" * 3000))
    for at, lease in enumerate(leases):
        write("kv/put", put(f"leased{at}", "held", lease))
    write("lease/revoke", revoked)
    write("lease/keepalive", named)
    unchanged = {"key": text(f"{stage}/kept"), "target": "VERSION", "version": 3}
    puts = [{"request_put": put(f"txn{at}", "together")} for at in range(3)]
    write("kv/txn", {"compare": [unchanged], "success": puts})
    write("kv/deleterange", {"key": text(f"{stage}/txn1"), "range_end": text(f"{stage}/txn3")})
    write("kv/put", put("txn2", "again"))
    write("kv/put", {"key": text("shared"), "value": text(stage)})
    write("lock/lock", {"name": text(f"{stage}/lock"), "lease": named["ID"]})


def write_etcd_users(write: EtcdWrite) -> None:
    """`nobody` has no role."""
    for user in ("root", "reader", "nobody"):
        write("auth/user/add", {"name": user, "password": password(user)})
    for role in ("root", "reader"):
        write("auth/role/add", {"name": role})
        write("auth/user/grant", {"user": role, "role": role})
    permission = {"permType": "READ", "key": text("old/"), "range_end": text("old0")}
    write("auth/role/grant", {"name": "reader", "perm": permission})
    write("auth/enable", {})
