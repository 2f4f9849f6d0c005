import contextlib
import functools
import io
import json
import tarfile
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from miniserve.app.snapshot import remote
from miniserve.exceptions import ConfigError

APP = """
import miniserve as serve
import mylib

@serve.deployment
def Translator():
    return [{version}, open("data.txt").read(), mylib.WORD]

app = Translator.bind()
"""
CONFIG = """
applications:
  - name: text_ml_app
    import_path: text_ml.app
    route_prefix: /summarize_translate
    runtime_env:
      working_dir: "{url}/v{version}.zip?signature=s3cret"
      py_modules: ["{url}/lib.tar.gz"]
    deployments:
      - name: Translator
        num_replicas: 1
        ray_actor_options:
          num_cpus: 0.1
"""


def as_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return buffer.getvalue()


def as_tar(files=(), links=()):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, target in dict(links).items():
            info = tarfile.TarInfo(name)
            info.type, info.linkname = tarfile.SYMTYPE, target
            archive.addfile(info)
        for name, text in dict(files).items():
            info = tarfile.TarInfo(name)
            info.size = len(text)
            archive.addfile(info, io.BytesIO(text.encode()))
    return buffer.getvalue()


@contextlib.contextmanager
def serving(folder):
    handler = functools.partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://user:s3cret@127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_a_remote_archive_deploys_and_rolls_back_after_its_server_has_gone(started, tmp_path):
    for version in (1, 2):
        files = {"repo-abc/text_ml.py": APP.format(version=version), "repo-abc/data.txt": "data"}
        (tmp_path / f"v{version}.zip").write_bytes(as_zip(files | {"__MACOSX/._x": ""}))
    (tmp_path / "lib.tar.gz").write_bytes(as_tar({"mylib/__init__.py": "WORD = 'lib'"}))

    def deploy(version, code=0):
        config = started.write("serve.yaml", CONFIG.format(url=url, version=version))
        return started.cli("deploy", config, code=code)

    with serving(tmp_path) as url:
        deploy(1)
        pids = started.pids(app="text_ml_app")
        deploy(1)
        assert started.pids(app="text_ml_app") == pids
        config = json.loads(
            json.dumps(started.admin("/api/serve/config").json()).replace("v1.", "v2.")
        )
        assert started.admin("/api/serve/applications/", "PUT", config).status == 200
        deploy(2)
        assert started.get("/summarize_translate").json() == [2, "data", "lib"]
        missing = deploy(3, code=2).stderr
        assert "404" in missing
    refused = deploy(1, code=2).stderr
    assert "Connection refused" in refused

    started.cli("rollback")
    assert started.get("/summarize_translate").json() == [1, "data", "lib"]
    shown = [
        started.cli(*command.split()).stdout for command in ("status --json", "events", "logs")
    ]
    assert "s3cret" not in "".join([*shown, missing, refused])


def test_local_uris_and_local_modules(started, tmp_path):
    started.write("project/text_ml.py", APP.format(version=1))
    started.write("project/data.txt", "data")
    started.write("elsewhere/mylib/__init__.py", "WORD = 'folder'")
    (tmp_path / "mylib-1-py3-none-any.whl").write_bytes(
        as_zip({"mylib/__init__.py": "WORD = 'wheel'"})
    )
    modules = {"folder": "elsewhere/mylib", "wheel": f"file://{tmp_path}/mylib-1-py3-none-any.whl"}
    for word, module in modules.items():
        env = {"working_dir": f"local://{started.folder}/project", "py_modules": [module]}
        started.cli("deploy", "text_ml:app", "--runtime-env-json", json.dumps(env))
        assert started.get().json() == [1, "data", word]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"<html>Sign in</html>", "is no zip or tar archive"),
        (as_tar({"a": "x" * 900})[:-30], "damaged"),
        (as_zip({"../outside": "x"}), "would land outside"),
        (as_tar({"/absolute": "x"}), "would land outside"),
        (as_tar(links={"up": ".."}), "leads outside"),
        (as_tar({"up/outside": "x"}, links={"up": ".."}), "File exists"),
        (as_zip({"big": "0" * 5000}), "too large"),
        (as_zip({str(number): "" for number in range(6)}), "too large"),
    ],
    ids=["html", "cut", "parent", "absolute", "link", "through-link", "bytes", "files"],
)
def test_a_bad_archive_names_its_cause_and_writes_nothing_outside(
    tmp_path, monkeypatch, content, cause
):
    monkeypatch.setattr(remote, "MAX_WORKING_DIR_BYTES", 1000)
    monkeypatch.setattr(remote, "MAX_FILES", 5)
    (tmp_path / "code.zip").write_bytes(content)
    (tmp_path / "into").mkdir()
    with pytest.raises(ConfigError, match=cause):
        remote.fetch((tmp_path / "code.zip").as_uri(), tmp_path / "into")
    assert not (tmp_path / "outside").exists()


def test_a_cloud_uri_goes_through_fsspec(tmp_path, monkeypatch):
    fsspec = pytest.importorskip("fsspec")
    monkeypatch.setattr(remote, "_CLOUD_SCHEMES", ("memory",))
    fsspec.filesystem("memory").pipe("/bucket/code.zip", as_zip({"a.py": "x"}))
    remote.fetch("memory://bucket/code.zip", tmp_path)
    assert (tmp_path / "a.py").read_text() == "x"
    with pytest.raises(ConfigError, match="FileNotFoundError"):
        remote.fetch("memory://bucket/nosuch.zip", tmp_path)
