"""Names, numbers and hashes that are stored, sent or public keep their released values."""

import json
from pathlib import Path

import pytest

from tests.released import hashes, private, release, surface

GOLDEN = Path(__file__).parent / "golden"
FRAME_KINDS = {
    "HTTP": 0,
    "WEBSOCKET": 1,
    "METHOD": 2,
    "CANCEL": 3,
    "END": 4,
    "FAILED": 5,
    "REFUSED": 6,
    "HEAD": 7,
    "DATA": 8,
    "CREDIT": 9,
    "CLOSE": 10,
    "WHOLE": 11,
    "WANT": 12,
    "OFFER": 13,
    "DECLINE": 14,
    "MODELS": 15,
    "BYE": 16,
}
# Required parameters that have since been given a default, which breaks no caller.
RELAXED = {
    "public-names": {
        "miniserve.ingress()": "requires []",
        "miniserve.ingress(app)": "null, at position 0",
    }
}


def assert_keeps(table, facts):
    released = json.loads((GOLDEN / f"{table}.json").read_text()) | RELAXED.get(table, {})
    assert {name: facts.get(name, "missing") for name in released} == released


def test_control_messages_keep_their_wire_names_fields_and_defaults():
    assert_keeps("messages", surface.messages())


def test_request_frames_keep_their_kind_numbers():
    assert {name: getattr(private.frames, name) for name in FRAME_KINDS} == FRAME_KINDS


def test_links_keep_their_greeting():
    assert private.MAGIC == b"\x00miniserve"
    assert private.PROTOCOL == 2


def test_versions_and_config_ids_keep_their_hashes():
    assert_keeps("versions", hashes.versions())


@pytest.mark.parametrize(
    ("is_working_dir", "name"),
    [
        (False, "ef1c30f6bb6d75b2007d10a1ef8ac3e3eed7387f1d282066ec9787c063305970"),
        (True, "71571338c7552272bc9d76ef8892a4d5e302c06f410a4e556d5bf49ff9a908b7"),
    ],
    ids=["python files", "working_dir"],
)
def test_an_archive_keeps_its_blob_name(tmp_path, is_working_dir, name):
    files = {
        "main.py": "import package\n",
        "package/__init__.py": "VALUE = 1\n",
        "weights.txt": "42\n",
        "run.sh": "true\n",
        "serve.yaml": "applications:\n- import_path: main:app\n",
        ".hidden/skipped.py": "",
    }
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(text)
    (tmp_path / "run.sh").chmod(0o700)
    data = private.archive.pack(str(tmp_path), is_working_dir=is_working_dir)
    assert private.archive.blob_name(data) == name


def test_the_same_released_options_restart():
    deployment = private.DeploymentConfig(
        name="Model",
        ray_actor_options={"num_cpus": 1},
        **hashes.DEPLOYMENTS["options that change in place"]["config"],
    )
    assert set(private.options_that_restart(deployment)) == {"name", "ray_actor_options"}

    application = private.ApplicationConfig(
        name="app",
        route_prefix="/app",
        import_path="main:app",
        args={"a": 1},
        runtime_env={"env_vars": {"A": "1"}},
        deployments=[{"name": "Model"}],
        logging_config={"log_level": "DEBUG"},
    )
    assert set(private.options_that_restart(application)) == {"import_path", "args", "runtime_env"}

    listener = {
        "host": "127.0.0.1",
        "port": 8001,
        "ssl_certfile": "cert.pem",
        "ssl_keyfile": "key.pem",
        "ssl_keyfile_password": "example",
        "ssl_ca_certs": "ca.pem",
    }
    instance = private.ServeConfig(
        proxy_location="HeadOnly",
        http_options=listener | {"request_timeout_s": 1, "root_path": "/root"},
        applications=[],
    )
    assert set(private.options_that_restart(instance)) == {"proxy_location"}
    assert set(private.options_that_restart(instance.http_options)) == set(listener)


def test_public_names_keep_their_parameters_and_defaults():
    assert_keeps("public-names", surface.public_names())


def test_commands_keep_their_flags():
    assert_keeps("commands", surface.commands())


def test_admin_routes_keep_their_methods_paths_and_parameters(shared):
    assert_keeps("routes", surface.routes(shared.admin("/openapi.json").json()))


def test_the_status_keeps_its_keys(shared):
    shared.deploy((release.PROGRAMS / "library.py").read_text())
    assert_keeps("status", surface.status_keys(shared.status()))
