"""Every process is watched for hangs, and is replaced or fails the health checks."""

import os
import signal

import pytest

from tests.support.harness import fetch, is_alive, wait_until
from tests.support.nodes import (
    controller_of,
    fork_server_of,
    join,
    messages_of,
    paused,
    proxy_of,
    where,
    worker_of,
)


@pytest.fixture
def head(instance):
    instance.start("--hang-timeout", 2)
    instance.deploy(where(1))
    return instance


@pytest.mark.parametrize(
    ("role", "find"),
    [
        ("controller", controller_of),
        ("proxy", proxy_of),
        ("fork server", lambda head: fork_server_of(head.launcher)),
    ],
)
def test_a_process_that_hangs_is_replaced_with_an_event(head, role, find):
    hung = find(head)
    os.kill(hung, signal.SIGSTOP)
    wait_until(lambda: not is_alive(hung))
    wait_until(lambda: f"The {role} hung" in messages_of(head))
    assert head.get().status == 200


def test_the_restart_of_a_controller_that_died_is_an_event(head):
    os.kill(controller_of(head), signal.SIGKILL)
    wait_until(lambda: "The controller was killed by signal 9" in messages_of(head))
    wait_until(lambda: "node head: The controller was killed" in head.launcher.output())


def test_a_hung_worker_fails_both_health_checks_until_it_runs_again(head):
    def checks():
        return [fetch(port, "/-/healthz").status for port in (head.port, head.admin_port)]

    pids = head.pids()
    with paused(worker_of(head.launcher)):
        wait_until(lambda: checks() == [503, 503])
        assert head.get("/-/readyz").text == "The node's worker hangs."
        wait_until(lambda: "node head is silent" in messages_of(head))
        assert head.get().status == 200
    wait_until(lambda: checks() == [200, 200] and head.pids() == pids)


def test_a_pause_of_the_whole_machine_replaces_nothing(head):
    pids = head.processes()
    with paused(*pids), pytest.raises(TimeoutError):
        head.get(timeout_s=4)
    assert head.get().status == 200
    assert head.processes() == pids


@pytest.mark.parametrize("find", [controller_of, proxy_of, lambda head: worker_of(head.launcher)])
def test_sigterm_ends_the_head_whatever_hangs(head, find):
    pids = head.processes()
    os.kill(find(head), signal.SIGSTOP)
    head.launcher.terminate()
    assert head.launcher.wait(30) == 0
    wait_until(lambda: not any(map(is_alive, pids)))


def test_sigterm_ends_a_node_whose_head_hangs(head):
    worker = join(head, "b", "--hang-timeout", 1)
    with paused(*head.processes()):
        worker.terminate()
        assert worker.wait(30) == 0
