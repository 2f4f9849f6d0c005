"""A `runtime_env` in real processes, compared with plain Python where that has an equivalent."""

import json
import os
import subprocess
import sys
import zipfile

import pytest

from tests.support.harness import Instance, wait_until

SECRET = "node-secret-8f3a"
NODE = {
    "API_KEY": SECRET,
    "ONLY_ON_HEAD": "1",
    "TINY_VERSION": "1.0",
    "OMP_NUM_THREADS": "7",
    "CUDA_VISIBLE_DEVICES": "3",
}

OBSERVES = """
import ctypes, json, subprocess, sys
import early

def observe():
    return {
        "at_start": early.SEEN,
        "in_child": subprocess.check_output([sys.executable, "-m", "early"], text=True),
        "hash": hash("text"),
        "zone": time.strftime("%Z"),
        "library": ctypes.CDLL("libown.so") is not None,
        "tool": subprocess.check_output(["own-tool"], text=True),
        "pwd_is_cwd": os.path.samefile(os.environ["PWD"], "."),
    }

AT_IMPORT = observe()

@serve.deployment
def show():
    return AT_IMPORT

app = show.bind()

if __name__ == "__main__":
    print(json.dumps(AT_IMPORT))
"""

RUNS_COMMANDS = """
import subprocess, sys

def output(*command):
    return subprocess.check_output(command, text=True).strip()

@serve.deployment
def run():
    return {
        "python": output("python", "-c", "import tiny; print(tiny.VERSION)"),
        "own_script": output("tiny"),
        "pip": output("pip", "show", "tiny").splitlines()[1],
        "is_active": os.environ["VIRTUAL_ENV"] == sys.prefix,
    }

app = run.bind()
"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """Its node starts in another folder than the applications do."""
    with Instance(tmp_path_factory.mktemp("shared")) as made:
        app_folder = made.folder
        made.folder = made.folder.parent / "elsewhere"
        made.folder.mkdir()
        made.start("--resources", '{"GPU": 2, "CPU": 4}', env=NODE)
        made.folder = app_folder
        yield made


def build_wheel(folder):
    folder.mkdir(parents=True, exist_ok=True)
    files = {
        "METADATA": "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "entry_points.txt": "[console_scripts]\ntiny = tiny:main\n",
        "RECORD": "",
    }
    with zipfile.ZipFile(folder / "tiny-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "VERSION = '1.0'\ndef main(): print('script', VERSION)\n")
        for name, text in files.items():
            wheel.writestr(f"tiny-1.0.dist-info/{name}", text)


def stored_or_shown(instance):
    files = [path for path in instance.home.rglob("*") if path.is_file()]
    commands = [["status", "--json"], ["config"], ["events"]]
    shown = "".join(instance.cli(*command).stdout for command in commands)
    return shown.encode() + b"".join(path.read_bytes() for path in files)


@pytest.mark.skipif(sys.platform != "linux", reason="It uses LD_LIBRARY_PATH.")
@pytest.mark.parametrize("has_working_dir", [False, True])
def test_a_process_starts_as_plain_python_does_in_the_applications_folder(
    shared, app, has_working_dir
):
    import uvloop.loop  # Any shared library will do.

    app.write(OBSERVES)
    shared.write("lib/early.py", "import sys\nSEEN = 'sitecustomize' in sys.modules\nprint(SEEN)")
    shared.write("lib/sitecustomize.py", "open('lib/early.py').close()")
    shared.write("bin/own-tool", "#!/bin/sh\necho $GREETING").chmod(0o755)
    with open(uvloop.loop.__file__, "rb") as library:
        (shared.folder / "lib/libown.so").write_bytes(library.read())
    env_vars = {
        "PYTHONPATH": "lib",
        "LD_LIBRARY_PATH": "lib",
        "PYTHONHASHSEED": "5",
        "TZ": "XYZ-3",
        "GREETING": "$2b$12$HOME$$",
    }
    plain = subprocess.check_output(
        [sys.executable, f"{app.name}.py"],
        cwd=shared.folder,
        env=os.environ | env_vars | {"PATH": f"{os.environ['PATH']}:bin", "PWD": shared.folder},
    )

    runtime_env = {"env_vars": env_vars | {"PATH": "${PATH}:bin"}}
    if has_working_dir:
        runtime_env["working_dir"] = "."
    app.deploy_file(runtime_env=runtime_env)
    assert json.loads(app.answer()) == json.loads(plain.splitlines()[-1])


def test_a_placeholder_is_expanded_for_the_process_alone_and_an_unset_one_fails(shared, app):
    app.write_model("v1", methods="def __call__(self):\n    return os.environ['KEY']")
    app.deploy_file(runtime_env={"env_vars": {"KEY": "${API_KEY} $${API_KEY}"}})
    assert app.answer() == SECRET + " ${API_KEY}"

    said = app.deploy_file(runtime_env={"env_vars": {"KEY": "${API_KEY}${NO_KEY}"}}, code=1).stderr
    assert "NO_KEY is not set on the node" in said and SECRET not in said
    assert SECRET.encode() not in stored_or_shown(shared)


def test_a_name_that_only_the_replicas_node_lacks_fails_the_deploy(shared, app):
    address = f"127.0.0.1:{shared.admin_port}"
    flags = ["--address", address, "--port", 0, "--resources", '{"far": 1}']
    node = shared.spawn("worker", *flags, env={"MINISERVE_TOKEN": shared.token})
    wait_until(lambda: len(shared.status()["nodes"]) == 2)
    app.write_model("v1", ray_actor_options={"resources": {"far": 1}})
    said = app.deploy_file(runtime_env={"env_vars": {"A": "${ONLY_ON_HEAD}"}}, code=1).stderr
    assert "ONLY_ON_HEAD is not set on the node" in said
    node.terminate()
    node.wait(30)


def test_pip_gets_the_variables_and_subprocesses_get_its_environment(shared, app):
    build_wheel(shared.folder / "wheels")
    shared.write("pip.py", "raise SystemExit('not the real pip')")
    app.write(RUNS_COMMANDS)
    env_vars = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "wheels", "PATH": "/usr/bin:/bin"}

    def deploy(requirement, code):
        pip = ["# ${IN_A_COMMENT}", requirement]
        return app.deploy_file(runtime_env={"pip": pip, "env_vars": env_vars}, code=code).stderr

    deploy("tiny==${TINY_VERSION}", code=0)
    assert json.loads(app.answer()) == {
        "python": "1.0",
        "own_script": "script 1.0",
        "pip": "Version: 1.0",
        "is_active": True,
    }
    assert "NO_VERSION has no value" in deploy("tiny==${NO_VERSION}", code=1)
    assert "missing/${API_KEY}/tiny" in deploy("./missing/${API_KEY}/tiny", code=1)
    assert SECRET.encode() not in stored_or_shown(shared)


def test_the_operators_thread_count_and_devices_hold(app):
    names = "'OMP_NUM_THREADS', 'CUDA_VISIBLE_DEVICES'"
    constructor = f"record('APP-seen', [os.environ[name] for name in ({names})])"
    reserves = {"num_cpus": 1, "num_gpus": 1}
    app.deploy_model("v1", constructor=constructor, num_replicas=2, ray_actor_options=reserves)
    assert app.records("seen") == ["['7', '3']"] * 2
