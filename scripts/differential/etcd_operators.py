"""What operators ask of a lone member. All but ids, sizes and hashes is compared."""

import json

from differential.etcd import Json, Server, plain, text
from harness import expect

ABSENT_PEER = "http://127.0.0.1:9"
MOVED_PEER = "http://127.0.0.1:13"
KEY = {"key": text("a")}
# Of these, only their presence counts.
OWN_FIELDS = {"ID", "memberID", "leader", "hash", "dbSize", "dbSizeInUse", "dbSizeQuota", "version"}
OWN_FIELDS |= {
    "storageVersion",
    "raftIndex",
    "raftTerm",
    "raftAppliedIndex",
    "clientURLs",
    "errors",
}


def outline(value: object) -> object:
    if isinstance(value, list):
        return sorted(map(outline, value), key=repr)
    if not isinstance(value, dict):
        return value if value in (ABSENT_PEER, MOVED_PEER) or "://" not in str(value) else "a URL"
    return {name: name in OWN_FIELDS or outline(it) for name, it in sorted(value.items())}


def transcript(server: Server) -> list[tuple[str, object]]:
    """Each call, and the outline of its response."""
    seen = []

    def call(route: str, **body: object) -> Json:
        reply = server.call(route, body)
        # etcd leaves the header out of some of these.
        seen.append((f"{route} {body}", outline(plain(reply, {"header"}))))
        return reply

    status = call("maintenance/status")
    me, revision = status["header"]["member_id"], int(status["header"]["revision"])
    for route in ("maintenance/defragment", "maintenance/hash", "cluster/member/list"):
        call(route)
    for asked in (0, revision, revision + 1, 1):
        call("maintenance/hashkv", revision=asked)
    with server.stream("maintenance/snapshot", {}) as parts:
        seen.append(("snapshot", all(json.loads(part)["result"]["blob"] for part in parts)))
    for target in (7, me):
        call("maintenance/transfer-leadership", targetID=target)

    for alarm in ("NOSPACE", "CORRUPT"):
        for action in ("DEACTIVATE", "ACTIVATE", "ACTIVATE", "GET", "DEACTIVATE", "GET"):
            call("maintenance/alarm", action=action, memberID=me, alarm=alarm)
            call("maintenance/status")
            for route in ("kv/put", "kv/range", "kv/deleterange"):
                call(route, **KEY)
            call("kv/txn", success=[{"request_put": KEY}])
            call("lease/grant", ID=99, TTL=900)
            call("lease/revoke", ID=99)

    for urls in ([], ["no URL"]):
        call("cluster/member/add", peerURLs=urls)
    learner = call("cluster/member/add", peerURLs=[ABSENT_PEER], isLearner=True)["member"]["ID"]
    # etcd makes ids of URLs and the second, so the text of this refusal varies.
    twin = server.call("cluster/member/add", {"peerURLs": [ABSENT_PEER]})
    seen.append(("a second member at one URL", twin["code"]))
    for member in (7, me, learner):
        call("cluster/member/promote", ID=member)
    for member in (7, learner, me):
        call("cluster/member/update", ID=member, peerURLs=[MOVED_PEER])
    call("maintenance/transfer-leadership", targetID=learner)
    call("cluster/member/list", linearizable=True)
    for member in (7, learner, me):
        call("cluster/member/remove", ID=member)
    return seen


def compare(ours: Server, theirs: Server) -> int:
    pairs = list(zip(transcript(ours), transcript(theirs), strict=True))
    differences = [f"{a[0]}:\n  {a[1]}\n  {b[1]}" for a, b in pairs if a[1] != b[1]]
    expect(len(differences), 0, "\n".join(differences))
    return len(pairs)
