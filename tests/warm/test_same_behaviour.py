"""With a template of libraries, a program does what it does in a fresh process."""

import json

import pytest

from tests.support.harness import wait_until

READS = """
LEVEL = os.environ.get("LEVEL")
os.environ["SET_BY_LIBRARY"] = "yes"
"""


def test_a_variable_that_is_set_before_an_import_reaches_it_in_every_version(app):
    app.install(READS)
    answer = "[BEFORE, APP_lib.LEVEL, os.environ['SET_BY_LIBRARY']]"
    for statement, level in [
        ("os.environ['LEVEL'] = 'a'", "a"),
        ("os.environ['LEVEL'] = 'b'.upper()", "B"),
        ("os.environ['LEVEL'] = 'c'.upper()", "C"),
        ("pass", None),
    ]:
        before = "BEFORE = [os.environ.get('LEVEL'), os.environ.get('SET_BY_LIBRARY')]"
        app.serve(f"{before}\n{statement}\nimport APP_lib", answer)
        assert app.value() == app.next_value() == [[None, None], level, "yes"]
        assert app.warm_start()["last_start"] == "libraries"


def test_a_variable_that_differs_between_replicas_keeps_the_import_in_each(app):
    app.install(READS)
    app.serve("os.environ['LEVEL'] = str(os.getpid())\nimport APP_lib", "APP_lib.LEVEL")
    for _ in range(2):
        app.replace_replica()
        pid, level = json.loads(app.answer())
        assert level == str(pid)
    assert "has another value for LEVEL" in app.warm_start()["note"]
    assert len(app.records("constructed")) == 3


def test_each_replica_has_its_own_gpu_and_thread_count_at_the_import(app):
    app.install("SEEN = os.environ.get('CUDA_VISIBLE_DEVICES'), os.environ.get('OMP_NUM_THREADS')")
    reservation = {"num_gpus": 1, "num_cpus": 0.5}
    app.serve(
        init="record('APP-seen', APP_lib.SEEN)", num_replicas=2, ray_actor_options=reservation
    )
    assert sorted(app.records("seen")) == ["('0', '1')", "('1', '1')"]


SETTINGS = """
import types
MODE = "default"
OPTIONS = {"mode": "default"}
config = types.SimpleNamespace(mode="default")
_private = "default"

def configure(mode):
    global _private
    _private = mode
"""
READER = """
import ctypes, sys, getpass, APP_first as first
getenv = ctypes.CDLL(None).getenv
getenv.restype = ctypes.c_char_p
SEEN = [first.MODE, first.OPTIONS["mode"], first.config.mode, first._private, getpass.getuser()]
SEEN += [str(getenv(b"MODE")), str(sys.modules.get("APP_optional")), os.getcwd()]
"""


@pytest.mark.parametrize(
    "change",
    [
        "APP_first.MODE = 'chosen'",
        "APP_first.OPTIONS['mode'] = 'chosen'",
        "APP_first.config.mode = 'chosen'",
        "APP_first.configure('chosen')",
        "import getpass; getpass.getuser = lambda: 'chosen'",
        "os.putenv('MODE', 'chosen')",
        "import sys; sys.modules['APP_optional'] = 'chosen'",
        "os.makedirs(HERE / 'chosen', exist_ok=True); os.chdir(HERE / 'chosen')",
    ],
)
def test_what_the_code_changes_between_two_imports_reaches_the_second(app, change):
    app.install(SETTINGS, name="first", seconds=0)
    app.install(READER)
    # The call hides the change from the prediction, so only the running fork can notice it.
    top = "import APP_first\neval(compile({!r}, '', 'exec'))\nimport APP_lib"
    app.serve(top.format(change), answer="APP_lib.SEEN")
    assert "chosen" in str(app.value())
    assert "chosen" in str(app.next_value())
    assert f"before it imports {app.name}_lib" in app.warm_start()["note"]


@pytest.mark.parametrize("place", ["top", "init"])
def test_a_library_that_a_new_version_no_longer_imports_has_no_effect(app, place):
    app.install("import json\njson.IS_PATCHED = True")
    answer = "hasattr(__import__('json'), 'IS_PATCHED')"
    app.serve(**{"top": "", place: "if True:\n    import APP_lib"}, answer=answer)
    wait_until(app.templates)
    assert app.value() is True
    app.serve(**{"top": "", place: "if False:\n    import APP_lib"}, answer=answer)
    assert app.value() is False


def test_the_users_module_wins_over_one_that_a_library_looked_for(app):
    app.install(
        "try:\n    from APP_settings import MODE\nexcept ImportError:\n    MODE = 'default'"
    )
    app.serve(answer="APP_lib.MODE")
    assert app.value() == "default"
    app.instance.write(f"{app.name}_settings.py", "MODE = 'own'")
    app.deploy()
    assert app.value() == app.next_value() == "own"


