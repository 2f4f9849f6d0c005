"""Counts the replicas behind a load test's URL, if it belongs to the user's own instance."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from yarl import URL

from miniserve.exceptions import MiniserveError
from miniserve.tools.load.results import Results

# A little shorter than the interval between samples, so that each has a fresh count.
_POLL_INTERVAL_S = 0.4

_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


def count_replicas(status: dict[str, Any], url: URL, *, every_app: bool = False) -> int | None:
    """The running replicas of the application behind `url`, or None if the instance has none there.

    `every_app` counts all applications with a route prefix, for a trace that has its own paths.
    """
    if not _is_served_by_instance(url, status):
        return None
    apps = [app for app in status["applications"].values() if app["route_prefix"]]
    if not every_app:
        apps = [app for app in apps if _is_under_prefix(url.path, app["route_prefix"])]
    if not apps:
        return None
    if every_app:
        return sum(_count_running(app) for app in apps)
    # As in the proxy, the longest prefix wins.
    return _count_running(max(apps, key=lambda app: len(app["route_prefix"])))


def _is_served_by_instance(url: URL, status: dict[str, Any]) -> bool:
    http_options = status["http_options"]
    admin_host, _, _ = status["address"].rpartition(":")
    hosts = (*_LOOPBACK_HOSTS, http_options.get("host"), admin_host)
    return url.host in hosts and url.port == http_options["port"]


def _is_under_prefix(path: str, route_prefix: str) -> bool:
    return f"{path}/".startswith(route_prefix.rstrip("/") + "/")


def _count_running(app: dict[str, Any]) -> int:
    count = 0
    for deployment in app["deployments"].values():
        states = [replica["state"] for replica in deployment["replicas"]]
        count += states.count("RUNNING")
    return count


@contextmanager
def watching_replicas(results: Results, url: URL, *, every_app: bool) -> Iterator[None]:
    """Keep `results.replicas` current. It polls from a thread, because the client blocks."""
    from miniserve.instance.client import Client

    done = threading.Event()

    def fetch_count() -> int | None:
        try:
            client = Client.find()
            if client is None:
                return None
            return count_replicas(client.status(), url, every_app=every_app)
        except (MiniserveError, OSError):
            return None

    def poll() -> None:
        while not done.is_set():
            results.replicas = fetch_count()
            done.wait(_POLL_INTERVAL_S)

    # A daemon, so that a controller that hangs cannot hold up the report.
    threading.Thread(target=poll, daemon=True).start()
    try:
        yield
    finally:
        done.set()
