"""`warm_start="model"`: the constructor runs once, or the status says why it cannot."""

import os
import signal
import textwrap

import pytest

from tests.support.harness import is_alive, wait_until

MODEL = {"top": "", "warm_start": "model"}


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_the_constructor_runs_once_and_each_replica_has_its_own_copy(app, kind):
    methods = f"""
        {kind} after_fork(self):
            self.steps.append("after_fork")
            record("APP-replicas", self.context.replica_tag)

        def reconfigure(self, config):
            self.steps.append(config)

        def __del__(self):
            record("APP-deleted")
    """
    init = "self.steps = ['init']\nself.context = serve.get_replica_context()"
    app.serve(
        init=init, methods=methods, answer="self.steps", num_replicas=3, user_config="a", **MODEL
    )
    assert app.value() == ["init", "after_fork", "a"]
    assert len(app.records("constructed")) == 1
    assert sorted(app.records("replicas")) == sorted(one["replica_id"] for one in app.replicas())
    assert (app.warm_start()["last_start"], app.warm_start()["note"]) == ("model", "")
    app.instance.cli("delete", app.name, "-y")
    assert len(app.records("deleted")) == 3


def test_handles_threads_and_batches_that_the_constructor_used_work_in_each_replica(app):
    app.write("""
        @serve.deployment
        def double(number):
            return 2 * number

        @serve.deployment(warm_start="model", rollback_window_s=0)
        class Model:
            async def __init__(self, double):
                record("APP-constructed")
                self.double = double
                self.lock = asyncio.Lock()
                self.first = await self.run(1)
                self.second = await asyncio.to_thread(lambda: double.remote(2).result())
                self.cache = {"model": await self.load("a")}
                self.log = open(HERE / "APP-log.record", "a")
                self.log.write("buffered\\n")

            @serve.batch
            async def run(self, numbers):
                async with self.lock:
                    return [await self.double.remote(number) for number in numbers]

            @serve.multiplexed
            async def load(self, name):
                return name.upper()

            async def __call__(self):
                return [0, [self.first, self.second, await self.run(3), await self.load("b")]]

        app = Model.bind(double.bind())
    """)
    app.deploy()
    assert app.value() == app.next_value() == [2, 4, 6, "B"]
    assert app.warm_start()["note"] == ""
    app.instance.cli("delete", app.name, "-y")
    assert (app.records("constructed"), app.records("log")) == ([""], ["buffered"])


def test_a_fastapi_app_runs_its_lifespan_in_each_replica(app):
    app.write("""
        import contextlib
        from fastapi import FastAPI

        @contextlib.asynccontextmanager
        async def lifespan(api):
            record("APP-lifespan", os.getpid())
            yield

        api = FastAPI(lifespan=lifespan)

        @serve.deployment(warm_start="model", num_replicas=2)
        @serve.ingress(api)
        class Model:
            def __init__(self):
                self.name = "shared"

            @api.get("/")
            def name_it(self):
                return self.name

        app = Model.bind()
    """)
    app.deploy()
    assert app.instance.get(f"/{app.name}/").json() == "shared"
    assert sorted(map(int, app.records("lifespan"))) == sorted(app.pids())
    assert app.warm_start()["last_start"] == "model"


@pytest.mark.parametrize(
    ("seeds", "are_equal"), [("", False), ("random.seed(1); numpy.random.seed(1)", True)]
)
def test_replicas_draw_alike_only_from_a_seed_that_the_code_chose(app, seeds, are_equal):
    init = f"import random, numpy.random\n{seeds}\nself.modules = random, numpy.random"
    methods = "def after_fork(self):\n    self.draws = [module.random() for module in self.modules]"
    app.serve(init=init, methods=methods, answer="self.draws", **MODEL)
    pairs = zip(app.value(), app.next_value(), strict=True)
    assert [first == second for first, second in pairs] == [are_equal] * 2
    assert len(app.records("constructed")) == 1


