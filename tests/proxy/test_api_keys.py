import json

import pytest

from miniserve.app.keys_file import read_keys
from miniserve.exceptions import ConfigError
from miniserve.spec import ApiKey, ApiKeys
from tests.support.harness import stays, wait_until

KEYS = "# Our keys\nsk-plain\nsk-alice alice high  # On call.\nsk-batch batch low\n"
APP = """
    from miniserve import _context

    @serve.deployment(autoscaling_config={"min_replicas": 0})
    def Model():
        return [os.getpid(), _context.request.get().priority]

    app = Model.bind()
"""


def bearer(key, **more):
    return {"authorization": f"Bearer {key}", **more}


def test_a_stranger_is_refused_and_wakes_nothing(instance):
    instance.write("keys", KEYS)
    instance.serve(APP, "--api-keys-file", "keys", "--access-log", "access.log")
    upgrade = {"connection": "upgrade", "upgrade": "websocket", "sec-websocket-version": "13"}
    upgrade["sec-websocket-key"] = "dGhlIHNhbXBsZSBub25jZQ=="
    for headers in ({}, bearer("sk-alic"), bearer(""), {"authorization": "sk-alice"}, upgrade):
        reply = instance.get(headers=headers)
        assert (reply.status, reply.headers["www-authenticate"]) == (401, "Bearer")
        assert reply.json()["error"]["code"] == "invalid_api_key"
    assert instance.get(method="OPTIONS").status == 401
    asking = {"origin": "https://a.test", "access-control-request-method": "POST"}
    asking["access-control-request-headers"] = "authorization"
    allowed = instance.get(method="OPTIONS", headers=asking).headers
    assert allowed["access-control-allow-origin"] == "https://a.test"
    assert allowed["access-control-allow-headers"] == "authorization"
    assert instance.get("/-/healthz").status == 200
    stays(lambda: instance.deployment()["target_num_replicas"] == 0, 0.6)

    def priority(key, asked=None):
        more = {"x-request-priority": asked} if asked else {}
        return instance.get(headers=bearer(key, **more)).json()[1]

    assert priority("sk-alice") > priority("sk-plain") > priority("sk-batch")
    assert priority("sk-batch", "high") == priority("sk-alice", "low") == priority("sk-batch")
    log = instance.folder / "access.log"
    wait_until(lambda: '"api_key":"alice"' in log.read_text() and '"line 2"' in log.read_text())


def test_keys_change_without_a_restart_and_outlast_rollbacks_and_the_instance(started):
    def deploy(keys, source=APP):
        started.write("keys", keys)
        return started.deploy(source, "--api-keys-file", "keys", "--working-dir", ".").stdout

    def status(key):
        return started.get(headers=bearer(key)).status

    deploy(KEYS)
    answer = started.get(headers=bearer("sk-plain")).json()
    assert "API keys: 1 added, 2 removed" in deploy("sk-plain\nsk-new")
    wait_until(lambda: (status("sk-new"), status("sk-alice")) == (200, 401))
    assert started.get(headers=bearer("sk-plain")).json() == answer

    deploy("sk-last", APP + "    # Another version.")
    started.cli("rollback")
    started.cli("shutdown", "--yes")
    started.launcher.wait(30)
    started.start()
    wait_until(lambda: status("sk-last") == 200)
    assert status("sk-new") == 401
    stored = [file.read_bytes() for file in started.home.rglob("*") if file.is_file()]
    assert not any(b"sk-last" in data or b"sk-plain" in data for data in stored)

    assert "anyone can now use" in started.deploy(APP).stderr
    wait_until(lambda: started.get().status == 200)


def test_the_head_reads_the_file_of_a_config_that_it_serves_itself(instance):
    instance.write("keys", KEYS)
    instance.write("main.py", APP)
    config = {"applications": [{"import_path": "main:app", "api_keys_file": "keys"}]}
    instance.start("--config", instance.write("serve.yaml", json.dumps(config)))
    wait_until(lambda: instance.get(headers=bearer("sk-plain")).status == 200)
    assert instance.get().status == 401
    assert "api_keys_file" in instance.cli("config").stdout


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "line", ["k=1 zoë high", " k=1\tzoë\tHigh ", "k=1,zoë,high", "k=1;zoë;high;"]
)
def test_a_file_reads_however_it_was_saved(tmp_path, encoding, line):
    (tmp_path / "keys").write_bytes(f"\r\n{line}\r\n".encode(encoding))
    assert read_keys(str(tmp_path / "keys")).by_hash == {
        ApiKeys.hash_of(b"k=1"): ApiKey(name="zoë", priority=1)
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n# none\n", "is empty"),
        ("secret a\nsecret b", ":2: this key is also that of a"),
        ("secret alice urgent", ":1: a name is one word"),
        ("secreté", ":1: a key should be printable ASCII"),
        (None, "No such file"),
    ],
)
def test_a_bad_file_names_its_cause_and_no_key(tmp_path, text, cause):
    if text is not None:
        (tmp_path / "keys").write_text(text)
    with pytest.raises(ConfigError, match=cause) as raised:
        read_keys(str(tmp_path / "keys"))
    assert "secret" not in str(raised.value).replace(str(tmp_path), "")
