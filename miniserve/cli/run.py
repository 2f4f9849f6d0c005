"""`miniserve run`: serve in the foreground, and keep nothing afterwards."""

import contextlib
import os
import shlex
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Annotated

from typer import Option

from miniserve._text import inert
from miniserve.cli import flags, progress, target
from miniserve.client import Client, Json, UnreachableError
from miniserve.exceptions import MiniserveError
from miniserve.launch import Node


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

    def read() -> target.Target:
        app = {"name": name, "route_prefix": route_prefix, "runtime_env": env}
        chosen = target.read(what, arguments, app_dir, **app)
        http = flags.given(host=host, port=port, request_timeout_s=request_timeout)
        chosen.config["http_options"] = chosen.config.get("http_options", {}) | http
        return chosen

    chosen, node = read(), None
    own = flags.given(
        admin_port=admin_port, admin_host=admin_host, access_log=flags.absolute(access_log)
    )
    stop_on_signals()
    if client := Client.find(address):
        if own or resources or proxies > 1:
            print(
                "Warning: flags that set up an instance are ignored, as one is running.",
                file=sys.stderr,
            )
    else:
        shared = {key: chosen.config.get(key) for key in ("http_options", "proxy_location")}
        node = Node(
            **own, **shared, resources=flags.resources(resources), proxies=proxies, expects_app=True
        )

    deployed: set[str] = set()
    try:
        if node:
            node.wait_until_ready()
        client = client or Client.require()
        _serve(client, chosen, deployed, read if reload else None, shows_logs=node is None)
    except KeyboardInterrupt:
        print("\nDraining. Press Ctrl-C again to stop at once.", file=sys.stderr)
    except UnreachableError:
        if node is None:
            deployed.clear()
            raise
        node.wait()  # It was shut down from elsewhere, or it failed.
    finally:
        if node:
            node.stop()
        elif client:
            _remove(client, deployed)


def stop_on_signals() -> None:
    """Even where the shell has SIGINT ignored, as it does for a job in the background."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)


def _serve(
    client: Client,
    chosen: target.Target,
    deployed: set[str],
    read_again: Callable[[], target.Target] | None,
    shows_logs: bool,
) -> None:
    changed = threading.Event()
    if read_again:
        threading.Thread(target=_watch_files, args=(chosen, changed), daemon=True).start()
    present = set(client.status()["applications"]) if shows_logs else set()
    result = chosen.submit(client)
    # An app that was there before is not this command's to remove, unless it has been replaced.
    deployed.update(name for name, app in result["applications"].items() if name not in present)
    for warning in result["warnings"]:
        print(f"Warning: {inert(warning)}", file=sys.stderr)
    status, after = client.wait_for(result, progress.show_event)
    _announce(client, status, chosen.names)

    logs_after = (
        status["applications"][chosen.names[0]]["last_deployed_time_s"] if chosen.names else 0
    )
    while True:
        for event in client.get(
            "events", after=after + 0.5, wait_s=0.2 if read_again or shows_logs else 20
        ):
            after = event["id"]
            if not shows_logs or event["app"] in (None, *chosen.names):
                progress.show_event(event)
        for line in client.get("logs", after=logs_after, limit=10_000) if shows_logs else ():
            logs_after = line["time"]
            if line["app"] in chosen.names:
                print(inert(f"[{line['process']}] {line['text']}"), file=sys.stderr)
        if read_again and changed.is_set():
            changed.clear()
            try:
                result = read_again().submit(client)
                deployed.update(set(result["applications"]) - present)
                if any(app["changes"] for app in result["applications"].values()):
                    _, after = client.watch(
                        partial(_is_over, result, changed), after, progress.show_event
                    )
                    if not changed.is_set():
                        client.wait_for(result)
            except UnreachableError:
                raise
            except MiniserveError as error:
                print(
                    f"Error: {inert(str(error))}\nThe last good version keeps serving.",
                    file=sys.stderr,
                )


def _is_over(result: Json, changed: threading.Event, status: Json) -> bool:
    """A further save does not wait for a rollout that hangs."""
    states = (status["applications"].get(name, {}).get("status") for name in result["applications"])
    return changed.is_set() or "DEPLOYING" not in states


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


def _watch_files(chosen: target.Target, changed: threading.Event) -> None:
    import watchfiles

    apps = chosen.config["applications"]
    copied = [app.get("runtime_env", {}).get("working_dir") for app in apps]
    paths = [*chosen.folders, *(os.path.join(chosen.folders[0], one) for one in copied if one)]
    endings = (".py", chosen.file.name) if chosen.file else (".py",)
    paths += [str(chosen.file.parent)] if chosen.file else []
    for changes in watchfiles.watch(*filter(os.path.exists, paths), ignore_permission_denied=True):
        if any(copied) or any(path.endswith(endings) for _, path in changes):
            changed.set()


def _remove(client: Client, names: set[str]) -> None:
    with contextlib.suppress(MiniserveError):
        for name in names & set(client.status()["applications"]):
            client.delete(name)
        client.watch(lambda status: not names & set(status["applications"]))
