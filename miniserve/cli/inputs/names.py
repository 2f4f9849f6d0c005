"""Looks up the names that the user typed."""

import re

from miniserve.exceptions import MiniserveError
from miniserve.instance.client import Client, Json


def _only_app(client: Client) -> str:
    names: list[str] = list(client.status()["applications"])
    if len(names) != 1:
        raise MiniserveError(f"name an application. There are: {', '.join(names) or 'none'}.")
    return names[0]


_MAX_LIMIT = 10_000

_PROCESSES = ("proxy", "controller", "worker", "builder")


def _deployments(status: Json) -> list[Json]:
    return [one for app in status["applications"].values() for one in app["deployments"].values()]


def _resolve(client: Client, name: str | None) -> Json:
    """What kind of thing a bare name is. One that was deleted is still known by its events."""
    if name is None:
        return {}
    status, past = client.status(), client.get("events", limit=_MAX_LIMIT)
    live = {
        "app": list(status["applications"]),
        "deployment": sorted({one["name"] for one in _deployments(status)}),
    }
    for kind, names in live.items():
        if name in names or any(event[kind] == name for event in past):
            return {kind: name}
    if name in _PROCESSES or re.fullmatch(r".+-\d+", name):
        return {"replica": name}
    apps, deployments = (", ".join(names) or "none" for names in live.values())
    raise MiniserveError(
        f"nothing is named {name!r}. Applications: {apps}. Deployments: {deployments}."
    )
