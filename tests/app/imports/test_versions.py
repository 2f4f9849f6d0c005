"""What a version covers: the user's own code wherever it lies, and no library."""

import json
import shutil
import subprocess
import sys

import pytest

from miniserve.app import archive
from miniserve.config import DeploymentConfig
from miniserve.exceptions import ConfigError
from tests.app.imports import projects
from tests.support.harness import wait_until

SERVING = """
    import miniserve as serve

    @serve.deployment
    def answer():
        {body}

    app = answer.bind()
"""


def deploy(app, folder, *flags, python=None, target="main:app", env=None):
    """Deploy from `folder`, and return what the command printed."""
    command = [python or sys.executable, "-P", "-m", "miniserve", "deploy", target]
    command += ["--name", app.name, "--route-prefix", f"/{app.name}", *flags]
    env = app.instance.env | (env or {})
    ended = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=90)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout + ended.stderr


def test_an_edit_to_an_editable_install_is_a_new_version_and_one_to_a_library_is_not(app, tmp_path):
    python, site_packages = projects.make_python(tmp_path / "environment")
    files = {
        "project/src/shop/__init__.py": "",
        "project/src/shop/main.py": SERVING.format(body="from .words import WORD; return WORD")
        + "    def unused(): import installed\n",
        "project/src/shop/words.py": "WORD = 'one'",
        "project/src/unrelated.py": "WORD = 'one'",
    }
    projects.write_files(tmp_path, files)
    projects.write_files(site_packages, {"shop.pth": f"{tmp_path}/project/src", "installed.py": ""})
    how = {"folder": tmp_path / "project", "python": python, "target": "shop.main:app"}
    deploy(app, **how)

    projects.write_files(site_packages, {"installed.py": "CHANGED = True"})
    projects.write_files(tmp_path, {"project/src/unrelated.py": "WORD = 'two'"})
    assert "nothing changed" in deploy(app, **how)

    projects.edit_all(tmp_path / "project", "one", "two")
    assert "will restart answer (code)" in deploy(app, **how)
    assert app.answer() == "two"
    app.instance.cli("rollback", app.name)
    assert app.answer() == "one"


def test_code_that_a_library_generates_and_imports_makes_no_new_version(app, tmp_path):
    files = {
        "service/main.py": "    import generating" + SERVING.format(body="return generating.WORD"),
        "target/generating-1.dist-info/RECORD": "generating.py,,\n",
        "target/generating.py": """
            import os, pathlib, sys, tempfile
            folder = tempfile.mkdtemp(dir=pathlib.Path(__file__).parents[1])
            pathlib.Path(folder, "made.py").write_text(f"WORD = 'made'  # {os.getpid()}")
            sys.path.append(folder)
            from made import WORD
        """,
    }
    projects.write_files(tmp_path, files)
    how = {"folder": tmp_path / "service", "env": {"PYTHONPATH": str(tmp_path / "target")}}
    deploy(app, **how)
    assert app.answer() == "made"
    assert "nothing changed" in deploy(app, **how)


def test_a_config_that_is_sent_to_the_admin_api_covers_a_sibling_folder(app):
    sibling = app.instance.folder.parent / app.name
    projects.write_files(sibling, {"sibling_words.py": "WORD = 'one'"})
    inserting = f"    import sys; sys.path.insert(0, {str(sibling)!r})"
    app.write(inserting + SERVING.format(body="import sibling_words; return sibling_words.WORD"))
    entry = {"name": app.name, "route_prefix": f"/{app.name}", "import_path": f"{app.name}:app"}
    body = {"config": {"applications": [entry]}}
    assert app.instance.admin("/api/serve/deploy", "POST", body).status == 200
    shutil.rmtree(sibling)
    wait_until(lambda: app.status()["status"] == "RUNNING")
    assert app.answer() == "one"


def test_a_working_dir_keeps_its_links_and_its_version_in_another_checkout(app, tmp_path):
    body = "import shop; return open('models/latest/weights').read() + shop.WORD"
    python, site_packages = projects.make_python(tmp_path / "environment")

    def deploy_checkout(name, word):
        files = {
            ".git": f"gitdir: /repository/.git/worktrees/{name}",
            "main.py": SERVING.format(body=body),
            "src/shop.py": f"WORD = {word!r}",
            "models/v2/weights": "42 ",
            "models/latest": "->v2",
        }
        projects.write_files(tmp_path / name, files)
        projects.write_files(site_packages, {"shop.pth": f"{tmp_path / name}/src"})
        said = deploy(app, tmp_path / name, "--working-dir", ".", python=python)
        shutil.rmtree(tmp_path / name)
        return said

    deploy_checkout("first", "one")
    assert app.answer() == "42 one"
    assert "nothing changed" in deploy_checkout("second", "one")
    deploy_checkout("third", "two")
    assert app.answer() == "42 two"


