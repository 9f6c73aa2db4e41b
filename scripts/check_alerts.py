"""Show each shipped alert firing on a real fault, and all quiet on a healthy cluster.

Usage: check_alerts.py PATH/TO/hedgerow

Needs promtool and strace on the PATH. The members' own metrics are recorded, and `promtool test
rules` reads each round of scrapes as one minute. So the rules run as they ship, in seconds.
"""

import contextlib
import json
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from differential.etcd import Server, text
from harness import ETCD_PORTS, PORTS, Cluster, expect, fetch, run, succeeds, wait_until

PACKAGING = Path(__file__).resolve().parent.parent / "packaging"
RULES = PACKAGING / "prometheus-alerts.yml"
FIRING = 'ALERTS{alertstate="firing"}'
ROUNDS_PER_TRY = 10
# More than the longest wait of any rule.
QUIET_ROUNDS = 130
SLOW_SYNCS = ["strace", "-f", "--seccomp-bpf", "-o/dev/null", "-etrace=fdatasync"]
SLOW_SYNCS += ["-einject=fdatasync:delay_exit=300ms", "--kill-on-exit"]


def write() -> None:
    """Writes through the first member, whatever it answers."""
    succeeds(lambda: redis.Redis(port=PORTS[0], retry=Retry(NoBackoff(), 0)).set("key", "value"))


def sample(member: int, name: str) -> float:
    page = fetch(f"http://127.0.0.1:{ETCD_PORTS[member]}/metrics")
    return float(re.findall(rf"^{name} (\S+)$", page, re.M)[0])


class Recording:
    """The series of all members, with one sample for each round. `work` comes before each."""

    def __init__(self, cluster: Cluster, work: Callable[[], None] = write) -> None:
        self.cluster, self.work = cluster, work
        self.rounds: list[dict[str, str]] = []
        self.scrape(1)

    def scrape(self, rounds: int) -> None:
        for _ in range(rounds):
            self.work()
            samples = {}
            for member, port in enumerate(ETCD_PORTS):
                page, target = "up 0", f'job="check",instance="m{member}"'
                with contextlib.suppress(OSError):
                    page = fetch(f"http://127.0.0.1:{port}/metrics") + "up 1"
                for name, labels, value in re.findall(r"^(\w+)(?:\{(.*)\})? (\S+)$", page, re.M):
                    samples[f"{name}{{{target},{labels}}}"] = value
            self.rounds.append(samples)

    def objections(self, queries: list[str]) -> str:
        """What promtool says of the queries that have no result at the last round."""
        series = [
            {"series": name, "values": " ".join(it.get(name, "_") for it in self.rounds)}
            for name in set().union(*self.rounds)
        ]
        now = f"{len(self.rounds) - 1}m"
        checks = [{"expr": f"absent({query})", "eval_time": now} for query in queries]
        test = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
        file = Path(self.cluster.dir, "test.json")
        file.write_text(json.dumps({"rule_files": [str(RULES)], "tests": [test]}))
        done = subprocess.run(["promtool", "test", "rules", file], capture_output=True, text=True)
        return done.stdout + done.stderr if done.returncode else ""

    def await_alerts(self, *names: str) -> set[str]:
        def all_fire() -> bool:
            self.scrape(ROUNDS_PER_TRY)
            return not self.objections(
                [FIRING.replace("{", f'{{alertname="{it}",') for it in names]
            )

        wait_until(f"{names} fire", all_fire)
        print(*names, "fire")
        return set(names)


def check_healthy(cluster: Cluster) -> None:
    """No alert fires at any time, and each panel of the dashboard shows something."""
    panels = json.loads((PACKAGING / "grafana-dashboard.json").read_text())["panels"]
    queries = [it["targets"][0]["expr"] for it in panels]
    queries = [it.replace("$job", "check").replace("$__rate_interval", "5m") for it in queries]
    queries += ["absent_over_time(" + FIRING + "[1d])"]

    def is_quiet() -> bool:
        # A busy machine can make a member lag, which is a real trouble. So it may take tries.
        recording = Recording(cluster)
        for _ in range(QUIET_ROUNDS):
            Server(ETCD_PORTS[1]).call("kv/put", {"key": text("key")})
            recording.scrape(1)
        objections = recording.objections(queries)
        print(objections or "a healthy cluster raises no alert")
        return not objections

    wait_until("all is quiet", is_quiet)


def check_operators_mistakes(cluster: Cluster) -> set[str]:
    recording = Recording(cluster)
    run(cluster.hedgerow, "upgrade", cluster.dir, "--hold")
    run(cluster.hedgerow, "quota", cluster.dir, "1MiB")
    redis.Redis(port=PORTS[0]).set("large", "x" * (2 << 20))
    alerts = ["RefusesWrites", "QuotaNearlyUsed", "Trouble", "VersionHeld"]
    fired = recording.await_alerts(*(f"Hedgerow{it}" for it in alerts))
    run(cluster.hedgerow, "quota", cluster.dir, "1GiB")
    return fired


def check_bad_disks(cluster: Cluster) -> set[str]:
    recording = Recording(cluster)
    # A restart brings an audit, and so a checkpoint.
    cluster.kill(2)
    cluster.start(2)
    wait_until("it is audited", lambda: sample(2, "hedgerow_audited"))
    cluster.kill(2)
    stores = [it for it in Path(cluster.dir, "m2").rglob("*") if it.name == "store.trie"]
    expect(len(stores), 1, "store files")
    stores[0].write_bytes(stores[0].read_bytes().replace(b"x" * 4096, b"y" * 4096))
    cluster.start(2)
    fired = recording.await_alerts("HedgerowRepaired")

    def await_sync() -> None:
        before = sample(2, "hedgerow_log_sync_seconds_count")
        write()
        wait_until("it has synced", lambda: sample(2, "hedgerow_log_sync_seconds_count") > before)

    cluster.kill(2)
    cluster.runner = SLOW_SYNCS
    cluster.start(2)
    return fired | Recording(cluster, await_sync).await_alerts("HedgerowSlowDisk")


def check_deaths(cluster: Cluster) -> set[str]:
    recording = Recording(cluster)
    cluster.kill(2)
    fired = recording.await_alerts("HedgerowMemberUnreachable", "HedgerowNotScraped")
    cluster.kill(1)
    return fired | recording.await_alerts(
        "HedgerowNoQuorum", "HedgerowNotReady", "HedgerowRequestsFail"
    )


def main() -> None:
    run("promtool", "check", "rules", RULES)
    with Cluster(sys.argv[1], serves_etcd=True) as cluster:
        check_healthy(cluster)
        fired = check_operators_mistakes(cluster) | check_bad_disks(cluster) | check_deaths(cluster)
    expect(fired, set(re.findall(r"alert: (\w+)", RULES.read_text())), "the alerts that have fired")


if __name__ == "__main__":
    main()
