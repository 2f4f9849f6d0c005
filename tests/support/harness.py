"""Real instances for the tests, driven as a user drives them: by the command and over HTTP."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
MINISERVE = [sys.executable, "-P", "-m", "miniserve"]
FREE_PORTS = ["--port", "0", "--admin-port", "0"]

# Ahead of every module that `Instance.write` writes. Apps and tests meet in files beside it.
PRELUDE = """\
import asyncio, os, pathlib, time
import miniserve as serve

HERE = pathlib.Path(__file__).parent

def record(name, value=""):
    with open(HERE / f"{name}.record", "a") as file:
        file.write(f"{value}\\n")

def is_open(gate):
    return (HERE / f"{gate}.gate").exists()

def wait_for_gate(gate):
    while not is_open(gate):
        time.sleep(0.01)

async def gate(gate):
    while not is_open(gate):
        await asyncio.sleep(0.01)

"""


def wait_until(condition, timeout_s=30, interval_s=0.02):
    """The first true value of `condition`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            code = condition.__code__
            raise AssertionError(f"still {value!r}: {code.co_filename}:{code.co_firstlineno}")
        time.sleep(interval_s)
    return value


def stays(condition, seconds, interval_s=0.05):
    """For what must not happen, which no condition can wait for."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition()
        time.sleep(interval_s)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def is_linked(client, server):
    """Whether these two processes have a TCP connection."""
    ends = {one.laddr for one in psutil.Process(client).net_connections("tcp")}
    return any(one.raddr in ends for one in psutil.Process(server).net_connections("tcp"))


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def text(self):
        return self.body.decode()

    def json(self):
        return json.loads(self.body)


def fetch(port, path="/", method="GET", body=None, headers=None, timeout_s=60, host="127.0.0.1"):
    if not isinstance(body, bytes | str | None):
        body = json.dumps(body)
    with contextlib.closing(http.client.HTTPConnection(host, port, timeout_s)) as connection:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())


class Instance:
    """A home, a folder of apps, and every process that was started for them."""

    def __init__(self, folder):
        self.folder = folder / "apps"
        self.home = folder / "home"
        self.folder.mkdir()
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("MINISERVE_")}
        self.env["MINISERVE_HOME"] = str(self.home)
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)  # Or every process compiles the package.
        self.launcher = None
        self.port = None
        self._launched = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pids = [pid for process in self._launched for pid in family(process.pid)]
        for pid in pids:  # A test may have left one paused.
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)
        for process in self._launched:
            process.kill()
            process.wait()
        wait_until(lambda: not any(map(is_alive, pids)), 15)
        for process in self._launched:
            print(process.output())  # pytest shows it if the test has failed.

    # Files.

    def write(self, name, text):
        """A .py file gets PRELUDE first."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(PRELUDE * name.endswith(".py") + textwrap.dedent(text))
        return path

    def records(self, name):
        """What the app has passed to `record(name, ...)`."""
        path = self.folder / f"{name}.record"
        return path.read_text().splitlines() if path.exists() else []

    def open_gate(self, gate):
        (self.folder / f"{gate}.gate").touch()

    def close_gate(self, gate):
        (self.folder / f"{gate}.gate").unlink()

    # Commands.

    def cli(self, *arguments, code=0, env=None, timeout_s=90):
        """Run a command to its end. `code=None` accepts any exit code."""
        return self._finish([*MINISERVE, *map(str, arguments)], code, env, timeout_s)

    def script(self, text, code=0, env=None, timeout_s=90):
        """Run a Python script, with PRELUDE, to its end."""
        path = self.write(".scripts/main.py", "HERE = HERE.parent\n" + textwrap.dedent(text))
        env = {"PYTHONPATH": str(self.folder), **(env or {})}
        return self._finish([sys.executable, str(path)], code, env, timeout_s)

    def _finish(self, command, code, env, timeout_s):
        ended = subprocess.run(
            command,
            cwd=self.folder,
            env=self.env | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout_s,
        )
        assert code in (None, ended.returncode), f"{ended.returncode}\n{ended.stdout}{ended.stderr}"
        return ended

    def spawn(self, *arguments, env=None, program=MINISERVE, **popen):
        """Start a command in the background. The result's `output()` is what it has printed."""
        log = self.folder.parent / f"output-{len(self._launched)}.txt"
        with log.open("w") as file:
            process = subprocess.Popen(
                [*program, *map(str, arguments)],
                cwd=self.folder,
                env=self.env | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                **popen,
            )
        process.output = log.read_text
        self._launched.append(process)
        return process

    def start(self, *arguments, **how):
        return self._come_up(self.spawn("start", *FREE_PORTS, *arguments, **how))

    def run(self, target, *arguments, **how):
        return self._come_up(self.spawn("run", target, *FREE_PORTS, *arguments, **how))

    def serve(self, source, *arguments, **how):
        """Write main.py, which binds `app`, and `miniserve run` it."""
        self.write("main.py", source)
        return self.run("main:app", *arguments, **how)

    def deploy(self, source, *arguments, module="main", code=0):
        """Write the module, which binds `app`, and `miniserve deploy` it."""
        self.write(f"{module}.py", source)
        return self.cli("deploy", f"{module}:app", *arguments, code=code)

    def _come_up(self, launcher):
        self.launcher = launcher
        wait_until(lambda: "The admin API" in launcher.output() or launcher.poll() is not None, 90)
        assert launcher.poll() is None, launcher.output()
        self.port = self.status()["http_options"]["port"]
        return self

    # Asking it.

    @property
    def token(self):
        return (self.home / "token").read_text()

    @property
    def admin_port(self):
        return json.loads((self.home / "instance.json").read_text())["port"]

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def admin(self, path, method="GET", body=None):
        return fetch(self.admin_port, path, method, body, {"authorization": f"Bearer {self.token}"})

    def _read_admin(self, path):
        def ask():
            with contextlib.suppress(ConnectionError):  # The controller is being restarted.
                return self.admin(path)

        return wait_until(ask).json()

    def status(self):
        return self._read_admin("/api/serve/applications/")

    def app(self, name="default"):
        return self.status()["applications"][name]

    def deployment(self, name=None, app="default"):
        """By default, the ingress."""
        found = self.app(app)
        return found["deployments"][name or found["ingress"]]

    def replicas(self, name=None, app="default", state="RUNNING"):
        """Oldest first. `state=None` gives all."""
        return [
            one for one in self.deployment(name, app)["replicas"] if state in (None, one["state"])
        ]

    def pids(self, name=None, app="default"):
        return [replica["pid"] for replica in self.replicas(name, app)]

    def events(self):
        return self._read_admin("/api/serve/events?limit=1000")

    def get(self, path="/", **how):
        return fetch(self.port, path, **how)

    def post(self, path="/", body=None, **how):
        return fetch(self.port, path, "POST", body, **how)

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=60)

    def processes(self):
        return family(self.launcher.pid)

    def traffic(self, clients=4, path="/", pause_s=0.0, timeout_s=60):
        return Traffic(self.port, clients, path, pause_s, timeout_s)


