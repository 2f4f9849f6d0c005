"""Runs the command of `deploy --check` against the previews of a deploy, and reports the result.

The controller starts each new version, and serves it only at a secret path. This module waits for
those previews, and runs the command once for each. Only when every run has succeeded does it pass
the checks. Otherwise it aborts them all. If this process dies, the controller's own deadline rolls
the deploy back.
"""

import contextlib
import os
import signal
import subprocess
from dataclasses import dataclass

from miniserve.cli.foreground import interrupt_on_signals
from miniserve.cli.output.console import proxy_url, say, show_event, warn
from miniserve.exceptions import DeployFailedError, MiniserveError
from miniserve.instance.client import Client, Json
from miniserve.instance.deploy_result import DeployResult
from miniserve.instance.waiting import wait_for_deploy

# The controller's deadline is later than the command's, so that the command's error comes first.
_REPORT_MARGIN_S = 30
# A preview also waits while the other applications start. This is the default progress_deadline_s.
_OTHER_APPS_START_S = 600
# The shell's exit codes for a command that is not executable, and for one that does not exist.
_CANNOT_START_CODES = (126, 127)


class _CheckFailed(Exception):
    """Its text says what happened to the command, such as "exited with 3"."""


@dataclass(frozen=True)
class Check:
    """A shell command, and how long each run of it may take."""

    command: str
    timeout_s: float

    def controller_timeout_s(self, app_count: int) -> float:
        """How long the controller should keep a preview, in a deploy of so many applications."""
        timeout_s = app_count * self.timeout_s + _REPORT_MARGIN_S
        if app_count > 1:
            timeout_s += _OTHER_APPS_START_S
        return timeout_s


def run_checks(client: Client, result: DeployResult, check: Check) -> None:
    """Pass the deploy's checks, or else abort them and raise DeployFailedError.

    `result["last_event"]` moves past the events that are printed meanwhile.
    """
    interrupt_on_signals()
    try:
        checked_apps = _check_each_preview(client, result, check)
    except KeyboardInterrupt:
        reason = "the check was interrupted."
        _abort(client, result, reason)
        raise DeployFailedError(f"{reason} The deploy is aborted.") from None
    except _CheckFailed as failure:
        _abort(client, result, str(failure))
        raise DeployFailedError(f"{failure} The deploy is aborted.") from None
    except DeployFailedError:
        _abort(client, result, "another application of the same deploy failed.")
        raise
    for name in checked_apps:
        client.pass_check(name, result["applications"][name]["deploy"])


def _check_each_preview(client: Client, result: DeployResult, check: Check) -> list[str]:
    """Return the names of the applications that the command has run for."""

    def show_once(event: Json) -> None:
        show_event(event)
        result["last_event"] = event["id"]

    status = wait_for_deploy(client, result, show_once, is_far_enough=_canary_has_started)
    checked_apps = []
    for name in result["applications"]:
        canary = status["applications"][name]["canary"]
        if canary is None or canary["stage"] != "preview":
            warn(f"{name} has no new version that waits for a check, so the check was not run.")
            continue
        say(f"{name}: running the check")
        _run_command(check, name, proxy_url(client, status) + canary["preview_path"])
        say(f"{name}: the check passed")
        checked_apps.append(name)
    return checked_apps


def _canary_has_started(app: Json) -> bool:
    return app["canary"] is not None and app["canary"]["stage"] != "starting"


def _run_command(check: Check, app_name: str, preview_url: str) -> None:
    """Raises _CheckFailed unless the command exits with 0 in time."""
    subject = f"the check of application {app_name}"
    env = os.environ | {"MINISERVE_PREVIEW_URL": preview_url, "MINISERVE_PREVIEW_APP": app_name}
    try:
        # In a process group of its own, a read from the terminal would suspend the command.
        process = subprocess.Popen(
            check.command, shell=True, env=env, stdin=subprocess.DEVNULL, process_group=0
        )
    except OSError as error:
        raise _CheckFailed(f"{subject} could not start: {error.strerror}.") from None
    try:
        code = process.wait(check.timeout_s)
    except subprocess.TimeoutExpired:
        raise _CheckFailed(
            f"{subject} did not end within {check.timeout_s:g} s (--check-timeout)."
        ) from None
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    if code in _CANNOT_START_CODES:
        raise _CheckFailed(f"{subject} could not start: the shell exited with {code}.")
    if code < 0:
        raise _CheckFailed(f"{subject} was ended by signal {-code}.")
    if code != 0:
        raise _CheckFailed(f"{subject} exited with {code}.")


def _abort(client: Client, result: DeployResult, reason: str) -> None:
    """Abort each of the deploy's rollouts that has not had its check."""
    apps = client.status()["applications"]
    for name, app_result in result["applications"].items():
        canary = apps.get(name, {}).get("canary")
        if canary is None or canary["stage"] not in ("starting", "preview"):
            continue
        if app_result.get("continues_canary") and canary["stage"] == "starting":
            continue  # An earlier deploy began this canary, perhaps without a check.
        try:
            client.fail_check(name, app_result["deploy"], reason)
        except MiniserveError as error:  # The others must still be aborted.
            warn(str(error))
