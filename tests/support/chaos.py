"""Kill and pause the processes of three nodes, as they scale and update under load. Then audit.

The seed fixes the sequence of blows. Where each lands among the requests is up to the machine.
"""

import contextlib
import http.client
import json
import random
import re
import signal
import threading
import time
import uuid
from collections import Counter
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path

from tests.support.harness import family, fetch, is_alive, wait_until
from tests.support.nodes import fork_server_of, join, signal_all, worker_of

APP = """
import contextlib, signal
import slow_library
from starlette.responses import PlainTextResponse
from miniserve.exceptions import ReplicaDiedError

with contextlib.suppress(FileNotFoundError):
    (HERE / "pause-importer.gate").unlink()
    record("paused", os.getpid())
    os.kill(os.getpid(), signal.SIGSTOP)

@serve.deployment(num_replicas=2, max_ongoing_requests=3, warm_start="model")
class Model:
    def __init__(self):
        time.sleep(0.2)

    async def __call__(self, request_id):
        record("ran", f"Model {request_id}")
        await asyncio.sleep(int(request_id[0], 16) / 200)
        return request_id

@serve.deployment(num_replicas=2)
class Front:
    def __init__(self, model):
        self.model = model

    async def __call__(self, request):
        request_id = request.headers["x-request-id"]
        record("ran", f"Front {request_id}")
        try:
            return await self.model.remote(request_id)
        except ReplicaDiedError as error:
            return PlainTextResponse(str(error), 502)

app = Front.bind(Model.bind())
"""
DEPLOYMENTS = ("Model", "Front")
BLOWS = {
    "kill replica": 4,
    "kill proxy": 1,
    "kill controller": 2,
    "kill template": 2,
    "pause template": 1,
    "pause replica": 2,
    "pause proxy": 1,
    "pause controller": 1,
    "pause worker": 1,
    "pause fork server": 1,
    "pause launcher": 1,
    "pause builder": 1,
    "pause node": 1,
    "kill head": 1,
    "stop head": 1,
    "scale": 3,
    "update": 2,
}
"""How often each comes in a round."""
CLIENTS = 6
NODES = ("head", "b", "c")
_MAX_PAUSE_S = {"controller": 4, "worker": 5, "node": 4}
"""These outlast the silence after which a node is routed around. Other pauses take up to 2 s."""
_CONNECTION_ERRORS = (
    "RemoteDisconnected",
    "ConnectionResetError",
    "BrokenPipeError",
    "ConnectionRefusedError",
)
_API = "/api/serve/applications/default"
_DEATH_S = 1
"""A signal is sent before its process dies, so a request may still reach the process after it."""


@dataclass
class Request:
    id: str
    node: str
    began: float
    ended: float
    status: int | str
    text: str


@dataclass
class Report:
    blows: Counter = field(default_factory=Counter)
    statuses: Counter = field(default_factory=Counter)
    slowest_s: float = 0
    faults: list = field(default_factory=list)
    """Broken promises. A good run has none."""