@pytest.mark.parametrize(
    ("source", "answer", "reason"),
    [
        (
            """
            import threading
            thread = threading.Thread(target=time.sleep, args=[600], name="beat", daemon=True)
            thread.start()
            """,
            "APP_lib.thread.is_alive() and os.getpid()",
            "leaves the thread 'beat'",
        ),
        (
            "import socket\nserver = socket.create_server(('127.0.0.1', 0))",
            "os.fstat(APP_lib.server.fileno()).st_ino",
            "leaves an open socket",
        ),
        (
            "import mmap\ncounter = mmap.mmap(-1, 4)",
            "counter_of_first_writer()",
            "leaves shared memory",
        ),
        (
            "import tempfile\nFOLDER = tempfile.mkdtemp(dir=os.getcwd())",
            "APP_lib.FOLDER",
            "temporary path",
        ),
        ("import uuid\nID = uuid.uuid4().hex", "APP_lib.ID", "calls urandom()"),
        ("import random\nID = random.random()", "APP_lib.ID", "calls random()"),
        ("PID = os.getpid()", "APP_lib.PID", "calls getpid()"),
    ],
    ids=["thread", "socket", "shared", "temporary", "uuid", "random", "pid"],
)
def test_a_library_with_state_of_its_process_is_imported_in_each_replica(
    app, source, answer, reason
):
    app.install(name="safe")
    app.install(source, seconds=0)
    top = """
        import APP_safe, APP_lib

        def counter_of_first_writer():
            if not any(APP_lib.counter[:]):
                APP_lib.counter[:] = os.getpid().to_bytes(4)
            return APP_lib.counter[:].hex()
    """
    app.serve(top, answer)
    first = app.value()
    safe_imports = app.imports("safe")
    assert app.next_value() not in (first, False)
    assert app.imports("safe") == safe_imports
    assert reason in app.warm_start()["note"]


def test_a_library_that_configures_logging_does_not_come_before_the_users_config(app):
    app.install("import logging\nlogging.basicConfig(format='of the library')")
    top = "import logging\nlogging.basicConfig(format='own %(message)s')\nimport APP_lib"
    app.serve(top, "logging.root.handlers[0].formatter._fmt")
    assert app.value() == app.next_value() == "own %(message)s"


GENERATORS = """
import random, numpy.random
unseeded = [random.Random(), numpy.random.default_rng(), numpy.random.RandomState()]
seeded = [random.Random(1), numpy.random.default_rng(2**100)]
"""


def test_unseeded_generators_differ_between_replicas_and_seeded_ones_do_not(app):
    app.install(GENERATORS)
    init = """
        import random, numpy.random
        generators = [random, numpy.random, *APP_lib.unseeded, *APP_lib.seeded]
        self.draws = [generator.random() for generator in generators]
    """
    app.serve(init=init, answer="self.draws")
    pairs = zip(app.value(), app.next_value(), strict=True)
    assert [first == second for first, second in pairs] == [False] * 5 + [True] * 2
    assert app.imports() == 1


def test_each_replica_reads_a_librarys_open_file_from_its_own_position(app):
    app.install("source = open(__file__, 'rb', buffering=0)")
    app.serve(init="self.start = APP_lib.source.read(6).decode()", answer="self.start")
    assert app.value() == app.next_value() == "import"
    assert app.imports() == 1


def test_a_new_replica_has_an_upgraded_library_and_its_new_data(app):
    data = app.site / f"{app.name}.txt"
    data.write_text("old")
    source = f"with open({str(data)!r}) as file:\n    DATA = file.read()\nVERSION = "
    app.install(source + "1")
    app.serve(answer="[APP_lib.VERSION, APP_lib.DATA]")
    app.install(source + "22")
    assert app.next_value() == [22, "old"]
    data.write_text("new")
    assert app.next_value() == [22, "new"]


@pytest.mark.parametrize("mode", ["libraries", "model"])
def test_a_restart_imports_and_constructs_anew(app, mode):
    app.install("FLAGS = sorted(name for name in os.listdir() if name.startswith('APP.flag'))")
    init = "self.weights = (HERE / 'APP.weights').read_text()"
    app.instance.write(f"{app.name}.weights", "old")
    app.serve(init=init, answer="[self.weights, len(APP_lib.FLAGS)]", warm_start=mode)
    app.instance.write(f"{app.name}.weights", "new")
    app.instance.write(f"{app.name}.flag", "")
    app.instance.cli("restart", app.name)
    assert app.value() == ["new", 1]


def test_a_method_named_after_fork_is_a_hook_only_if_warm_start_is_set(app):
    methods = "def after_fork(self):\n    record('APP-hook')"
    app.serve(top="", methods=methods)
    assert app.records("hook") == []
    app.serve(top="", methods=methods, warm_start="off")
    assert app.records("hook") == [""]