def family(pid):
    """The process and all its descendants."""
    try:
        return [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
    except psutil.NoSuchProcess:
        return []


@dataclass
class Outcome:
    request_id: str
    status: int | str
    """Or the name of the error, if no response came."""
    text: str
    seconds: float


class Traffic:
    """Clients that each send one request after another, with unique ids, during a `with` block."""

    MAX_REQUESTS_A_CLIENT = 100_000

    def __init__(self, port, clients=4, path="/", pause_s=0.0, timeout_s=60):
        self.outcomes = []
        self._timeout_s = timeout_s
        self._stop = threading.Event()
        self._threads = [
            threading.Thread(target=self._send, args=(port, path, pause_s)) for _ in range(clients)
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *exception):
        self._stop.set()
        for thread in self._threads:
            thread.join()

    @property
    def failures(self):
        assert self.outcomes, "no request has ended"
        return [outcome for outcome in self.outcomes if outcome.status != 200]

    def wait_for_more(self, count=10):
        wanted = len(self.outcomes) + count
        wait_until(lambda: len(self.outcomes) >= wanted)

    def _send(self, port, path, pause_s):
        connection = http.client.HTTPConnection("127.0.0.1", port, self._timeout_s)
        with contextlib.closing(connection):
            for _ in range(self.MAX_REQUESTS_A_CLIENT):
                request_id, began = uuid.uuid4().hex, time.monotonic()
                try:
                    connection.request("GET", path, headers={"x-request-id": request_id})
                    response = connection.getresponse()
                    status, text = response.status, response.read().decode()
                except (OSError, http.client.HTTPException) as error:
                    status, text = type(error).__name__, str(error)
                    connection.close()
                    self._stop.wait(0.01)
                self.outcomes.append(Outcome(request_id, status, text, time.monotonic() - began))
                if self._stop.wait(pause_s):
                    return