class Chaos:
    def __init__(self, instance, seed):
        self._instance = instance
        self._random = random.Random(seed)
        self._report = Report()
        self._requests = []
        self._killed = set()
        self._proxy_outages = []
        """Each is a node, and the times from which and until which its proxy may have been away."""
        self._head_kills = []
        self._launchers = {}
        self._ports = {}
        self._pauses = {}
        self._seen = set()
        self._status = None
        self._is_over = threading.Event()

    def run(self, seconds, rate):
        """Whole rounds of blows, for at least `seconds`, under at most `rate` requests a second."""
        libraries = self._instance.folder.parent / "site-packages"
        libraries.mkdir()
        (libraries / "slow_library.py").write_text("import time\ntime.sleep(0.6)")
        head = self._instance
        head.env["PYTHONPATH"] = str(libraries)
        self._launchers["head"] = head.start().launcher
        self._ports["head"] = head.port
        for node in NODES[1:]:
            self._launchers[node] = join(head, node)
            self._ports[node] = self._launchers[node].port
        head.deploy(APP)
        wait_until(self._is_at_rest, 60)
        clients = [
            threading.Thread(target=self._send, args=(NODES[index % 3], CLIENTS / rate))
            for index in range(CLIENTS)
        ]
        for client in clients:
            client.start()
        try:
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline:
                blows = list(Counter(BLOWS).elements())
                for blow in self._random.sample(blows, len(blows)):
                    self._strike(blow, random.Random(self._random.random()))
                    time.sleep(self._random.uniform(0.05, 1))
        finally:
            for timer in self._pauses.values():
                timer.join()
            self._is_over.set()
            for client in clients:
                client.join()
        self._audit_requests()
        self._audit_remains()
        return self._report

    def _send(self, node, pause_s):
        # A connection each, since one that was idle in a killed proxy would blur the audit.
        while not self._is_over.wait(pause_s):
            request_id, began = uuid.uuid4().hex, time.monotonic()
            try:
                reply = fetch(self._ports[node], headers={"x-request-id": request_id})
                status, text = reply.status, reply.text
            except (OSError, http.client.HTTPException) as error:
                status, text = type(error).__name__, str(error)
            self._requests.append(Request(request_id, node, began, time.monotonic(), status, text))

    # The blows.

    def _strike(self, blow, random):
        verb, _, role = blow.partition(" ")
        name = random.choice(DEPLOYMENTS)
        if verb == "scale":
            count = {"num_replicas": random.randint(1, 4)}
            self._ask(f"{_API}/deployments/{name}/scale", count)
        elif verb == "update":
            self._ask(f"{_API}/restart", {"deployment": random.choice([name, None])})
        elif role == "head":
            self._take_head_away(verb, random.uniform(0.5, 3))
        elif role == "builder":
            self._pause_builder(random.uniform(0.2, 2))
        else:
            if role == "template" and not self._victim(role, random):  # All have been killed.
                self._ask(f"{_API}/restart", {})
            victim, pid = wait_until(lambda: self._victim(role, random), 60)
            if verb == "kill":
                self._kill(role, victim, pid)
            else:
                pids = family(pid) if role == "node" else [pid]
                self._pause(pids, random.uniform(0.2, _MAX_PAUSE_S.get(role, 2)))
        self._report.blows[blow] += 1

    def _ask(self, path, body):
        def ask():
            with contextlib.suppress(ConnectionError):  # The controller has just been killed.
                return self._instance.admin(path, "POST", body)

        if (reply := wait_until(ask)).status != 200:
            self._report.faults.append(f"{path} answered {reply.status}: {reply.text}")

    def _victim(self, role, random):
        # A paused controller would not answer, and the others are to be hit meanwhile.
        if not (self._status and self._is_paused(self._status["controller_info"]["pid"])):
            self._status = self._instance.status()
        status = self._status
        if role == "replica":
            deployments = status["applications"]["default"]["deployments"].values()
            replicas = [one for found in deployments for one in found["replicas"]]
            # Three kills in a row of replicas that are starting would rightly be answered with 503.
            pids = {one["replica_id"]: one["pid"] for one in replicas if one["state"] != "STARTING"}
        elif role == "template":
            pids = {
                f"{node} {template['id']}": template["pid"]
                for node, facts in status["nodes"].items()
                for template in facts["templates"]
            }
        elif role == "proxy":
            pids = {node: facts["pid"] for node, facts in status["proxies"].items()}
        elif role == "controller":
            pids = {role: status["controller_info"]["pid"]}
        else:
            find = {"worker": worker_of, "fork server": fork_server_of}.get(role, attrgetter("pid"))
            pids = {node: find(launcher) for node, launcher in self._launchers.items()}
        own = set(self._processes())
        self._seen |= own
        choices = [(name, pid) for name, pid in pids.items() if pid in own and is_alive(pid)]
        return random.choice(choices) if choices else None

    def _processes(self):
        return [pid for launcher in self._launchers.values() for pid in family(launcher.pid)]

    def _kill(self, role, victim, pid):
        self._killed.add(victim)
        if role == "proxy":
            self._proxy_outages.append((victim, time.monotonic(), time.monotonic() + _DEATH_S))
        if timer := self._pauses.pop(pid, None):
            timer.cancel()
        signal_all([pid], signal.SIGKILL)

    def _pause(self, pids, seconds):
        for pid in pids:
            if not self._is_paused(pid):
                signal_all([pid], signal.SIGSTOP)
                self._pauses[pid] = threading.Timer(seconds, signal_all, ([pid], signal.SIGCONT))
                self._pauses[pid].start()

    def _pause_builder(self, seconds):
        """The next process to import the app stops itself. A deploy makes that a builder."""
        head = self._instance
        earlier = len(head.records("paused"))
        head.status()  # Waits for a controller that is being restarted.
        head.open_gate("pause-importer")
        deploy = head.spawn("deploy", "main:app", "--dry-run")
        pid = int(wait_until(lambda: head.records("paused")[earlier:], 60)[0])
        time.sleep(seconds)
        signal_all([pid], signal.SIGCONT)
        if deploy.wait(60):
            self._report.faults.append(f"a deploy failed: {deploy.output()}")

    def _take_head_away(self, verb, seconds):
        head = self._instance
        ports = "--port", head.port, "--admin-port", head.admin_port
        processes = head.processes()
        began = time.monotonic()
        head.launcher.send_signal(signal.SIGKILL if verb == "kill" else signal.SIGTERM)
        wait_until(lambda: not any(map(is_alive, processes)), 150)
        if verb == "kill":
            self._head_kills.append((began, time.monotonic() + _DEATH_S))
        self._audit_end("head", expected_code=-signal.SIGKILL if verb == "kill" else 0)
        time.sleep(seconds)
        self._launchers["head"] = head.start(*ports).launcher
        self._status = None
        self._proxy_outages.append(("head", began, time.monotonic()))

    def _is_paused(self, pid):
        return pid in self._pauses and self._pauses[pid].is_alive()

    # The audit.

    def _audit_requests(self):
        report, runs = self._report, Counter(self._instance.records("ran"))
        report.faults += [f"{run} ran {count} times" for run, count in runs.items() if count > 1]
        sent = {request.id for request in self._requests}
        report.faults += [f"{run} never ended" for run in runs if run.split()[1] not in sent]
        for request in self._requests:
            report.statuses[request.status] += 1
            report.slowest_s = max(report.slowest_s, request.ended - request.began)
            if not self._is_accounted_for(request, runs):
                report.faults.append(f"unexplained: {request}")

    def _is_accounted_for(self, request, runs):
        if request.status == 200:
            has_run = all(runs[f"{name} {request.id}"] for name in DEPLOYMENTS)
            return has_run and request.text == request.id

        def overlaps(since, until):
            return request.began < until and since < request.ended

        if request.status == 502:
            is_killed = self._killed & set(re.findall(r"(?:Model|Front)-\d+", request.text))
            return bool(is_killed) or any(overlaps(*times) for times in self._head_kills)
        outages = [times for node, *times in self._proxy_outages if node == request.node]
        return request.status in _CONNECTION_ERRORS and any(overlaps(*times) for times in outages)

    def _audit_end(self, node, expected_code=0):
        launcher, faults = self._launchers[node], self._report.faults
        if (code := launcher.wait(60)) != expected_code:
            faults.append(f"node {node} ended with code {code}")
        if "Traceback" in (output := launcher.output()):
            faults.append(f"a process raised: {output[output.index('Traceback') :][:3000]}")

    def _is_at_rest(self):
        app = self._instance.status()["applications"].get("default")
        deployments = app["deployments"].values() if app else ()
        return (app and app["status"]) == "RUNNING" and all(
            (one["running"], one["queued"]) == (0, 0)
            and [replica["state"] for replica in one["replicas"]]
            == ["RUNNING"] * one["target_num_replicas"]
            for one in deployments
        )

    def _count_other_processes(self):
        """All but the templates that the status shows."""
        nodes = self._instance.status()["nodes"].values()
        templates = {template["pid"] for node in nodes for template in node["templates"]}
        return len(set(self._processes()) - templates)

    def _audit_remains(self):
        instance, faults = self._instance, self._report.faults
        try:
            wait_until(self._is_at_rest, 60)
        except AssertionError:
            faults.append(f"it did not come to rest: {json.dumps(instance.app())}")
        replicas = [pid for name in DEPLOYMENTS for pid in instance.pids(name)]
        self._seen.update(self._processes())
        # Each node has a launcher, a worker, a fork server and a proxy. The head has a controller.
        expected = len(replicas) + 4 * len(NODES) + 1
        try:
            wait_until(lambda: self._count_other_processes() == expected, 10)
        except AssertionError:
            faults.append(f"{self._count_other_processes()} processes run {len(replicas)} replicas")
        folder = Path(json.loads((instance.home / "instance.json").read_text())["socket"]).parent
        sockets = {path.stem for path in folder.iterdir() if path.is_socket()}
        if extra := sockets - {"controller", *map(str, replicas)}:
            faults.append(f"sockets of processes that have gone: {extra}")
        for node, port in self._ports.items():
            if fetch(port, headers={"x-request-id": "0"}).status != 200:
                faults.append(f"node {node} does not answer")

        instance.cli("shutdown", "-y")
        for node in NODES:
            self._audit_end(node)
        try:
            wait_until(lambda: not any(map(is_alive, self._seen)) and not folder.exists(), 10)
        except AssertionError:
            faults.append(f"left behind: {[*filter(is_alive, self._seen)]} or {folder}")