FAKE_CUDA = """
import sys, types
sys.modules["torch.cuda"] = types.SimpleNamespace(is_initialized=lambda: True)
"""
HAZARDS = {
    "the thread 'poller'": """
        threading.Thread(target=time.sleep, args=[600], name="poller", daemon=True).start()
    """,
    "a native thread": """
        libc = ctypes.CDLL(None)
        libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None)
    """,
    "an open socket to 127.0.0.1": """
        self.server = socket.create_server(("127.0.0.1", 0))
        self.client = socket.create_connection(self.server.getsockname())
    """,
    "a child process": "self.helper = subprocess.Popen(['sleep', '600'])",
    "open for writing": """
        self.db = sqlite3.connect(HERE / "APP.db")
        self.db.execute("create table if not exists t (a)")
    """,
    "the temporary path": "self.scratch = tempfile.TemporaryDirectory()",
    "the task sleep": "self.task = asyncio.create_task(asyncio.sleep(600))",
    "a timer": "asyncio.get_running_loop().call_later(600, self.__call__)",
    "bound to the event loop": "self.loop = asyncio.get_running_loop()",
    "CUDA initialised": FAKE_CUDA,
}


@pytest.mark.parametrize("hazard", HAZARDS)
def test_what_a_fork_would_break_is_named_and_each_replica_constructs_itself(app, hazard):
    top = "import ctypes, socket, sqlite3, subprocess, tempfile, threading"
    init = f"{textwrap.dedent(HAZARDS[hazard])}\nself.pid = os.getpid()"
    methods = "def after_fork(self):\n    self.has_run_hook = True"
    answer = "self.pid == os.getpid() and self.has_run_hook"
    app.serve(top, answer, init, methods, warm_start="model")
    assert app.value() is app.next_value() is True
    note = app.warm_start()["note"]
    assert hazard in note
    assert "after_fork" in note
    assert any(note == event["message"] for event in app.instance.events())
    assert (len(app.records("constructed")), app.templates("model")) == (3, [])


def test_the_threads_of_a_first_download_do_not_cost_the_template(app):
    init = """
        import sys, threading
        if not is_open("APP-downloaded"):
            (HERE / "APP-downloaded.gate").touch()
            sys.modules["hf_xet"] = threading
            threading.Thread(target=time.sleep, args=[600], daemon=True).start()
    """
    app.serve(init=init, **MODEL)
    assert (app.warm_start()["last_start"], len(app.records("constructed"))) == ("model", 2)


@pytest.mark.parametrize(
    ("where", "text"),
    [
        ({"init": "raise LookupError('no weights')"}, "LookupError: no weights"),
        ({"init": "os.kill(os.getpid(), 9)"}, "killed by signal 9"),
        ({"methods": "def after_fork(self):\n    raise OSError('no GPU')"}, "OSError: no GPU"),
    ],
)
def test_a_failure_in_the_template_or_the_hook_rolls_the_deploy_back(app, where, text):
    app.serve(answer="'good'", **MODEL)
    assert text in app.serve(code=1, max_constructor_retry_count=1, **where, **MODEL).stderr
    assert app.value() == "good"


def test_a_constructor_that_hangs_ends_with_its_application(app):
    app.write_model("v1", "record('APP-pid', os.getpid())\ntime.sleep(600)", warm_start="model")
    app.deploy("--no-wait")
    (pid,) = wait_until(lambda: app.records("pid"))
    app.instance.cli("delete", app.name, "-y")
    wait_until(lambda: not is_alive(int(pid)))


def test_a_new_version_replaces_the_template_and_a_dead_one_is_built_again(app):
    app.serve(answer="1", **MODEL)
    (first,) = wait_until(app.templates)
    app.serve(answer="2", **MODEL)
    wait_until(lambda: not is_alive(first["pid"]))
    (second,) = wait_until(lambda: len(app.templates()) == 1 and app.templates())
    os.kill(second["pid"], signal.SIGKILL)
    assert app.value() == app.next_value() == 2
    assert len(app.records("constructed")) == 3
