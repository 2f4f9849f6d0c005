"""`miniserve run`: serves a target in the foreground, and keeps nothing afterwards.

If no instance is running, the command starts one, which ends with it. Otherwise the command joins
the running instance, and at the end deletes only the applications that it added.
"""

import contextlib
import shlex
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, NoReturn

from typer import Option

from miniserve.cli import systemd
from miniserve.cli.foreground import (
    announce_drain,
    ignoring_failure,
    interrupt_on_signals,
    look_after,
    make_output_lossy,
)
from miniserve.cli.inputs import flags
from miniserve.cli.inputs.instance_flags import InstanceFlags, with_instance_flags
from miniserve.cli.inputs.saves import SaveWatcher
from miniserve.cli.inputs.submission import Submission, read_runtime_env, read_submission
from miniserve.cli.output.console import app_url, say, say_on_stderr, show_event, warn
from miniserve.exceptions import MiniserveError
from miniserve.instance.client import MAX_RECORDS, Client, Json, UnreachableError
from miniserve.instance.events import LONG_POLL_S, EventFeed
from miniserve.instance.launch import WorkerProcess
from miniserve.instance.waiting import describe_canary, wait_for_deploy, wait_for_status

# The logs route cannot wait for a line, so the logs of a joined instance are polled.
_LOG_INTERVAL_S = 0.2
# A saved file should serve at once, and keep serving while its author looks at its errors.
_RELOAD_OPTIONS: Json = {"canary": None, "watches_errors": False}


@with_instance_flags
def run(
    target: flags.Target,
    arguments: flags.Arguments = None,
    name: flags.Name = None,
    route_prefix: flags.RoutePrefix = None,
    api_keys_file: flags.ApiKeysFile = None,
    app_dir: flags.AppDir = None,
    reload: Annotated[bool, Option("--reload", "-r", help="Deploy again on each save.")] = False,
    *,
    instance: InstanceFlags,
    working_dir: flags.WorkingDir = None,
    runtime_env: flags.RuntimeEnvFile = None,
    runtime_env_json: flags.RuntimeEnvJson = None,
    address: flags.Address = None,
) -> None:
    """Serve until Ctrl-C. If an instance is running it is joined, and only these apps are removed.

    Example: miniserve run hello:app --port 8000
    """
    env = read_runtime_env(runtime_env, runtime_env_json, working_dir)
    client = Client.find(address)
    usable_flags = instance
    if client:
        # A running instance can change its request timeout, but none of the other settings.
        usable_flags = InstanceFlags(request_timeout=instance.request_timeout)

    def read() -> Submission:
        submission = read_submission(
            target,
            arguments,
            app_dir,
            name=name,
            route_prefix=route_prefix,
            runtime_env=env,
            api_keys_file=flags.absolute_path(api_keys_file),
        )
        http_options = submission.config.get("http_options", {})
        http_options = http_options | usable_flags.merged_http_options()
        return replace(submission, config=submission.config | {"http_options": http_options})

    submission = read()
    read_again = read if reload else None
    interrupt_on_signals()
    if client is None:
        _serve_on_own_instance(instance, submission, read_again)
        return
    if usable_flags != instance:
        warn("flags that set up an instance are ignored, as one is running.")
    if submission.config["http_options"]:
        warn("http_options apply to the whole instance, and stay after this ends.")
    _serve_on_joined_instance(client, submission, read_again)


def _serve_on_own_instance(
    instance: InstanceFlags, submission: Submission, read_again: Callable[[], Submission] | None
) -> None:
    settings = instance.node_settings()
    settings["http_options"] = submission.config["http_options"]
    settings["proxy_location"] = submission.config.get("proxy_location")
    settings["tracing_config"] = submission.config.get("tracing_config")
    settings["config_folders"] = submission.folders
    node = WorkerProcess(**settings, expects_app=True)
    look_after(node)
    try:
        node.wait_until_ready()
        _Runner(Client.require(), node).serve(submission, read_again)
    except KeyboardInterrupt:
        announce_drain()
    except UnreachableError:
        node.wait()  # The instance was shut down from elsewhere, or it failed.
    finally:
        node.stop()


def _serve_on_joined_instance(
    client: Client, submission: Submission, read_again: Callable[[], Submission] | None
) -> None:
    runner = None
    make_output_lossy()
    try:
        runner = _Runner(client, own_node=None)
        runner.serve(submission, read_again)
    except KeyboardInterrupt:
        announce_drain()
    finally:
        if runner:
            runner.delete_own_apps()


class _SavedAgain(Exception):
    """Ends the wait for a rollout, so that one that hangs does not hold up the next save."""


