"""Move a kube-apiserver from etcd to a cluster while objects are created, by the manual's guide.

Usage: check_api_server_move.py PATH/TO/hedgerow
"""

import itertools
import json
import sys

from check_api_server import HOSTS, KUBECTL, OBJECTS, insist, listed, start_api_server
from differential.etcd import Server, text
from harness import ETCD_PORTS, Cluster, expect, run
from importing.common import SOURCE_PORT, Writer
from importing.guide import Guide, cut_over
from importing.servers import Etcd

OBJECTS_PER_CALL = 50


def versions() -> dict[str, str]:
    items = json.loads(run(*KUBECTL, "get", "--raw", OBJECTS))["items"]
    return {it["metadata"]["name"]: it["metadata"]["resourceVersion"] for it in items}


def main() -> None:
    names, created = (f"object-{number:05}" for number in itertools.count()), list[str]()

    def create() -> bool:
        batch = list(itertools.islice(names, OBJECTS_PER_CALL))
        insist(["create", "--validate=false"], batch, "already exists")
        created.extend(batch)
        return True

    with Cluster(sys.argv[1], serves_etcd=True) as cluster, Etcd():
        guide, copy = Guide(cluster, "From etcd under Kubernetes"), Server(ETCD_PORTS[1])
        old = start_api_server(cluster, [f"127.0.0.1:{SOURCE_PORT}"])
        # It goes on trying through the move, as a controller would.
        with Writer(create) as writer:
            writer.wait_for(10)
            follower = cluster.enter_context(guide.follow())
            follower.wait_until_in_step()
            writer.wait_for(10)
            before = versions()
            old.kill()
            old.wait()
            pause = cut_over(
                follower, lambda: "header" in copy.call("kv/deleterange", {"key": text("x")})
            )
            guide.run()
            guide.finish()
            start_api_server(cluster, HOSTS)
            writer.wait_for(10)
        expect(listed(), created, "every object is there")
        after = versions()
        expect({name: after[name] for name in before}, before, "the objects keep their versions")
        in_order = [int(after[name]) for name in created[::OBJECTS_PER_CALL]]
        expect(in_order, sorted(in_order), "versions rise across the move")
        print(f"{len(created)} objects have come through; writes paused {pause:.2f} s")


if __name__ == "__main__":
    main()
