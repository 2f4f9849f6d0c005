"""What an application's processes are given: its code, its files and its packages."""

import io
import os
import zipfile

import pytest

from miniserve.app import archive
from miniserve.exceptions import ConfigError

USES_TINY = """
import tiny

@serve.deployment
def version():
    return tiny.VERSION

app = version.bind()
"""
OFFLINE = ["--no-index", "--find-links wheels"]


def build_wheel(folder, version):
    folder.mkdir(exist_ok=True)
    info = f"tiny-{version}.dist-info"
    with zipfile.ZipFile(folder / f"tiny-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", f"VERSION = {version!r}\n")
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: tiny\nVersion: {version}\n"
        )
        wheel.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr(f"{info}/RECORD", "")


def test_two_apps_have_their_own_versions_of_a_library_in_cached_environments(shared, new_app):
    old, new = new_app(), new_app()
    for app, version in ((old, "1.0"), (new, "2.0")):
        build_wheel(shared.folder / "wheels", version)
        app.write(USES_TINY)
    shared.write(
        "requirements.txt", "--no-index\n# A comment.\n./wheels/tiny-2.0-py3-none-any.whl\n"
    )
    old.deploy_file(runtime_env={"pip": [*OFFLINE, "tiny==1.0"]})
    new.deploy_file(runtime_env={"pip": "requirements.txt"})
    assert (old.answer(), new.answer()) == ("1.0", "2.0")

    said = old.deploy_file(runtime_env={"pip": [*OFFLINE, "tiny==3.0"]}, code=1).stderr
    assert "pip" in said and "tiny==3.0" in said
    assert old.outcomes() == ["succeeded"]

    for wheel in (shared.folder / "wheels").iterdir():
        wheel.unlink()
    shared.cli("restart", old.name)
    assert old.answer() == "1.0"


def test_a_working_dir_is_copied_with_its_data_and_programs_but_not_its_config(shared, new_app):
    shared.write(
        "project/serving.py",
        """
        import subprocess

        @serve.deployment
        def read():
            return open("data.txt").read() + subprocess.check_output("./tool.sh", text=True)

        app = read.bind()
        """,
    )
    shared.write("project/tool.sh", "#!/bin/sh\nprintf ' run'").chmod(0o755)
    data = shared.write("project/data.txt", "one")

    def deploy(count):
        text = f"""
            applications:
              - import_path: serving:app
                runtime_env: {{working_dir: .}}
                deployments: [{{name: read, num_replicas: {count}}}]
        """
        return shared.cli("deploy", shared.write("project/serve.yaml", text)).stdout

    deploy(1)
    data.write_text("two")
    assert shared.get().text == "one run"
    assert "will restart read (code)" in deploy(1) and shared.get().text == "two run"
    assert "will update in place read" in deploy(2)
    shared.cli("config", "-o", "elsewhere.yaml")
    assert "nothing changed" in shared.cli("deploy", "elsewhere.yaml").stdout
    shared.cli("rollback")
    assert shared.get().text == "one run"


def test_a_deployments_env_vars_go_on_top_of_its_applications(app):
    own = {"runtime_env": {"env_vars": {"B": "own"}}}
    answer = "def __call__(self):\n    return os.environ['A'] + os.environ['B']"
    app.write_model("v1", methods=answer, ray_actor_options=own)
    app.deploy("--runtime-env-json", '{"env_vars": {"A": 1, "B": "shared"}}')
    assert app.answer() == "1own"


def test_a_snapshot_has_the_python_files_and_no_environment_and_survives_odd_entries(tmp_path):
    kept = ["main.py", "parts/deep/one.py"]
    others = ["weights.bin", ".git/hook.py", "env/pyvenv.cfg", "env/lib.py", "node_modules/a.py"]
    for name in kept + others:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("")
    (tmp_path / "parts/loop").symlink_to(tmp_path)
    (tmp_path / "broken.py").symlink_to("nowhere")
    (tmp_path / "itself.py").symlink_to("itself.py")
    os.mkfifo(tmp_path / "pipe.py")
    data = archive.pack(str(tmp_path))
    assert zipfile.ZipFile(io.BytesIO(data)).namelist() == [*kept, "parts/loop"]
    os.utime(tmp_path / "main.py", (0, 0))
    assert archive.pack(str(tmp_path)) == data


def test_a_folder_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "weights.bin").open("wb") as file:
        file.truncate(archive.MAX_WORKING_DIR_BYTES + 1)
    archive.pack(str(tmp_path))
    with pytest.raises(ConfigError, match="512 MB"):
        archive.pack(str(tmp_path), is_working_dir=True)
