"""`miniserve run`: serve in the foreground, and keep nothing afterwards."""

import contextlib
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from typing import Annotated, NoReturn

from typer import Option

from miniserve.app import archive
from miniserve.cli.foreground import stop_on_signals
from miniserve.cli.inputs import flags
from miniserve.cli.inputs import submission as target
from miniserve.cli.output import progress
from miniserve.exceptions import MiniserveError
from miniserve.instance.client import Client, Json, UnreachableError
from miniserve.instance.events import EventFeed
from miniserve.instance.launch import WorkerProcess
from miniserve.instance.terminal import escape_controls
from miniserve.instance.waiting import wait_for_deploy, wait_for_status


def run(
    what: flags.TargetName,
    arguments: flags.Arguments = None,
    name: flags.Name = None,
    route_prefix: flags.RoutePrefix = None,
    app_dir: flags.AppDir = None,
    reload: Annotated[bool, Option("--reload", "-r", help="Deploy again on each save.")] = False,
    host: flags.Host = None,
    port: flags.Port = None,
    admin_port: flags.AdminPort = None,
    admin_host: flags.AdminHost = None,
    proxies: flags.Proxies = 1,
    request_timeout: flags.RequestTimeout = None,
    access_log: flags.AccessLog = None,
    resources: flags.Resources = None,
    working_dir: flags.WorkingDir = None,
    runtime_env: flags.RuntimeEnvFile = None,
    runtime_env_json: flags.RuntimeEnvJson = None,
    address: flags.Address = None,
) -> None:
    """Serve until Ctrl-C. If an instance is running it is joined, and only these apps are removed.

    Example: miniserve run hello:app --port 8000
    """
    env = target.runtime_env(runtime_env, runtime_env_json, working_dir)
    listen, client = flags.given(host=host, port=port), Client.find(address)

    def read() -> target.Target:
        app = {"name": name, "route_prefix": route_prefix, "runtime_env": env}
        chosen = target.read(what, arguments, app_dir, **app)
        http = ({} if client else listen) | flags.given(request_timeout_s=request_timeout)
        chosen.config["http_options"] = chosen.config.get("http_options", {}) | http
        return chosen

    chosen, node = read(), None
    own = flags.given(
        admin_port=admin_port, admin_host=admin_host, access_log=flags.absolute(access_log)
    )
    stop_on_signals()
    if client:
        if own or listen or resources or proxies > 1:
            progress.warn("flags that set up an instance are ignored, as one is running.")
        if chosen.config["http_options"]:
            progress.warn("http_options apply to the whole instance, and stay after this ends.")
    else:
        shared = {key: chosen.config.get(key) for key in ("http_options", "proxy_location")}
        node = WorkerProcess(
            **own, **shared, resources=flags.resources(resources), proxies=proxies, expects_app=True
        )

    foreground = None
    try:
        if node:
            node.wait_until_ready()
        foreground = _Foreground(client or Client.require(), has_joined=node is None)
        if reload:
            foreground.serve_each_save(read, _saves(chosen))
        else:
            foreground.serve(chosen)
    except KeyboardInterrupt:
        print("\nDraining. Press Ctrl-C again to stop at once.", file=sys.stderr)
    except UnreachableError:
        if node is None:
            raise
        node.wait()  # It was shut down from elsewhere, or it failed.
    finally:
        if node:
            node.stop()
        elif foreground:
            foreground.leave()


class _SavedAgain(Exception):
    """A further save does not wait for a rollout that hangs."""


