"""Applications that the released `serve.run` stored still start and behave as they did."""

import contextlib
import json
import shutil
import sqlite3
import subprocess
import sys

import pytest

from tests.released import release
from tests.released.store_fixture import FIXTURE
from tests.support.harness import Instance, wait_until

needs_same_python = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="the store holds code objects of Python 3.11"
)


@pytest.fixture(scope="module")
def restored(tmp_path_factory):
    with Instance(tmp_path_factory.mktemp("restored")) as instance:
        instance.home.mkdir()
        with contextlib.closing(sqlite3.connect(instance.home / "state.db")) as db:
            db.executescript(FIXTURE.read_text())
        yield instance.start()


def ask(instance, app, path="", **how):
    wait_until(lambda: instance.app(app)["status"] == "RUNNING")
    return instance.get(f"/{app}{path}", timeout_s=20, **how)


def test_an_importable_class_calls_its_handle_argument(restored):
    assert ask(restored, "library").text == "Hello, world"


@needs_same_python
def test_a_batched_method_takes_its_size_and_wait_from_reconfigure(restored):
    assert ask(restored, "batched").json() == [{"double": n, "batch": 3} for n in (2, 4, 6)]


@needs_same_python
def test_a_batched_generator_streams_to_each_caller(restored):
    streams = ask(restored, "batched", "?stream").json()
    assert streams == [[[0, 3]], [[0, 3], [1, 3]], [[0, 3], [1, 3], [2, 3]]]


@needs_same_python
def test_a_multiplexed_loader_evicts_the_least_recently_used_model(restored):
    for model in "abacab":
        reply = ask(restored, "multiplexed", headers={"serve_multiplexed_model_id": model}).json()
        assert reply["model"] == model.upper()
    assert reply["loads"] == ["a", "b", "c", "b"]


def stored_pickle(app):
    """The pickle of an application's ingress in the fixture."""
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.executescript(FIXTURE.read_text())
        query = "SELECT json FROM records WHERE kind = 'application' AND key = ?"
        (record,) = db.execute(query, [app]).fetchone()
        name = json.loads(record)["spec"]["deployments"][-1]["pickled"]
        (data,) = db.execute("SELECT data FROM blobs WHERE name = ?", [name]).fetchone()
    return data


def skip_unless_the_release_loads(data, released):
    """Skip if a pickle holds private objects of a library that the installed version lacks."""
    # The first two lines must succeed, so that a broken setup fails the test and does not skip it.
    program = (
        "import miniserve, pickle, sys\n"
        "print(miniserve.__file__, flush=True)\n"
        "pickle.load(sys.stdin.buffer)"
    )
    ended = subprocess.run(
        [sys.executable, "-c", program], input=data, cwd=released, capture_output=True, timeout=60
    )
    assert ended.stdout.decode().startswith(str(released)), ended.stderr
    if ended.returncode != 0:
        reason = ended.stderr.decode().splitlines()[-1]
        pytest.skip(f"the release cannot load this pickle with these libraries either: {reason}")


def assert_shop_answers(instance, app):
    assert ask(instance, app, "/total/3?discount=1").json() == {"total": 14}
    assert ask(instance, app, "/total/0").json() == {"detail": "nothing to buy"}
    assert ask(instance, app, "/total/many").status == 422


@needs_same_python
def test_a_fastapi_ingress_routes_and_validates(restored, released):
    skip_unless_the_release_loads(stored_pickle("shop"), released)
    assert_shop_answers(restored, "shop")


def test_a_fastapi_ingress_that_the_release_pickles_with_the_installed_fastapi_runs(
    restored, released
):
    for name in ("library.py", "script.py"):
        shutil.copy(release.PROGRAMS / name, restored.folder)
    program = """
        import runpy

        script = runpy.run_path("script.py")
        serve.run(script["Shop"].bind(5), name="fresh", route_prefix="/fresh")
        print(serve.__file__)
    """
    ended = restored.script(program, env=release.environment(released, restored.folder))
    assert str(released) in ended.stdout
    assert_shop_answers(restored, "fresh")


@needs_same_python
def test_a_cached_function_caches_and_a_global_counter_counts(restored):
    for hits in (0, 1):
        reply = ask(restored, "cached", "?number=6").json()
        assert reply == {"square": 36, "hits": hits, "maxsize": 7}

    def samples():
        lines = restored.admin("/metrics").text.splitlines()
        return [line for line in lines if line.startswith("example_lookups_total{")]

    wait_until(lambda: any('kind="square"' in one and one.endswith(" 2.0") for one in samples()))


@needs_same_python
def test_a_class_uses_its_own_deployment_and_imported_functions(restored):
    ask(restored, "library")
    assert ask(restored, "reflective", headers={"serve_multiplexed_model_id": "m"}).json() == {
        "name": "Reflective",
        "copy": "Copy",
        "is_deployment": True,
        "is_handle": True,
        "app": "reflective",
        "model": "m",
        "is_listed": True,
        "front": "Hello, world",
        "greeter": "Hello, you",
    }


@needs_same_python
def test_a_class_whose_attributes_are_named_like_released_modules_loads(restored):
    assert ask(restored, "namesake").json() == {"app": "namesake", "client": 1}
