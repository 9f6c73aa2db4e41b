"""Random calls, some of them wrong, as JSON."""

import base64
import http.client
import json
import random
from collections.abc import Set
from typing import Any

Json = dict[str, Any]

# etcd's sort keeps ties in order only up to six.
KEYS = ["a", "a/1", "a/2", "b", "c", "d"]
LEASES = [7, 8, -9]
IDS = {"cluster_id", "member_id", "raft_term"}


def text(word: str) -> str:
    return base64.b64encode(word.encode()).decode()


def plain(value: object, also_left_out: Set[str] = frozenset()) -> object:
    """Leaves out what names a server, and the order of what etcd keeps in a hash map."""
    if isinstance(value, list):
        return [plain(it, also_left_out) for it in value]
    if not isinstance(value, dict):
        return value
    # Older clients read an error's text from "error", which etcd has given up.
    left_out = IDS | also_left_out | ({"error"} if "message" in value else set())
    shown = {name: plain(it, also_left_out) for name, it in value.items() if name not in left_out}
    for name in {"keys", "leases", "perm"} & shown.keys():
        shown[name] = sorted(value[name], key=repr)
    if "grantedTTL" in shown:
        shown["TTL"] = int(value["grantedTTL"]) - 60 < int(value["TTL"])
    return shown


class Server:
    def __init__(self, port: int) -> None:
        self.port, self.token = port, ""
        self.connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)

    def send(self, connection: http.client.HTTPConnection, route: str, *bodies: Json) -> None:
        headers = {"Authorization": self.token} if self.token else {}
        connection.request("POST", f"/v3/{route}", "\n".join(map(json.dumps, bodies)), headers)

    def call(self, route: str, body: Json) -> Json:
        self.send(self.connection, route, body)
        reply: Json = json.loads(self.connection.getresponse().read())
        return reply

    def stream(self, route: str, *bodies: Json) -> http.client.HTTPResponse:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        self.send(connection, route, *bodies)
        return connection.getresponse()

    def watch(self, terms: Json) -> http.client.HTTPResponse:
        return self.stream("watch", {"create_request": terms})


def sighting(watch: http.client.HTTPResponse, last: int) -> list[object]:
    """All that a watcher gets through revision `last`, however it is split into responses."""
    seen: list[object] = []
    while True:
        result = json.loads(watch.readline())["result"]
        events = result.pop("events", [])
        del result["header"]
        seen += [{"to": result.get("watch_id"), "event": it} for it in events] or [result]
        if result.get("canceled") or any(int(it["kv"]["mod_revision"]) >= last for it in events):
            watch.close()
            return seen


