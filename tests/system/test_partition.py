"""Three nodes in network namespaces of their own, on a bridge in a fourth."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from tests.support.harness import MINISERVE, family, is_alive, wait_until

pytestmark = pytest.mark.skipif(
    not (os.environ.get("MINISERVE_TEST_NAMESPACES") and shutil.which("nft")),
    reason="needs root, iproute2 and nftables: set MINISERVE_TEST_NAMESPACES=1",
)

HOSTS = {"head": "10.77.0.1", "b": "10.77.0.2", "c": "10.77.0.3"}
ADDRESS = f"{HOSTS['head']}:8265"

APP = """
    @serve.deployment(num_replicas=3, ray_actor_options={"num_cpus": 1}, max_ongoing_requests=1)
    async def where(request):
        if name := request.query_params.get("hold"):
            record(name, os.getpid())
            await gate(name)
        return os.getpid()

    app = where.bind()
"""

CLIENT = """
import http.client, sys
connection = http.client.HTTPConnection(sys.argv[1], 8000, timeout=60)
connection.request("GET", sys.argv[2])
response = connection.getresponse()
print(response.status, response.read().decode())
"""


class Network:
    def __init__(self, instance):
        self.instance = instance
        self.launchers = {}
        instance.env["MINISERVE_TOKEN"] = os.urandom(16).hex()

    def space(self, name):
        return f"miniserve-{os.getpid()}-{name}"

    def inside(self, name):
        return ["ip", "netns", "exec", self.space(name)]

    def sh(self, name, line):
        subprocess.run([*self.inside(name), *line.split()], check=True)

    def wire(self):
        for name in ("switch", *HOSTS):
            subprocess.run(["ip", "netns", "add", self.space(name)], check=True)
        self.sh("switch", "ip link add bridge0 up type bridge")
        for name, host in HOSTS.items():
            peer = f"peer name eth0 netns {self.space(name)}"
            self.sh("switch", f"ip link add to-{name} type veth {peer}")
            self.sh("switch", f"ip link set to-{name} up master bridge0")
            self.sh(name, f"ip address add {host}/24 dev eth0")
            self.sh(name, "ip link set eth0 up")
            self.sh(name, "ip link set lo up")

    def unwire(self):
        for name in ("switch", *HOSTS):
            subprocess.run(["ip", "netns", "delete", self.space(name)], check=False)

    def launch(self, name, cpus):
        role = ["start"] if name == "head" else ["worker", "--address", ADDRESS, "--node-id", name]
        launcher = self.launchers[name] = self.instance.spawn(
            *(*role, "--host", "0.0.0.0", "--resources", json.dumps({"CPU": cpus})),
            env={"MINISERVE_HOME": str(self.instance.home / name)},
            program=[*self.inside(name), *MINISERVE],
        )
        wait_until(lambda: "The admin API" in launcher.output() or "joined" in launcher.output())

    def cli(self, *arguments):
        command = [*self.inside("head"), *MINISERVE, *arguments, "--address", ADDRESS]
        how = {"cwd": self.instance.folder, "env": self.instance.env, "timeout": 90}
        return subprocess.run(command, check=True, capture_output=True, text=True, **how).stdout

    def nodes_by_pid(self):
        app = json.loads(self.cli("status", "--json"))["applications"]["default"]
        replicas = app["deployments"]["where"]["replicas"]
        return {one["pid"]: one["node_id"] for one in replicas if one["state"] == "RUNNING"}

    def request(self, proxy, path="/"):
        """From the head's namespace. Call the result for the status and the body."""
        command = [*self.inside("head"), sys.executable, "-c", CLIENT, HOSTS[proxy], path]
        client = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        return lambda: client.communicate(timeout=90)[0].split(maxsplit=1)

    def hold_one_on_each_replica(self, gate):
        held = {}
        for count in (1, 2, 3):
            reply = self.request("head", f"/?hold={gate}")
            wait_until(lambda count=count: len(self.instance.records(gate)) == count)
            held[int(self.instance.records(gate)[-1])] = reply
        return held

    def cut_off(self, name):
        self.sh(name, "nft add table inet cut")
        for hook in ("input", "output"):
            rule = f"{{ type filter hook {hook} priority 0 ; policy drop ; }}"
            self.sh(name, f"nft add chain inet cut {hook} {rule}")

    def heal(self, name):
        self.sh(name, "nft delete table inet cut")


@pytest.fixture
def network(instance):
    network = Network(instance)
    try:
        network.wire()
        yield network
    finally:
        network.unwire()


@pytest.mark.timeout(300)
def test_a_partition_and_a_killed_node_fail_only_the_requests_that_ran_there(network, instance):
    network.launch("head", cpus=1)
    network.launch("b", cpus=1)
    network.launch("c", cpus=1)
    instance.write("main.py", APP)
    network.cli("deploy", "main:app")
    placed = network.nodes_by_pid()
    assert sorted(placed.values()) == ["b", "c", "head"]
    for proxy in HOSTS:  # Each prefers its own node.
        status, pid = network.request(proxy)()
        assert (status, placed[int(pid)]) == ("200", proxy)

    held = network.hold_one_on_each_replica("partition")
    (lost,) = [pid for pid in placed if placed[pid] == "c"]
    cut_at = time.time()
    network.cut_off("c")
    assert held.pop(lost)()[0] == "502"
    events = json.loads(network.cli("events", "--json"))
    (silent,) = [event for event in events if "node c is silent" in event["message"]]
    assert silent["time"] - cut_at < 5
    instance.open_gate("partition")
    assert {reply()[0] for reply in held.values()} == {"200"}
    assert {network.request(proxy)()[0] for proxy in ("head", "b")} == {"200"}

    wait_until(lambda: "node c is gone" in network.cli("events"), interval_s=1)
    network.heal("c")
    wait_until(lambda: not is_alive(lost) and len(network.nodes_by_pid()) == 3, 90)
    placed = network.nodes_by_pid()
    assert sorted(placed.values()) == ["b", "c", "head"]
    assert network.request("c")()[0] == "200"

    held = network.hold_one_on_each_replica("kill")
    for pid in family(network.launchers["b"].pid)[::-1]:
        if is_alive(pid):
            os.kill(pid, signal.SIGKILL)
    (lost,) = [pid for pid in placed if placed[pid] == "b"]
    assert held.pop(lost)()[0] == "502"
    instance.open_gate("kill")
    assert {reply()[0] for reply in held.values()} == {"200"}

    network.launch("b", cpus=1)
    wait_until(lambda: len(network.nodes_by_pid()) == 3)
    network.cli("scale", "where", "2")
    assert sorted(network.nodes_by_pid().values()) == ["c", "head"]  # b is now the newest.
