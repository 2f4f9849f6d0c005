"""Which paths are the user's own code, and which names a file imports."""

import json
import os

import pydantic
import pytest

import miniserve
from miniserve.app.snapshot import own_code
from miniserve.app.snapshot.statements import read_statements
from tests.app.imports import projects


@pytest.mark.parametrize("module", [json, os, pydantic, miniserve, own_code])
def test_libraries_and_miniserve_are_not_own_modules(module):
    assert not own_code.is_own_path(module.__file__)


def test_this_project_is_an_own_module():
    assert own_code.is_own_path(projects.__file__)


@pytest.mark.parametrize(
    ("path", "is_own"),
    [
        ("project/src/shop/main.py", True),
        ("project/.venv/src/cloned/main.py", True),
        ("project/.venv/lib/python3.9/site-packages/shop/main.py", False),
        ("other/lib/python3.9/json/decoder.py", False),
        ("target/installed/part.py", False),
        ("target/mine.py", True),
    ],
)
def test_a_path_is_own_unless_an_installer_or_a_python_put_it_there(tmp_path, path, is_own):
    files = {
        "other/lib/python3.9/os.py": "",
        "project/src/shop.egg-info/SOURCES.txt": "shop/main.py",
        "target/installed-1.dist-info/RECORD": "installed/part.py,sha256=x,1\n../../bin/tool,,\n",
    }
    projects.write_files(tmp_path, files)
    assert own_code.is_own_path(str(tmp_path / path)) == is_own


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("import a.b as c, d  # and e", {"a.b", "d"}),
        ("def f():\n\tif x: import a; import b", {"a", "b"}),
        ("from a import (\n b as c,\n d,\n)", {"a", "a.b", "a.d"}),
        ("from a \\\n import *", {"a"}),
        ("from . import a\nfrom ..b import c", set()),
        ("# import a\nimportant = 'b'", set()),
        ("run([python, '-c', 'import a'])", {"a"}),
        ("run([python, '-m', 'a.b'])", {"a.b"}),
        ("\ufeffimport é\r\nimport b\r\n", {"é", "b"}),
    ],
)
def test_import_statements_are_found_wherever_they_stand(tmp_path, text, names):
    (tmp_path / "module.py").write_bytes(text.encode())
    assert read_statements(str(tmp_path / "module.py")).names == names
