"""miniserve as a user gets it: installed into a fresh environment, away from the checkout."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.harness import ROOT, fetch

PYTHONS = os.environ.get("MINISERVE_TEST_PYTHONS", "").split()


def sh(*command):
    ended = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


@pytest.mark.skipif(not PYTHONS, reason="installs packages: list Pythons in MINISERVE_TEST_PYTHONS")
@pytest.mark.timeout(900)
@pytest.mark.parametrize("python", PYTHONS or [None])
def test_a_wheel_and_a_git_url_each_serve_an_app_and_the_dashboard(instance, tmp_path, python):
    venv = tmp_path / "venv"
    sh(python, "-m", "venv", venv)
    pip = venv / "bin/pip"
    sh(pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("miniserve-*.whl")
    instance.write("main.py", "app = serve.deployment(lambda: serve.__file__, name='A').bind()")
    for source in (wheel, f"git+file://{ROOT}"):
        sh(pip, "install", source)
        instance.run("main:app", program=[venv / "bin/miniserve"])
        assert instance.get().text.startswith(str(venv))
        assert "<title>miniserve" in fetch(instance.admin_port).text
        instance.launcher.terminate()
        assert instance.launcher.wait(30) == 0
        sh(pip, "uninstall", "--yes", "miniserve")


@pytest.mark.skipif(not PYTHONS, reason="asks the package index: set MINISERVE_TEST_PYTHONS")
@pytest.mark.timeout(900)
def test_the_examples_extra_installs_beside_the_current_transformers():
    def transformers_version(*others):
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--ignore-installed"]
        report = json.loads(sh(*pip, "--dry-run", "--report", "-", "transformers", *others))
        packages = [entry["metadata"] for entry in report["install"]]
        return {package["name"]: package["version"] for package in packages}["transformers"]

    assert transformers_version(f"{ROOT}[examples]") == transformers_version()


def test_importing_the_package_or_its_command_loads_no_heavy_library():
    code = "import sys, miniserve.cli.run; print(*sys.modules)"
    loaded = set(sh(sys.executable, "-c", code).split())
    heavy = {"pydantic", "starlette.requests", "anyio", "uvloop", "aiohttp", "numpy", "matplotlib"}
    assert not loaded & heavy


@pytest.mark.parametrize("imports", ["starlette, miniserve", "miniserve, starlette"])
def test_starlettes_modules_are_there_after_a_bare_import(imports):
    names = "starlette.requests.Request, starlette.responses.JSONResponse, starlette.types.Scope"
    code = f"import {imports}; {names}; print(hasattr(starlette, 'absent'))"
    assert sh(sys.executable, "-c", code).strip() == "False"


def test_the_import_line_is_all_that_a_ray_program_changes():
    code = "from miniserve import serve; import miniserve; print(serve is miniserve)"
    assert sh(sys.executable, "-c", code).strip() == "True"
