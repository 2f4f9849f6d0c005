import os
import signal
import time

from tests.support.harness import is_alive, wait_until


def test_a_controller_that_cannot_come_back_is_retried_slowly_and_then_ends_the_node(started):
    started.deploy("app = serve.deployment(lambda: 'up', name='up').bind()")
    pids, controller = started.processes(), started.status()["controller_info"]["pid"]
    (started.home / "state.db").unlink()
    (started.home / "state.db").mkdir()
    began = time.monotonic()
    os.kill(controller, signal.SIGKILL)

    wait_until(lambda: started.launcher.output().count("It is being restarted") > 5)
    assert started.get().text == "up"
    assert started.launcher.wait(90) == 1
    assert time.monotonic() - began > 10
    verdict = started.launcher.output().partition("the controller failed 21 times in a row")[2]
    assert "state.db" in verdict
    wait_until(lambda: not any(map(is_alive, pids)), 5)