def test_excludes_follow_gitignore_rules_and_ignore_files_are_not_read(app, tmp_path):
    body = "import glob; return ' '.join(sorted(glob.glob('**/*.*', recursive=True)))"
    kept = ["deep/top.txt", "ignored.txt", "keep.log", "main.py"]
    excluded = ["data/a.bin", "deep/data/b.bin", "data/keep.log", "deep/run.log", "top.txt"]
    files = dict.fromkeys(kept + excluded, "") | {"main.py": SERVING.format(body=body)}
    files |= {".gitignore": "ignored.txt", ".rayignore": "ignored.txt"}
    projects.write_files(tmp_path, files)
    with (tmp_path / "data/a.bin").open("wb") as file:
        file.truncate(2**30)
    excludes = ["data", "*.log", "!keep.log", "/top.txt", "__pycache__"]
    flags = ["--runtime-env-json", json.dumps({"working_dir": ".", "excludes": excludes})]
    deploy(app, tmp_path, *flags)
    assert [name for name in app.answer().split() if "__pycache__" not in name] == kept
    (tmp_path / "deep/run.log").write_text("changed")
    assert "nothing changed" in deploy(app, tmp_path, *flags)


def test_excludes_are_refused_with_a_bad_pattern_and_in_a_deployment(app):
    app.write(SERVING.format(body="pass"))
    said = app.deploy_file(runtime_env={"excludes": ["trailing\\"]}, code=2).stderr
    assert "excludes should be gitignore patterns" in said
    with pytest.raises(ConfigError, match="excludes belongs in the application's runtime_env"):
        DeploymentConfig.parse({"ray_actor_options": {"runtime_env": {"excludes": ["data"]}}})


def test_an_application_is_imported_once_to_find_code_in_a_computed_folder(app, tmp_path):
    projects.write_files(tmp_path, {"computed_words.py": "WORD = 'one'"})
    source = f"""
    import sys
    folder = {str(tmp_path)!r}
    sys.path.append(folder)
    from computed_words import WORD
    record("{app.name}-imported")
    """
    app.write(source + SERVING.format(body="return WORD"))
    app.deploy("--dry-run")
    assert len(app.instance.records(f"{app.name}-imported")) == 1
    app.deploy()
    assert "nothing changed" in app.deploy().stdout
    shutil.rmtree(tmp_path)
    app.instance.cli("restart", app.name)
    assert app.answer() == "one"
    assert f"adds {tmp_path} to sys.path, and the head has no" in app.deploy(code=1).stderr


def test_a_link_that_leaves_its_archive_is_refused(tmp_path):
    data = archive.write_zip({"up": archive.Link("..")})
    with pytest.raises(ConfigError, match="leaves the application's folder"):
        archive.unpack(data, tmp_path / "unpacked")


def test_code_that_is_too_large_to_copy_is_used_from_the_disk_with_a_warning(app, tmp_path):
    files = {
        "service/main.py": SERVING.format(body="import huge; return huge.WORD"),
        "path/huge/__init__.py": "WORD = 'disk'",
    }
    projects.write_files(tmp_path, files)
    with (tmp_path / "path/huge/tables.py").open("wb") as file:
        file.truncate(2**27)
    said = deploy(app, tmp_path / "service", env={"PYTHONPATH": str(tmp_path / "path")})
    assert f"{tmp_path}/path/huge is too large to copy" in said
    assert app.answer() == "disk"


@pytest.mark.timeout(240)
def test_reload_deploys_an_edit_to_code_outside_the_folder(instance, tmp_path):
    files = {
        "path/shop/__init__.py": "WORD = 'a'",
        "sibling/b.py": "WORD = 'b'",
        "far/c.py": "WORD = 'c'",
    }
    projects.write_files(tmp_path, files | {"apps/linked": "->../far"})
    inserting = "    import sys; name = 'sibling'\n    sys.path.append(str(HERE.parent / name))"
    body = "import shop, b, linked.c; return shop.WORD + b.WORD + linked.c.WORD"
    env = {"PYTHONPATH": str(tmp_path / "path")}
    instance.serve(inserting + SERVING.format(body=body), "--reload", env=env)
    assert instance.get().text == "abc"
    for name, expected in zip(files, ["Xbc", "XXc", "XXX"], strict=True):
        (tmp_path / name).write_text("WORD = 'X'")
        wait_until(lambda expected=expected: instance.get().text == expected)