class _Runner:
    """Deploys the target, and prints its events and its output until it is interrupted."""

    def __init__(self, client: Client, own_node: WorkerProcess | None) -> None:
        self._client = client
        self._own_node = own_node
        self._has_joined = own_node is None
        self._events = EventFeed(client)
        self._preexisting_apps = set(client.status()["applications"])
        self._app_names: list[str] = []
        """The applications of the latest deploy."""
        self._announced_names: list[str] | None = None
        """The applications whose URLs were last printed. None until a deploy has succeeded."""
        self._last_log_time = 0.0
        """Log lines after this time are yet to be printed. 0 until a deploy has succeeded."""

    def serve(
        self, submission: Submission, read_again: Callable[[], Submission] | None
    ) -> NoReturn:
        """With `read_again`, the target is read and deployed again whenever a file is saved."""
        if read_again:
            self._serve_each_save(read_again, SaveWatcher(submission))
        self._deploy(submission, options={})
        while True:
            self._show_activity(_LOG_INTERVAL_S if self._has_joined else LONG_POLL_S)

    def delete_own_apps(self) -> None:
        """Delete the applications that this command added, and wait until they have drained."""
        own_apps = set(self._app_names) - self._preexisting_apps
        with contextlib.suppress(MiniserveError):
            self._delete(own_apps)
            wait_for_status(
                self._client, lambda status: own_apps.isdisjoint(status["applications"])
            )

    def _serve_each_save(self, read: Callable[[], Submission], watcher: SaveWatcher) -> NoReturn:
        def raise_if_saved(status: Json) -> None:
            if watcher.was_saved():
                raise _SavedAgain

        while True:
            try:
                submission = replace(read(), on_copied=watcher.follow)
                self._deploy(submission, _RELOAD_OPTIONS, on_status=raise_if_saved)
            except _SavedAgain:
                continue
            except MiniserveError as error:
                if isinstance(error, UnreachableError) and not self._is_own_node_running():
                    raise
                self._show_failed_reload(error)
            while not watcher.was_saved():
                self._show_activity(wait_s=0)

    def _show_failed_reload(self, error: MiniserveError) -> None:
        say_on_stderr(f"Error: {error}")
        if self._announced_names:
            say_on_stderr("The last good version keeps serving. Save a file to try again.")
        else:
            say_on_stderr("Nothing is serving. Save a file to try again.")

    def _deploy(
        self,
        submission: Submission,
        options: Json,
        on_status: Callable[[Json], None] = lambda status: None,
    ) -> None:
        result = submission.deploy(self._client, options)
        dropped_apps = set(self._app_names) - set(submission.app_names)
        self._app_names = submission.app_names
        self._delete(dropped_apps - self._preexisting_apps)

        warn(*result["warnings"])
        if self._announced_names is None:
            for name in self._preexisting_apps.intersection(self._app_names):
                warn(f"{name} was there before. It now runs this target, and will stay.")

        self._events.skip_to(result["last_event"])
        status = wait_for_deploy(self._client, result, self._show_event, on_status)
        for name in self._app_names:
            if status["applications"][name].get("canary"):
                say(f"{name}: {describe_canary(status['applications'][name])}")
        if self._announced_names != self._app_names:
            self._announced_names = self._app_names
            self._announce(status)
        if not self._last_log_time:
            apps = [status["applications"][name] for name in self._app_names]
            self._last_log_time = min((app["last_deployed_time_s"] for app in apps), default=0)

    def _delete(self, app_names: set[str]) -> None:
        for name in app_names.intersection(self._client.status()["applications"]):
            self._client.delete(name)

    def _announce(self, status: Json) -> None:
        for name in self._app_names:
            url = app_url(self._client, status, name)
            if url is None:
                say(f"Serving {name} to handles, without HTTP")
                continue
            docs_path = status["applications"][name]["docs_path"]
            url_to_try = url.rstrip("/") + docs_path if docs_path else url
            say(f"Serving {name} at {url}")
            say(f"  Try it:   curl {shlex.quote(url_to_try)}")
            say(f"  Load it:  miniserve load {shlex.quote(url)} --concurrency 20")
        say(f"The admin API is at {status['address']}. Press Ctrl-C to stop.")
        systemd.notify("READY=1")

    def _is_own_node_running(self) -> bool:
        return self._own_node is not None and self._own_node.is_running

    def _show_activity(self, wait_s: float) -> None:
        """Raises UnreachableError once the instance has ended."""
        if self._is_own_node_running():
            with ignoring_failure():  # Its worker writes the logs to this terminal by itself.
                self._show_events(wait_s)
            return
        self._show_events(wait_s)
        if self._has_joined and self._last_log_time:
            self._show_log_lines()

    def _show_events(self, wait_s: float) -> None:
        for event in self._events.poll(wait_s):
            self._show_event(event)

    def _show_event(self, event: Json) -> None:
        self._events.skip_to(event["id"])  # During a deploy, events come from another feed.
        if not self._has_joined or event["app"] in (None, *self._app_names):
            show_event(event)

    def _show_log_lines(self) -> None:
        for line in self._client.get("logs", after=self._last_log_time, limit=MAX_RECORDS):
            self._last_log_time = line["time"]
            if line["app"] in self._app_names:
                say_on_stderr(f"[{line['process']}] {line['text']}")