class Calls:
    def __init__(self, seed: int) -> None:
        self.rng = random.Random(seed)
        self.revision = 1

    def some(self, chance: float, **choices: list[Any]) -> Json:
        chosen = (name for name in choices if self.rng.random() < chance)
        return {name: self.rng.choice(choices[name]) for name in chosen}

    def near(self) -> list[int]:
        return [max(1, self.revision + step) for step in (-9, -5, -2, -1, 0, 0, 1)]

    def span(self) -> Json:
        key = "" if self.rng.random() < 0.02 else self.rng.choice(KEYS)
        return {"key": text(key)} | self.some(0.6, range_end=[*map(text, ["a0", "c", "z", "z"])])

    def range(self) -> Json:
        near = self.near()
        return (
            self.span()
            | self.some(0.1, range_end=[text("\0")], count_only=[True], keys_only=[True])
            | self.some(0.1, serializable=[True])
            | self.some(0.1, min_mod_revision=near, max_mod_revision=near)
            | self.some(0.1, min_create_revision=near, max_create_revision=near)
            | self.some(0.3, limit=[1, 2, -1], revision=near, sort_order=["ASCEND", "DESCEND"])
            | self.some(0.3, sort_target=["KEY", "VERSION", "CREATE", "MOD", "VALUE"])
        )

    def put(self) -> Json:
        return (
            {"key": self.span()["key"]}
            | self.some(0.9, value=[*map(text, "xyz")])
            | self.some(0.3, lease=LEASES, prev_kv=[True])
            | self.some(0.1, ignore_value=[True], ignore_lease=[True])
        )

    def delete(self) -> Json:
        return self.span() | self.some(0.5, prev_kv=[True])

    def compare(self) -> Json:
        targets: list[Json] = [
            {"target": "VERSION", "version": self.rng.randrange(3)},
            {"target": "CREATE", "create_revision": self.rng.choice([0, *self.near()])},
            {"target": "MOD", "mod_revision": str(self.rng.choice(self.near()))},
            {"target": "VALUE", "value": text("y")},
            {"target": "LEASE", "lease": self.rng.choice([0, 7])},
        ]
        relation = self.some(0.8, result=["GREATER", "LESS", "NOT_EQUAL"])
        return self.span() | self.rng.choice(targets) | relation

    def txn(self, depth: int = 0) -> Json:
        def branch() -> list[Json]:
            ops: list[Json] = [{"request_range": self.range()}, {"request_put": self.put()}]
            ops += [{"request_put": self.put()}, {"request_delete_range": self.delete()}]
            ops += [{"request_txn": self.txn(depth + 1)}] if depth < 2 else []
            return self.rng.sample(ops, self.rng.randrange(4))

        count = 129 if self.rng.random() < 0.01 else self.rng.randrange(3)
        compares = [self.compare() for _ in range(count)]
        return {"compare": compares, "success": branch(), "failure": branch()}

    def watch(self) -> Json:
        span = self.rng.choice([("a", "a0"), ("a", ""), ("\0", "\0"), ("c", "a")])
        options = self.some(0.5, start_revision=self.near(), prev_kv=[True], filters=[["NODELETE"]])
        options |= self.some(0.3, watch_id=[3, 70], fragment=[True])
        return {"key": text(span[0]), "range_end": text(span[1])} | options

    def next(self) -> tuple[str, Json]:
        lease = {"ID": self.rng.choice(LEASES)}
        calls: list[tuple[int, str, Json]] = [
            (25, "kv/put", self.put()),
            (25, "kv/range", self.range()),
            (25, "kv/txn", self.txn()),
            (5, "kv/deleterange", self.delete()),
            (6, "lease/grant", lease | {"TTL": self.rng.choice([900, 900, 10**10])}),
            (2, "lease/revoke", lease),
            (3, "lease/keepalive", lease),
            (3, "lease/timetolive", lease | {"keys": True}),
            (1, "lease/leases", {}),
        ]
        return self.rng.choices(calls, [it[0] for it in calls])[0][1:]

    def next_of_users(self) -> tuple[str, Json]:
        """None deletes ann or changes her password, which would end her token."""
        user, role = self.rng.choice(["ann", "ann", "bob"]), self.rng.choice(["one", "two"])
        ends = [text(it) for it in ("", "\0", "b", "d", "z", "z")]
        span = {"key": text(self.rng.choice("ac")), "range_end": self.rng.choice(ends)}
        permission = span | self.some(0.8, permType=["WRITE", "READWRITE", "READWRITE"])
        other = {"name": self.rng.choice(["bob", "bob", "bob", ""])}
        logins: list[Json] = [{"password": "secret"}, {"options": {"no_password": True}}]
        login = self.rng.choice(logins)
        calls: list[tuple[int, str, Json]] = [
            (1, "auth/status", {}),
            (1, "auth/user/add", other | login),
            (1, "auth/user/delete", other),
            (1, "auth/user/changepw", other | {"password": "other"}),
            (1, "auth/user/get", {"name": user}),
            (1, "auth/user/list", {}),
            (4, "auth/user/grant", {"user": user, "role": role}),
            (1, "auth/user/revoke", {"name": user, "role": role}),
            (3, "auth/role/add", {"name": self.rng.choice([role, role, role, ""])}),
            (2, "auth/role/get", {"role": self.rng.choice([role, role, "root"])}),
            (1, "auth/role/list", {}),
            (1, "auth/role/delete", {"role": self.rng.choice([role, "root"])}),
            (6, "auth/role/grant", {"name": role, "perm": permission}),
            (2, "auth/role/revoke", {"role": role} | span),
        ]
        return self.rng.choices(calls, [it[0] for it in calls])[0][1:]
