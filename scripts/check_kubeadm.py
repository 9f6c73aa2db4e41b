"""Have kubeadm found a cluster and grow it to three, then kill and freeze members under Kubernetes.

Usage: check_kubeadm.py PATH/TO/hedgerow [PATH/TO/etcd]

This takes the kubelet's place: it runs the command line in each manifest that kubeadm writes,
with only the program's path changed. It prints the longest wait of a client of the API server
during each fault, and with a second path does all the same with etcd.
"""

import contextlib
import http.client
import itertools
import json
import shutil
import signal
import ssl
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import yaml

from harness import PATIENCE_SECONDS, expect, run, wait_until
from hosts import Host, network

PKI = "/etc/kubernetes/pki"
ADMIN = "/etc/kubernetes/admin.conf"
SHARED_KEYS = ["ca", "front-proxy-ca", "etcd/ca"]
LEASES = "/apis/coordination.k8s.io/v1/namespaces/default/leases"
FAULT_SECONDS = 10
CLIENTS = 4


class Node:
    """A host of the control plane."""

    def __init__(self, host: Host, etcd: Path) -> None:
        self.host, self.programs = host, {"etcd": str(etcd)}
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.url = f"https://{host.address}:2379"

    def manifest_file(self, name: str) -> Path:
        return self.host.path(f"/etc/kubernetes/manifests/{name}.yaml")

    def manifest(self, name: str) -> dict[str, Any]:
        return dict(yaml.safe_load(self.manifest_file(name).read_text()) or {})

    def start(self, name: str, *more: str) -> None:
        program, *flags = self.manifest(name)["spec"]["containers"][0]["command"]
        command = [self.programs.get(program, program), *flags, *more]
        self.processes[name] = self.host.spawn(name, command)

    def kill(self, name: str) -> None:
        self.processes[name].kill()
        self.processes[name].wait()

    def await_probes(self) -> None:
        """Asks what the kubelet would ask of etcd."""
        container = self.manifest("etcd")["spec"]["containers"][0]
        ports = {it["name"]: it["containerPort"] for it in container["ports"]}
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            get = container[probe]["httpGet"]
            url = f"http://{get['host']}:{ports[get['port']]}{get['path']}"
            curl = ["curl", "--fail", "--noproxy", "*", url]
            wait_until(url, lambda curl=curl: self.host.attempt(*curl).returncode == 0)  # type: ignore[misc]

    def kubectl(self, words: str) -> subprocess.CompletedProcess[str]:
        return self.host.attempt("kubectl", f"--kubeconfig={ADMIN}", *words.split())

    def etcdctl(self, *words: str) -> str:
        client = f"{PKI}/etcd/healthcheck-client"
        keys = [f"--cacert={PKI}/etcd/ca.crt", f"--cert={client}.crt", f"--key={client}.key"]
        return self.host.run("etcdctl", f"--endpoints={self.url}", *keys, *words)

    def status(self) -> dict[str, Any]:
        return dict(json.loads(self.etcdctl("endpoint", "status", "-w=json"))[0]["Status"])

    def start_api_server(self, *more: str) -> None:
        self.start("kube-apiserver", *more)
        wait_until(
            "the API server is ready", lambda: self.kubectl("get --raw /readyz").stdout == "ok"
        )


def publish_etcd_pod(first: Node, node: Node) -> None:
    """kubeadm finds the members by the pods that kubelets publish."""
    pod = node.manifest("etcd")
    pod["metadata"]["name"] += f"-{node.host.name}"
    pod["metadata"]["annotations"]["kubernetes.io/config.mirror"] = "static"
    pod["spec"]["nodeName"] = node.host.name
    host = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": node.host.name}}
    first.host.path("/etc/pod.json").write_text(json.dumps(host) + json.dumps(pod))
    wait_until(
        "the pod is published", lambda: not first.kubectl("apply -f /etc/pod.json").returncode
    )


def found(first: Node) -> None:
    kind = {"apiVersion": "kubeadm.k8s.io/v1beta4"}
    cluster = kind | {"kind": "ClusterConfiguration"}
    cluster["kubernetesVersion"] = run("kubeadm", "version", "-o=short").split("-")[0].split("+")[0]
    cluster["controlPlaneEndpoint"] = f"{first.host.address}:6443"
    first.host.path("/etc/kubeadm.json").write_text(json.dumps(cluster))

    def phase(words: str) -> None:
        done = first.host.attempt(
            "kubeadm", "init", "phase", *words.split(), "--config=/etc/kubeadm.json"
        )
        expect(done.returncode, 0, done.stderr)

    for words in ("certs all", "kubeconfig all", "etcd local", "control-plane all"):
        phase(words)
    first.start("etcd")
    first.await_probes()
    first.start("kube-apiserver")
    phase("upload-config all")
    phase("bootstrap-token")
    first.start("kube-controller-manager")
    publish_etcd_pod(first, first)


