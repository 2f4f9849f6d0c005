"""How a change and its events are told in the terminal."""

import re
import sys
import time

from miniserve.instance.client import Client, Json, url_of
from miniserve.instance.deploy_result import DeployResult
from miniserve.instance.terminal import escape_controls
from miniserve.instance.waiting import wait_for_deploy

_VERBS = {
    "add": "start",
    "remove": "remove",
    "restart": "restart",
    "update": "update in place",
}


def say(text: str) -> None:
    print(escape_controls(text))


def warn(*warnings: str) -> None:
    for text in warnings:
        print(f"Warning: {escape_controls(text)}", file=sys.stderr)


def event_line(event: Json) -> str:
    subject = "/".join(filter(None, [event["app"], event["deployment"]]))
    clock = time.strftime("%H:%M:%S", time.localtime(event["time"]))
    return escape_controls("  ".join(filter(None, [clock, subject, event["message"]])))


def show_event(event: Json) -> None:
    print(event_line(event))


def show_changes(result: DeployResult, *, is_dry_run: bool = False) -> None:
    warn(*result["warnings"])
    will = "would" if is_dry_run else "will"
    for name, app in result["applications"].items():
        if not app["changes"]:
            say(
                f"{name}: nothing changed, so it stays at version {app['version']}. For changed "
                f"weights or libraries, run `miniserve restart {name}`."
            )
        for change in app["changes"]:
            detail = change["detail"] and f" ({change['detail']})"
            say(f"{name}: {will} {_VERBS[change['action']]} {change['deployment']}{detail}")
    for name in result["removed"]:
        say(f"{name}: {will} be deleted")
    if result["http_options"]:
        say(f"http_options: {will} update in place ({', '.join(result['http_options'])})")


def follow(client: Client, result: DeployResult) -> Json:
    """Print a deploy's progress until it ends. Returns the status then."""
    shown: dict[str, str] = {}

    def show_progress(status: Json) -> None:
        for name in result["applications"]:
            for one in status["applications"].get(name, {}).get("deployments", {}).values():
                if one["status"] != "UPDATING":
                    continue
                # Events tell of failed starts, and name the version of the whole application.
                line = re.sub(r" on [0-9a-f]{10}|; \d+ failed start(?s:.*)", "", one["message"])
                if shown.get(key := f"{name}/{one['name']}") != line:
                    shown[key] = line
                    say(f"{time.strftime('%H:%M:%S')}  {key}  {line}")

    return wait_for_deploy(client, result, show_event, show_progress)


def app_url(client: Client, status: Json, name: str) -> str | None:
    http, prefix = status["http_options"], status["applications"][name]["route_prefix"]
    if prefix is None or status["proxy_location"] == "Disabled":
        return None
    host = http["host"] if client.socket else client.host
    return url_of(host, http["port"], bool(http["ssl_certfile"])) + str(prefix)


def _see_through(client: Client, result: DeployResult, no_wait: bool) -> None:
    show_changes(result)
    if no_wait:
        return
    try:
        status = follow(client, result)
    except KeyboardInterrupt:
        say("\nThe change goes on. See `miniserve status`, or `miniserve rollback`.")
        raise
    for name in result["applications"]:
        app, url = status["applications"][name], app_url(client, status, name)
        if app["status"] == "UNHEALTHY":
            warn(f"{name} is unhealthy. {app['message']}")
        say(f"{name}: version {app['version']} is running{f' at {url}' if url else ''}")
        if app["watched_for_s"]:
            say(
                f"{name}: it is watched for {app['watched_for_s']:.0f} s more, and is rolled back "
                "if two of its replicas fail."
            )
