"""`miniserve start --detach` either announces a running instance, or leaves nothing behind."""

import os
import subprocess

import psutil
import pytest

from tests.support.harness import FREE_PORTS, MINISERVE, wait_until

START = ["start", "--detach", *FREE_PORTS]


def processes_of(instance):
    """A detached worker is no child of the test, so it is found by its MINISERVE_HOME."""
    return [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get("MINISERVE_HOME") == str(instance.home)
    ]


@pytest.fixture
def detached(instance):
    yield instance
    for process in processes_of(instance):
        process.kill()


def openssl(folder, command):
    subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)


def make_certificates(folder):
    """Two authorities and a node's certificate from the first, none with extensions of its own."""
    new_key = "-newkey rsa:2048 -nodes"
    for name in ("ca", "other"):
        openssl(folder, f"req -x509 {new_key} -keyout {name}.key -out {name}.pem -subj /CN={name}")
    openssl(folder, f"req {new_key} -keyout node.key -out node.csr -subj /CN=node")
    openssl(folder, "x509 -req -in node.csr -CA ca.pem -CAkey ca.key -set_serial 1 -out node.pem")
    return ["--tls-cert", "node.pem", "--tls-key", "node.key"]


def test_an_authority_from_plain_openssl_is_trusted_by_commands_and_by_nodes(detached):
    tls = [*make_certificates(detached.folder), "--tls-ca", "ca.pem"]
    detached.cli(*START, *tls)
    address = f"127.0.0.1:{detached.admin_port}"
    worker = detached.spawn("worker", "--address", address, "--port", 0, *tls)
    wait_until(lambda: worker.output())
    assert "has joined" in worker.output()


def test_a_start_that_cannot_reach_its_own_instance_leaves_nothing_running(detached):
    tls = [*make_certificates(detached.folder), "--tls-ca", "other.pem"]
    assert "certificate verify failed" in detached.cli(*START, *tls, code=1).stderr
    wait_until(lambda: not processes_of(detached), 10)


def test_a_start_that_cannot_write_its_output_leaves_nothing_running(detached):
    with open(os.devnull) as read_only:
        ended = subprocess.run(
            [*MINISERVE, *START], env=detached.env, stdout=read_only, stderr=subprocess.PIPE
        )
    assert ended.returncode != 0
    wait_until(lambda: not processes_of(detached), 10)
