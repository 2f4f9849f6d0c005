"""The classes and functions of a script that calls `serve.run` work as in the script itself."""

import json
import subprocess

import pytest

from tests.app.imports import projects
from tests.app.test_runtime_env import OFFLINE, build_wheel

DEFINITIONS = """
    import concurrent.futures, dataclasses, json, multiprocessing, pickle, threading

    LOCK = threading.Lock()
    offset = 0

    @dataclasses.dataclass
    class Result:
        number: int

    class OnlyInThePickle:
        def describe(self):
            return [isinstance(self.result, Result), self.result.number + offset]

    def cannot_be_pickled():
        return LOCK

    def set_offset(value):
        global offset
        offset = value

    def square(number):
        return Result(number * number + offset)

    @serve.deployment
    class Model:
        def __init__(self):
            set_offset(1000)

        def in_pool(self, method):
            context = multiprocessing.get_context(method)
            with concurrent.futures.ProcessPoolExecutor(1, context, set_offset, [100]) as pool:
                result = pool.submit(square, 3).result()
            return [isinstance(result, Result), result.number]

        def load(self, data):
            return pickle.loads(data).describe()

    def saved():
        model = OnlyInThePickle()
        model.result = Result(7)
        return pickle.dumps(model)
"""
RUN = """
    record("APP-top-level")
    handle = serve.run(Model.bind(), name="APP", route_prefix=None)
    results = [handle.in_pool.remote(one).result() for one in ("fork", "spawn", "forkserver")]
    print(json.dumps([*results, handle.load.remote(saved()).result()]))
"""
EXPECTED = [[True, 109]] * 3 + [[True, 1007]]


def test_pools_and_saved_pickles_find_a_scripts_definitions_without_running_it(app):
    ended = app.instance.script((DEFINITIONS + RUN).replace("APP", app.name))
    assert json.loads(ended.stdout) == EXPECTED
    assert len(app.instance.records(f"{app.name}-top-level")) == 1


def test_a_script_imports_a_module_that_calls_serve_run(app):
    app.write(DEFINITIONS + RUN)
    again = f"serve.run({app.name}.Model.bind(), name='{app.name}', route_prefix=None)"
    ended = app.instance.script(f"import {app.name}; {again}")
    assert json.loads(ended.stdout) == EXPECTED
    assert len(app.instance.records(f"{app.name}-top-level")) == 1


def test_a_script_imports_a_package_that_calls_serve_run(app):
    app.instance.write(f"{app.name}/words.py", "def word(): return 'packaged'")
    source = f"""
        from .words import word

        @serve.deployment
        def answer():
            return word()

        serve.start()
        serve.run(answer.bind(), name="{app.name}", route_prefix="/{app.name}")
    """
    app.instance.write(f"{app.name}/__init__.py", source)
    app.instance.script(f"import {app.name}")
    assert app.answer() == "packaged"
    assert app.outcomes() == ["succeeded"]


def test_an_importable_class_restarts_only_for_the_code_that_it_imports(app, tmp_path):
    app.write(
        """
        @serve.deployment
        class Model:
            def __call__(self):
                import imported_by_model
                return imported_by_model.WORD
        """
    )
    files = {"imported_by_model.py": "WORD = 'one'", "imported_by_script.py": "WORD = 'one'"}
    projects.write_files(tmp_path, files)
    script = f"""
        import sys
        sys.path.append({str(tmp_path)!r})
        import imported_by_script, {app.name}
        serve.run({app.name}.Model.bind(), name="{app.name}", route_prefix="/{app.name}")
    """

    def version_after_editing(name):
        (tmp_path / name).write_text("WORD = 'two'")
        app.instance.script(script)
        return app.status()["version"]

    first = version_after_editing("unused.py")
    assert version_after_editing("imported_by_script.py") == first
    assert version_after_editing("imported_by_model.py") != first
    (tmp_path / "imported_by_model.py").unlink()
    assert app.answer() == "two"


@pytest.mark.parametrize("place", ["site-packages", "PYTHONPATH"])
def test_a_pinned_package_wins_over_the_version_that_the_script_has(app, tmp_path, place):
    python, folder = projects.make_python(tmp_path / "environment")
    env = dict(app.instance.env)
    if place == "PYTHONPATH":
        folder = tmp_path / "target"
        env["PYTHONPATH"] = str(folder)
    installed = {"tiny.py": "VERSION = '1.0'", "tiny-1.0.dist-info/RECORD": "tiny.py,,"}
    projects.write_files(folder, installed | {"only_here.py": ""})
    build_wheel(app.instance.folder / "wheels", "2.0")
    pip = [*OFFLINE, "tiny==2.0"]
    script = app.instance.write(
        f"{app.name}.py",
        f"""
        import tiny

        @serve.deployment(ray_actor_options={{"runtime_env": {{"pip": {pip!r}}}}})
        def version():
            import only_here, subprocess, sys
            code = "import tiny; print(tiny.VERSION)"
            in_child = subprocess.check_output([sys.executable, "-c", code], text=True)
            return f"{{tiny.VERSION}} {{in_child}}"

        handle = serve.run(version.bind(), name="{app.name}", route_prefix=None)
        print(tiny.VERSION, handle.remote().result())
        """,
    )
    printed = subprocess.check_output([python, script], env=env, text=True, timeout=100)
    assert printed.split() == ["1.0", "2.0", "2.0"]