class _Foreground:
    """Deploys a target, and prints what happens to it."""

    def __init__(self, client: Client, has_joined: bool) -> None:
        self._client = client
        self._has_joined = has_joined
        """Then the replicas' output does not reach this terminal by itself."""
        self._not_ours = set(client.status()["applications"])
        self._names: list[str] = []
        self._announced: list[str] | None = None
        self._events = EventFeed(client)
        self._last_line = 0.0

    def serve(self, chosen: target.Target) -> NoReturn:
        self._deploy(chosen)
        while True:
            self._show_news(wait_s=0.2 if self._has_joined else 20)

    def serve_each_save(self, read: Callable[[], target.Target], saves: Iterator[bool]) -> NoReturn:
        def give_way(status: Json) -> None:
            if next(saves):
                raise _SavedAgain

        while True:
            try:
                self._deploy(read(), give_way)
            except _SavedAgain:
                continue
            except UnreachableError:
                raise
            except MiniserveError as error:
                state = "The last good version keeps" if self._announced else "Nothing is"
                advice = f"{state} serving. Save a file to try again."
                print(f"Error: {escape_controls(str(error))}\n{advice}", file=sys.stderr)
            while not next(saves):
                self._show_news(wait_s=0)

    def leave(self) -> None:
        ours = set(self._names) - self._not_ours
        with contextlib.suppress(MiniserveError):
            self._delete(ours)
            wait_for_status(self._client, lambda status: not ours & set(status["applications"]))

    def _delete(self, names: set[str]) -> None:
        for name in names & set(self._client.status()["applications"]):
            self._client.delete(name)

    def _deploy(
        self, chosen: target.Target, on_status: Callable[[Json], None] = lambda status: None
    ) -> None:
        result = chosen.submit(self._client)
        dropped, self._names = set(self._names) - set(chosen.names), chosen.names
        self._delete(dropped - self._not_ours)
        progress.warn(*result["warnings"])
        for name in self._not_ours.intersection(self._names) if self._announced is None else ():
            progress.warn(f"{name} was there before. It now runs this target, and will stay.")
        self._events.skip_to(result["last_event"])
        status = wait_for_deploy(self._client, result, self._show_event, on_status)
        if self._announced != self._names:
            self._announced = self._names
            _announce(self._client, status, self._names)
            times = (status["applications"][name]["last_deployed_time_s"] for name in self._names)
            self._last_line = self._last_line or min(times, default=0)

    def _show_event(self, event: Json) -> None:
        self._events.skip_to(event["id"])
        if not self._has_joined or event["app"] in (None, *self._names):
            progress.show_event(event)

    def _show_news(self, wait_s: float) -> None:
        for event in self._events.poll(wait_s):
            self._show_event(event)
        if not (self._has_joined and self._last_line):
            return
        for line in self._client.get("logs", after=self._last_line, limit=10_000):
            self._last_line = line["time"]
            if line["app"] in self._names:
                print(escape_controls(f"[{line['process']}] {line['text']}"), file=sys.stderr)


def _announce(client: Client, status: Json, names: list[str]) -> None:
    for name in names:
        if url := progress.app_url(client, status, name):
            docs = status["applications"][name]["docs_path"]
            progress.say(f"Serving {name} at {url}")
            progress.say(f"  Try it:   curl {shlex.quote(url.rstrip('/') + docs if docs else url)}")
            progress.say(f"  Load it:  miniserve load {shlex.quote(url)} --concurrency 20")
        else:
            progress.say(f"Serving {name} to handles, without HTTP")
    progress.say(f"The admin API is at {status['address']}. Press Ctrl-C to stop.")


def _saves(chosen: target.Target) -> Iterator[bool]:
    """Whether a file of the target was saved since the last answer. Each takes a moment."""
    import watchfiles

    given = [app.get("runtime_env", {}).get("working_dir") for app in chosen.config["applications"]]
    copied = [archive.resolve_path(name, chosen.folders) for name in given if name]
    paths, endings = [*chosen.folders, *copied], [".py"]
    if chosen.file:
        paths.append(os.path.abspath(chosen.file.parent))
        endings.append(chosen.file.name)
    changes = watchfiles.watch(
        *filter(os.path.exists, paths),
        rust_timeout=200,
        yield_on_timeout=True,
        ignore_permission_denied=True,
    )
    try:
        next(changes)  # The watch begins here, so that no later save is missed.
    except OSError as error:
        raise MiniserveError(f"--reload cannot watch {', '.join(paths)}: {error}") from None
    return (
        any(path.endswith((*endings,)) or path.startswith((*copied,)) for _, path in batch)
        for batch in changes
    )