def join(first: Node, node: Node) -> None:
    """kubeadm adds a learner, writes its manifest, and promotes it once it runs."""
    node.host.path(f"{PKI}/etcd").mkdir(parents=True)
    keys = [f"{PKI}/{name}.{kind}" for name in SHARED_KEYS for kind in ("crt", "key")]
    for file in [*keys, f"{PKI}/sa.key", f"{PKI}/sa.pub", ADMIN]:
        shutil.copy(first.host.path(file), node.host.path(file))
    phase = ["kubeadm", "join", "phase"]
    settings = {
        "apiVersion": "kubeadm.k8s.io/v1beta4",
        "kind": "JoinConfiguration",
        "discovery": {"file": {"kubeConfigPath": ADMIN}},
        "controlPlane": {"localAPIEndpoint": {"advertiseAddress": node.host.address}},
    }
    node.host.path("/etc/join.json").write_text(json.dumps(settings))
    config = "--config=/etc/join.json"
    preparing = node.host.spawn("kubeadm", [*phase, "control-plane-prepare", "certs", config])
    expect(preparing.wait(PATIENCE_SECONDS), 0, "making certificates")
    joining = node.host.spawn("kubeadm", [*phase, "etcd-join", config])
    log = node.host.root / "kubeadm.log"
    wait_until(
        "the manifest is written",
        lambda: node.manifest_file("etcd").exists() and node.manifest("etcd") or joining.poll(),
    )
    expect(joining.poll(), None, log.read_text())
    node.start("etcd")
    wait_until("kubeadm has ended", lambda: joining.poll() is not None)
    expect(joining.returncode, 0, log.read_text())
    node.await_probes()
    publish_etcd_pod(first, node)


def write_until(is_over: threading.Event, first: Node, name: str) -> float:
    """Renews a lease again and again, and returns the longest time between two successes."""
    keys = ssl.create_default_context(cafile=first.host.path(f"{PKI}/ca.crt"))
    keys.verify_flags &= ~ssl.VERIFY_X509_STRICT
    client = first.host.path(f"{PKI}/apiserver-kubelet-client")
    keys.load_cert_chain(f"{client}.crt", f"{client}.key")
    connection = http.client.HTTPSConnection(first.host.address, 6443, context=keys)
    headers = {"Content-Type": "application/apply-patch+yaml"}
    lease = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": name}}
    longest, last = 0.0, time.monotonic()
    for renewal in itertools.count():
        body = json.dumps(lease | {"spec": {"leaseTransitions": renewal}})
        connection.request("PATCH", f"{LEASES}/{name}?fieldManager=check", body, headers)
        response = connection.getresponse()
        text = response.read()
        expect(response.status in (200, 201, 429) or response.status >= 500, True, text.decode())
        if response.status < 300:
            longest, last = max(longest, time.monotonic() - last), time.monotonic()
            if is_over.wait(0.02):
                break
    return longest


@contextlib.contextmanager
def timed(first: Node, what: str) -> Iterator[None]:
    is_over = threading.Event()
    with ThreadPoolExecutor(CLIENTS) as pool:
        waits = [pool.submit(write_until, is_over, first, f"client-{it}") for it in range(CLIENTS)]
        try:
            yield
        finally:
            is_over.set()
        print(f"  {what}: {max(it.result() for it in waits):.2f} s", flush=True)


def check_controllers(first: Node, name: str) -> None:
    def has_pods() -> bool:
        # It exits if it cannot renew its lease in ten seconds, and the kubelet then restarts it.
        if first.processes["kube-controller-manager"].poll() is not None:
            print("  the controller manager has lost its lease")
            first.start("kube-controller-manager")
        return len(first.kubectl(f"get pods -l app={name} -o name").stdout.split()) == 3

    done = first.kubectl(f"create deployment {name} --image=none --replicas=3")
    expect(done.returncode, 0, done.stderr)
    wait_until(f"{name} has its pods", has_pods)


def lead_from(nodes: list[Node], heir: Node) -> None:
    heir_id = heir.status()["header"]["member_id"]
    for node in nodes:
        status = node.status()
        if status["leader"] == status["header"]["member_id"] != heir_id:
            node.etcdctl("move-leader", f"{heir_id:x}")
    expect(heir.status()["leader"], heir_id, "the leader")


def check_faults(nodes: list[Node], endpoints: str) -> None:
    first, victim = nodes[:2]
    with timed(first, f"{endpoints}, no fault"):
        time.sleep(FAULT_SECONDS)

    # This comes first, since a client takes a while to use a member again that was down.
    lead_from(nodes, victim)
    with timed(first, f"{endpoints}, leader frozen"):
        time.sleep(1)
        victim.processes["etcd"].send_signal(signal.SIGSTOP)
        time.sleep(FAULT_SECONDS)
        victim.processes["etcd"].send_signal(signal.SIGCONT)
    check_controllers(first, f"{endpoints}-frozen")
    victim.await_probes()

    lead_from(nodes, victim)
    with timed(first, f"{endpoints}, leader killed"):
        time.sleep(1)
        victim.kill("etcd")
        time.sleep(FAULT_SECONDS)
    check_controllers(first, f"{endpoints}-killed")
    victim.start("etcd")
    victim.await_probes()


def check(program: str) -> None:
    print(Path(program).name, flush=True)
    with tempfile.TemporaryDirectory() as folder, network(3) as hosts:
        etcd = Path(folder, "etcd")
        etcd.symlink_to(Path(program).resolve())
        nodes = [Node(host, etcd) for host in hosts]
        first = nodes[0]
        found(first)
        for node in nodes[1:]:
            join(first, node)
        members = json.loads(first.etcdctl("member", "list", "-w=json"))["members"]
        voters = sorted(it["name"] for it in members if not it.get("isLearner"))
        expect(voters, [host.name for host in hosts], "the voters")
        check_controllers(first, "grown")

        check_faults(nodes, "own-member")
        first.kill("kube-apiserver")
        # The flag adds to the manifest's, which names the host's own member.
        first.start_api_server("--etcd-servers=" + ",".join(node.url for node in nodes[1:]))
        check_controllers(first, "restarted")
        check_faults(nodes, "all-members")


if __name__ == "__main__":
    for path in sys.argv[1:]:
        check(path)
