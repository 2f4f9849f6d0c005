"""A replica cleans up as the same program does under plain Python, however it is stopped."""

import gzip
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.harness import is_alive, wait_until

RESOURCES = """
import atexit, ctypes, gzip, multiprocessing, tempfile, threading, weakref, zipfile
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.shared_memory import SharedMemory

class Part:
    def __init__(self, on_end):
        self.on_end = on_end

    def __del__(self):
        self.on_end()

async def hold_resources(self, name):
    folder = HERE / name
    folder.mkdir()

    def mark(what):
        with open(folder / "marks", "a") as file:
            file.write(what + "\\n")

    async def background():
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            mark("task")

    async def generator():
        try:
            yield
        finally:
            mark("generator")

    def finish_late():
        threading.main_thread().join()
        mark("thread")

    async def own_loop():
        mark("atexit with a loop")

    self.mark = mark
    self.task = asyncio.create_task(background())
    await asyncio.sleep(0)
    self.generator = generator()
    await anext(self.generator)
    threading.Thread(target=finish_late).start()
    atexit.register(lambda: asyncio.run(own_loop()))
    weakref.finalize(self, mark, "finalize")
    self.part = Part((folder / "part").touch)
    self.text = open(folder / "text", "w")
    self.text.write("buffered")
    self.gzip = gzip.open(folder / "gzip", "wb")
    self.gzip.write(b"compressed")
    self.zip = zipfile.ZipFile(folder / "zip", "w")
    self.zip.writestr("member", "archived")
    libc = ctypes.CDLL(None)
    libc.fopen.restype = ctypes.c_void_p
    libc.fputs(b"from C", ctypes.c_void_p(libc.fopen(bytes(folder / "stdio"), b"w")))
    self.directory = tempfile.TemporaryDirectory(dir=folder)
    self.file = tempfile.NamedTemporaryFile(dir=folder)
    self.memory = SharedMemory(create=True, size=16)
    record(name, self.memory.name)
"""
PLAIN = """
from resources import hold_resources

class Model:
    pass

model = Model()
asyncio.run(hold_resources(model, "plain"))
del model
"""
DEPLOYED = """
from resources import hold_resources

@serve.deployment(max_constructor_retry_count=1)
class Model:
    async def __init__(self):
        await hold_resources(self, "{name}")
        {last_step}

    def __del__(self):
        record("{name}-del")

app = Model.bind()
"""


def outcome(instance, name):
    """What a program has left behind."""
    folder = instance.folder / name
    (memory,) = instance.records(name)
    wait_until(lambda: not Path("/dev/shm", memory).exists(), 10)
    return {
        "files": sorted(path.name for path in folder.iterdir()),
        "marks": sorted((folder / "marks").read_text().splitlines()),
        "text": (folder / "text").read_text(),
        "gzip": gzip.decompress((folder / "gzip").read_bytes()),
        "zip": zipfile.ZipFile(folder / "zip").read("member"),
        "stdio": (folder / "stdio").read_text(),
    }


@pytest.fixture(scope="module")
def under_plain_python(shared):
    shared.write("resources.py", RESOURCES)
    subprocess.run([sys.executable, shared.write("plain.py", PLAIN)], check=True, timeout=60)
    expected = outcome(shared, "plain")
    assert expected["files"] == ["gzip", "marks", "part", "stdio", "text", "zip"]
    assert len(expected["marks"]) == 5
    return expected


def deploy(instance, name, source, *flags, code=0):
    flags = ("--name", name, "--route-prefix", f"/{name}", *flags)
    return instance.deploy(source, *flags, module=f"app_{name}", code=code)


@pytest.mark.parametrize(
    ("name", "last_step"),
    [("ready", "pass"), ("awaiting", "await gate('never')"), ("blocking", "time.sleep(600)")],
)
def test_a_deleted_replica_cleans_up_as_python_does(shared, under_plain_python, name, last_step):
    deploy(shared, name, DEPLOYED.format(name=name, last_step=last_step), "--no-wait")
    wait_until(lambda: shared.records(name))
    if name == "ready":
        wait_until(lambda: shared.pids(app=name))
    shared.cli("delete", name, "-y")
    assert outcome(shared, name) == under_plain_python
    assert shared.records(f"{name}-del") == [""]
    assert "Traceback" not in shared.cli("logs", "--app", name).stdout


def test_a_replica_whose_constructor_raises_cleans_up_too(shared, under_plain_python):
    source = DEPLOYED.format(name="raising", last_step="raise LookupError('no weights')")
    assert "LookupError: no weights" in deploy(shared, "raising", source, code=1).stderr
    assert outcome(shared, "raising") == under_plain_python


def test_an_import_that_is_interrupted_runs_its_hooks(shared):
    source = """
        import atexit, contextlib

        with contextlib.suppress(serve.exceptions.MiniserveError):
            serve.get_replica_context()
            atexit.register(record, "import-hook")
            record("importing")
            time.sleep(600)

        app = serve.deployment(lambda request: None).options(name="Model").bind()
        """
    deploy(shared, "importing", source, "--no-wait")
    wait_until(lambda: shared.records("importing"))
    shared.cli("delete", "importing", "-y")
    assert shared.records("import-hook") == [""]


def test_a_temporary_directory_that_the_import_makes_is_removed_by_every_process(shared):
    source = """
        import tempfile

        scratch = tempfile.TemporaryDirectory()
        record("scratch", scratch.name)

        app = serve.deployment(lambda request: None).options(name="Model").bind()
        """
    deploy(shared, "scratch", source)
    shared.cli("delete", "scratch", "-y")
    of_builder, of_replica = shared.records("scratch")
    assert not Path(of_builder).exists()
    assert not Path(of_replica).exists()


def test_work_that_never_ends_does_not_keep_the_hooks_from_running(shared):
    source = """
        import atexit, subprocess, threading

        @serve.deployment(graceful_shutdown_timeout_s=3)
        class Model:
            async def __init__(self):
                self.file = open(HERE / "held.txt", "w")
                self.file.write("buffered")
                atexit.register(record, "stubborn-hook")
                threading.Thread(target=self.spin, name="poller").start()
                self.task = asyncio.create_task(self.ignore_cancellation())
                self.work = asyncio.create_task(asyncio.to_thread(self.spin))
                child = subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 600"])
                record("stubborn-child", child.pid)

            def spin(self):
                wait_for_gate("never")

            async def ignore_cancellation(self):
                while True:
                    try:
                        await asyncio.sleep(600)
                    except asyncio.CancelledError:
                        pass

        app = Model.bind()
        """
    deploy(shared, "stubborn", source)
    shared.cli("delete", "stubborn", "-y")
    assert shared.records("stubborn-hook") == [""]
    assert (shared.folder / "held.txt").read_text() == "buffered"
    assert "have not ended: asyncio_0, poller" in shared.cli("logs", "--app", "stubborn").stdout
    wait_until(lambda: not is_alive(int(shared.records("stubborn-child")[0])))


def test_a_constructor_that_ignores_its_interruption_is_killed(shared):
    source = """
        import signal

        @serve.deployment(graceful_shutdown_timeout_s=600)
        class Model:
            def __init__(self):
                signal.signal(signal.SIGINT, signal.SIG_IGN)
                record("deaf", os.getpid())
                time.sleep(600)

        app = Model.bind()
        """
    deploy(shared, "deaf", source, "--no-wait")
    (pid,) = wait_until(lambda: shared.records("deaf"))
    shared.cli("delete", "deaf", "-y")
    assert not is_alive(int(pid))
