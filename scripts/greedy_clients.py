"""Clients that try to make a member hold as much memory as they can.

Each function sends its part to one member, and returns the connections, which it never reads.
"""

import contextlib
import socket
import struct
from collections.abc import Callable, Iterable

from harness import ETCD_PORTS, PATIENCE_SECONDS, PORTS

MIB = 1 << 20
LARGE_VALUE = b"v" * (3 * MIB)
ETCD_VALUE = b"e" * MIB
PREFIX, PREFIX_END = b"large/", b"large0"

# With the client's settings, of which it has none.
HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
DATA, HEADERS, WINDOW_UPDATE = 0, 1, 8
END_HEADERS, FRAME_BYTES = 4, 16384

Greed = Callable[[int], list[socket.socket]]


def command(*words: object) -> bytes:
    texts = [it if isinstance(it, bytes) else str(it).encode() for it in words]
    return b"*%d\r\n" % len(texts) + b"".join(b"$%d\r\n%b\r\n" % (len(it), it) for it in texts)


def open_window(connection: socket.socket) -> None:
    """Waits until the server has raised the connection's window, which starts at 64 KiB."""
    connection.sendall(HTTP2_PREFACE)
    kind = None
    while kind != WINDOW_UPDATE:
        head = connection.recv(9, socket.MSG_WAITALL)
        kind = head[3]
        connection.recv(int.from_bytes(head[:3]), socket.MSG_WAITALL)


def send(port: int, requests: Iterable[bytes]) -> list[socket.socket]:
    """Sends each on a connection of its own, which the member may cut off."""
    connections = []
    for request in requests:
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(PATIENCE_SECONDS)
        with contextlib.suppress(ConnectionError):
            connection.connect(("127.0.0.1", port))
            if request.startswith(HTTP2_PREFACE):
                open_window(connection)
            connection.sendall(request.removeprefix(HTTP2_PREFACE))
        connections.append(connection)
    return connections


def unfinished_requests(member: int) -> list[socket.socket]:
    return send(PORTS[member], [command("SET", "never", LARGE_VALUE * 5)[:-10]] * 50)


def open_transactions(member: int) -> list[socket.socket]:
    return send(PORTS[member], [command("MULTI") + command("SET", "never", LARGE_VALUE) * 5] * 50)


def unread_replies(member: int) -> list[socket.socket]:
    reads = command("GET", "large") * 300
    return send(PORTS[member], [reads, command("INCR", "counter") + reads] * 8)


def unread_collections(member: int) -> list[socket.socket]:
    reads = [("SMEMBERS", "set"), ("SORT_RO", "set"), ("SRANDMEMBER", "set", -10_000_000)]
    return send(PORTS[member], [command(*it) * 4 for it in reads] * 3)


def large_scripts(member: int) -> list[socket.socket]:
    hoard = "local t = {} for i = 1, 1e9 do t[i] = {i, i, i, i, i, i, i, i} end"
    nest = "local t = {ARGV[1]} for i = 1, 40 do t = {t, t} end return t"
    scripts = [
        command(name, code, 0, "x") for name in ["EVAL", "EVAL_RO"] for code in [hoard, nest]
    ]
    return send(PORTS[member], scripts * 2)


def large_writes(member: int) -> list[socket.socket]:
    stores = [command("ZUNIONSTORE", f"ranked{member}:{it}", 1, "set") for it in range(2)]
    return send(PORTS[member], stores)


def many_copies(member: int) -> list[socket.socket]:
    copies = [command("COPY", "large", f"copy{member}:{it}") for it in range(40)]
    return send(PORTS[member], copies)


def large_values(member: int) -> list[socket.socket]:
    return send(PORTS[member], [command("SET", f"value{member}", LARGE_VALUE * 5) * 2] * 2)


def unread_messages(member: int) -> list[socket.socket]:
    channels = [f"news{member}:{it}" for it in range(30)]
    subscribers = send(PORTS[member], [command("SUBSCRIBE", it) for it in channels] * 10)
    messages = b"".join(command("PUBLISH", it, LARGE_VALUE) for it in channels)
    return subscribers + send(PORTS[member], [messages])


def varint(number: int) -> bytes:
    low, rest = number & 0x7F, number >> 7
    return bytes([low | 0x80]) + varint(rest) if rest else bytes([low])


def field(number: int, value: bytes) -> bytes:
    return varint(number << 3 | 2) + varint(len(value)) + value


def grpc_calls(method: str, message: bytes, count: int, is_whole: bool = True) -> bytes:
    """An HTTP/2 connection's bytes, with that many calls. It keeps to the server's windows."""

    def frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
        return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload

    headers = {
        ":method": "POST",
        ":scheme": "http",
        ":authority": "etcd",
        ":path": f"/etcdserverpb.{method}",
        "content-type": "application/grpc",
    }
    block = b"".join(
        bytes([0, len(name)]) + name.encode() + bytes([len(value)]) + value.encode()
        for name, value in headers.items()
    )
    body = struct.pack(">BI", 0, len(message) + (0 if is_whole else 1)) + message
    parts = [body[at : at + FRAME_BYTES] for at in range(0, len(body), FRAME_BYTES)]
    frames = [HTTP2_PREFACE]
    for stream in range(1, 2 * count, 2):
        frames.append(frame(HEADERS, END_HEADERS, stream, block))
        frames += [frame(DATA, 0, stream, part) for part in parts]
    return b"".join(frames)


def unfinished_calls(member: int) -> list[socket.socket]:
    calls = grpc_calls("KV/Put", field(1, b"never") + field(2, bytes(60_000)), 250, False)
    return send(ETCD_PORTS[member], [calls] * 50)


def unread_ranges(member: int) -> list[socket.socket]:
    everything = grpc_calls("KV/Range", field(1, PREFIX) + field(2, PREFIX_END), 20)
    one_key = grpc_calls("KV/Range", field(1, PREFIX + b"0"), 1000)
    body = b'{"key": "bGFyZ2Uv", "range_end": "bGFyZ2Uw"}'
    in_json = b"POST /v3/kv/range HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    return send(ETCD_PORTS[member], [everything, one_key, in_json] * 4)


def unread_watches(member: int) -> list[socket.socket]:
    from_the_start = bytes([3 << 3, 1])
    create = field(1, field(1, PREFIX) + field(2, PREFIX_END) + from_the_start)
    return send(ETCD_PORTS[member], [grpc_calls("Watch/Watch", create, 100)] * 20)


ALL: list[Greed] = [
    unfinished_requests,
    open_transactions,
    unread_replies,
    unread_collections,
    large_scripts,
    large_writes,
    many_copies,
    large_values,
    unread_messages,
    unfinished_calls,
    unread_ranges,
    unread_watches,
]
