"""The same calls to Hedgerow and to etcd, which must answer alike."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from differential.etcd import KEYS, Calls, Json, Server, plain, sighting, text
from harness import expect, wait_until

EVERYTHING = {"key": text("\0"), "range_end": text("\0")}


class Comparison:
    def __init__(self, our_port: int, their_port: int) -> None:
        self.servers = [Server(our_port), Server(their_port)]
        self.compared = 0

    def run(self, seeds: range) -> None:
        for seed in seeds:
            self.run_episode(seed)
        self.run_expiry()
        self.run_watch_requests()
        self.run_fragments()
        self.run_locks()
        self.run_users(seeds)

    def check(self, route: str, body: Json, place: str = "") -> Json:
        ours, theirs = (server.call(route, body) for server in self.servers)
        self.compared += 1
        if route.startswith("auth"):
            # etcd leaves the revision out of some of these.
            ours["header"] = theirs["header"] = None
        # Unlike earlier releases, etcd 3.7 leaves leases out where only keys are asked for.
        left_out = {"lease"} if "keys_only" in json.dumps(body) else set()
        what = f"{place}: {route} {json.dumps(body)[:2000]}"
        expect(plain(ours, left_out), plain(theirs, left_out), what)
        return ours

    def run_episode(self, seed: int) -> None:
        calls, place, watches = Calls(seed), f"seed {seed}", []
        calls.revision = int(self.check("kv/range", EVERYTHING)["header"]["revision"])
        revision = calls.rng.choice(calls.near())
        self.check(
            "kv/compaction", {"revision": revision} | calls.some(0.2, physical=[True]), place
        )
        for number in range(100):
            if number % 30 == 0:
                terms = calls.watch()
                pair = [server.watch(terms) for server in self.servers]
                watches.append((terms, pair))
            header = self.check(*calls.next(), place).get("header", {})
            calls.revision = int(header.get("revision", calls.revision))
        # Twice, since a watch may start one revision ahead.
        for _ in range(2):
            last = int(self.check("kv/put", {"key": text("a")})["header"]["revision"])
        for terms, pair in watches:
            ours, theirs = (sighting(watch, last) for watch in pair)
            expect(ours, theirs, f"{place}: watch {terms}")

    def run_expiry(self) -> None:
        self.check("lease/grant", {"ID": 1, "TTL": 1})
        for key in KEYS[:3]:
            revision = self.check("kv/put", {"key": text(key), "lease": 1})["header"]["revision"]
        terms = EVERYTHING | {"start_revision": revision, "filters": ["NOPUT"]}
        watches = [server.watch(terms) for server in self.servers]
        ours, theirs = (sighting(watch, int(revision)) for watch in watches)
        expect(ours, theirs, "a lease that ends")

    def run_watch_requests(self) -> None:
        """Each request on this one stream has one response."""
        key = {"key": text("quiet")}
        requests: list[Json] = [
            {"create_request": key | {"watch_id": 1, "progress_notify": True}},
            {"create_request": key | {"watch_id": 1}},
            *[{"create_request": key}] * 2,
            {"create_request": key | {"range_end": text("a")}},
            {"create_request": key | {"start_revision": -1}},
            {"create_request": {}},
            {"cancel_request": {"watch_id": 1}},
            {"create_request": key | {"watch_id": 1}},
        ]
        with_progress: list[Json] = [requests[2], {"progress_request": {}}]
        for sent in (requests, with_progress):
            streams = [server.stream("watch", *sent) for server in self.servers]
            # etcd may answer a request for progress before an earlier one.
            ours, theirs = (
                sorted(
                    (plain(json.loads(stream.readline())) for _ in sent),
                    key=partial(json.dumps, sort_keys=True),
                )
                for stream in streams
            )
            expect(ours, theirs, f"watch {sent}")
            for stream in streams:
                stream.close()

    def run_fragments(self) -> None:
        span = {"key": text("large/"), "range_end": text("large0")}
        for name in "abc":
            self.check("kv/put", {"key": text(f"large/{name}"), "value": text(name * 1_000_000)})
        self.check("kv/put", {"key": text("large/d"), "value": text("d" * 1_600_000)})
        revision = self.check("kv/deleterange", span)["header"]["revision"]
        terms = span | {"start_revision": revision, "prev_kv": True, "fragment": True}
        seen = []
        for server in self.servers:
            with server.watch(terms) as watch:
                parts = [json.loads(watch.readline())["result"] for _ in range(2)][1:]
                while parts[-1].get("fragment"):
                    parts.append(json.loads(watch.readline())["result"])
            expect(len(parts) > 1, True, "a large revision comes in fragments")
            seen.append([event for part in parts for event in part["events"]])
        expect(seen[0] == seen[1], True, "the fragments hold the same events")

    def run_range_streams(self, seeds: range) -> None:
        for seed in seeds:
            calls = Calls(seed)
            for _ in range(10):
                key = text(f"{calls.rng.choice(KEYS)}/{calls.rng.randrange(99)}")
                calls.revision = int(self.check("kv/put", {"key": key})["header"]["revision"])
                request = calls.range() | calls.some(0.3, limit=[9, 10, 11, 50])
                if request.get("sort_order", "NONE") == "NONE":
                    # etcd would sort each part, and so repeat or miss keys. Hedgerow refuses.
                    request.pop("sort_target", None)
                self.check("kv/rangestream", request, f"seed {seed}")

    def run_locks(self) -> None:
        name = text("line")
        first, second = ({"name": name, "lease": lease} for lease in (11, 12))
        for lease in (11, 12):
            self.check("lease/grant", {"ID": lease, "TTL": 900})
        self.check("lock/lock", first | {"lease": 13})
        key = self.check("lock/lock", first)["key"]
        self.check("lock/lock", first)
        self.check_wait(("lock/lock", second), ("lock/unlock", {"key": key}))
        self.check_wait(("lock/lock", first), ("lease/revoke", {"ID": 12}))
        self.check("lock/unlock", {"key": key})

        self.check("lease/grant", {"ID": 12, "TTL": 900})
        self.check("election/leader", {"name": name})
        self.check("election/resign", {})
        leader = self.check("election/campaign", first | {"value": text("a")})["leader"]
        observers = [server.stream("election/observe", {"name": name}) for server in self.servers]

        def observe() -> None:
            ours, theirs = (json.loads(it.readline())["result"]["kv"] for it in observers)
            expect(ours, theirs, "an observer")

        observe()
        self.check("election/proclaim", {"leader": leader, "value": text("b")})
        observe()
        campaign = second | {"value": text("c")}
        self.check_wait(("election/campaign", campaign), ("election/resign", {"leader": leader}))
        observe()
        self.check("election/proclaim", {"leader": leader, "value": text("d")})
        self.check("election/leader", {"name": name})
        for observer in observers:
            observer.close()

    def check_wait(self, waiting: tuple[str, Json], release: tuple[str, Json]) -> None:
        """The first call must wait in line until the second."""
        line = {"key": text("line/"), "range_end": text("line0"), "count_only": True}
        with ThreadPoolExecutor() as pool:
            waits = [pool.submit(Server(it.port).call, *waiting) for it in self.servers]
            wait_until(
                "both stand in line",
                lambda: all(it.call("kv/range", line)["count"] == "2" for it in self.servers),
            )
            expect([wait.done() for wait in waits], [False, False], waiting[0])
            self.check(*release)
            ours, theirs = (wait.result() | {"header": None} for wait in waits)
        expect(ours, theirs, waiting[0])

    def run_users(self, seeds: range) -> None:
        self.check("auth/enable", {})
        for name in ("root", "ann", "ann"):
            self.check("auth/user/add", {"name": name, "password": "secret"})
        self.check("auth/enable", {})
        self.check("auth/user/grant", {"user": "root", "role": "root"})
        self.check("auth/enable", {})
        self.check("kv/range", EVERYTHING)
        self.check("auth/authenticate", {"name": "ann", "password": "wrong"})
        tokens = {
            (server, name): server.call("auth/authenticate", {"name": name, "password": "secret"})
            for server in self.servers
            for name in ("root", "ann")
        }

        def act_as(name: str) -> None:
            for server in self.servers:
                server.token = tokens[server, name]["token"]

        for seed in seeds:
            calls, place = Calls(seed), f"seed {seed}"
            act_as("root")
            for _ in range(4):
                self.check(*calls.next_of_users(), place)
            calls.revision = int(self.check("kv/range", EVERYTHING)["header"]["revision"])
            act_as("ann")
            self.check(*calls.next_of_users(), place)
            for _ in range(20):
                self.check(*calls.next(), place)
            span = calls.span()
            streams = [server.watch(span) for server in self.servers]
            ours, theirs = (plain(json.loads(it.readline()), {"header"}) for it in streams)
            expect(ours, theirs, f"{place}: a watch of ann's")
            for stream in streams:
                stream.close()
        for route in ("maintenance/defragment", "maintenance/hashkv", "cluster/member/remove"):
            self.check(route, {})
        for server in self.servers:
            server.token = "stale.1"
        self.check("kv/range", EVERYTHING)
        act_as("root")
        self.check("auth/user/delete", {"name": "root"})
        self.check("auth/disable", {})
        for server in self.servers:
            server.token = ""
