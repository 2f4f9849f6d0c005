"""Kill and pause an instance's processes while it scales and updates under load, then audit it.

The seed fixes the sequence of blows. Where each lands among the requests is up to the machine.
"""

import contextlib
import http.client
import json
import os
import random
import re
import signal
import threading
import time
import uuid
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.harness import fetch, is_alive, wait_until

APP = """
import slow_library
from starlette.responses import PlainTextResponse
from miniserve.exceptions import ReplicaDiedError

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
    "scale": 3,
    "update": 2,
}
"""How often each comes in a round."""
CLIENTS = 6
_API = "/api/serve/applications/default"
_DEATH_S = 1
"""A signal is sent before its process dies, so a request may still reach the process after it."""


@dataclass
class Request:
    id: str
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
        self._proxy_kills = []
        self._pauses = {}
        self._seen = set()
        self._status = None
        self._is_over = threading.Event()

    def run(self, seconds, rate):
        """Whole rounds of blows, for at least `seconds`, under at most `rate` requests a second."""
        libraries = self._instance.folder.parent / "site-packages"
        libraries.mkdir()
        (libraries / "slow_library.py").write_text("import time\ntime.sleep(0.6)")
        self._instance.serve(APP, env={"PYTHONPATH": str(libraries)})
        wait_until(self._is_at_rest, 60)
        clients = [
            threading.Thread(target=self._send, args=(CLIENTS / rate,)) for _ in range(CLIENTS)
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

    def _send(self, pause_s):
        # A connection each, since one that was idle in a killed proxy would blur the audit.
        while not self._is_over.wait(pause_s):
            request_id, began = uuid.uuid4().hex, time.monotonic()
            try:
                reply = fetch(self._instance.port, headers={"x-request-id": request_id})
                status, text = reply.status, reply.text
            except (OSError, http.client.HTTPException) as error:
                status, text = type(error).__name__, str(error)
            self._requests.append(Request(request_id, began, time.monotonic(), status, text))

    # The blows.

    def _strike(self, blow, random):
        verb, _, role = blow.partition(" ")
        name = random.choice(DEPLOYMENTS)
        if verb == "scale":
            count = {"num_replicas": random.randint(1, 4)}
            self._ask(f"{_API}/deployments/{name}/scale", count)
        elif verb == "update":
            self._ask(f"{_API}/restart", {"deployment": random.choice([name, None])})
        else:
            if role == "template" and not self._victim(role, random):  # All have been killed.
                self._ask(f"{_API}/restart", {})
            victim, pid = wait_until(lambda: self._victim(role, random), 60)
            if verb == "kill":
                self._kill(victim, pid)
            else:
                # The controller's pauses outlast the silence after which it gives up a node.
                self._pause(pid, random.uniform(0.2, 4 if role == "controller" else 2))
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
            pids = {one["id"]: one["pid"] for one in status["nodes"]["head"]["templates"]}
        else:
            facts = status["proxies"]["head"] if role == "proxy" else status["controller_info"]
            pids = {role: facts["pid"]}
        own = set(self._instance.processes())
        self._seen |= own
        choices = [(name, pid) for name, pid in pids.items() if pid in own and is_alive(pid)]
        return random.choice(choices) if choices else None

    def _kill(self, victim, pid):
        self._killed.add(victim)
        if victim == "proxy":
            self._proxy_kills.append(time.monotonic())
        if timer := self._pauses.pop(pid, None):
            timer.cancel()
        _signal(pid, signal.SIGKILL)

    def _pause(self, pid, seconds):
        if not self._is_paused(pid):
            _signal(pid, signal.SIGSTOP)
            self._pauses[pid] = threading.Timer(seconds, _signal, (pid, signal.SIGCONT))
            self._pauses[pid].start()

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
        if request.status == 502:
            return bool(self._killed & set(re.findall(r"(?:Model|Front)-\d+", request.text)))
        is_cut = request.status in ("RemoteDisconnected", "ConnectionResetError", "BrokenPipeError")
        kills = self._proxy_kills
        return is_cut and any(request.began - _DEATH_S < at < request.ended for at in kills)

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
        templates = self._instance.status()["nodes"]["head"]["templates"]
        return len(set(self._instance.processes()) - {template["pid"] for template in templates})

    def _audit_remains(self):
        instance, faults = self._instance, self._report.faults
        try:
            wait_until(self._is_at_rest, 60)
        except AssertionError:
            faults.append(f"it did not come to rest: {json.dumps(instance.app())}")
        replicas = [pid for name in DEPLOYMENTS for pid in instance.pids(name)]
        self._seen.update(instance.processes())
        # The launcher, the worker, the fork server, the controller and the proxy.
        try:
            wait_until(lambda: self._count_other_processes() == len(replicas) + 5, 10)
        except AssertionError:
            faults.append(f"{self._count_other_processes()} processes run {len(replicas)} replicas")
        folder = Path(json.loads((instance.home / "instance.json").read_text())["socket"]).parent
        sockets = {path.name for path in folder.iterdir() if path.is_socket()}
        if extra := sockets - {"controller", *map(str, replicas)}:
            faults.append(f"sockets of processes that have gone: {extra}")
        if instance.get(headers={"x-request-id": "0"}).status != 200:
            faults.append("it does not answer")

        instance.launcher.terminate()
        if code := instance.launcher.wait(60):
            faults.append(f"it ended with code {code}")
        if "Traceback" in (output := instance.launcher.output()):
            faults.append(f"a process raised: {output[output.index('Traceback') :][:3000]}")
        try:
            wait_until(lambda: not any(map(is_alive, self._seen)) and not folder.exists(), 10)
        except AssertionError:
            faults.append(f"left behind: {[*filter(is_alive, self._seen)]} or {folder}")


def _signal(pid, number):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)
