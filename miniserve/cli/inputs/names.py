"""Finds the application, deployment or replica that a name on the command line refers to."""

import re
from collections.abc import Iterable

from miniserve.exceptions import MiniserveError
from miniserve.instance.client import MAX_RECORDS, Client, Json

SYSTEM_PROCESSES = ("proxy", "controller", "worker", "builder")
"""The processes other than replicas that have logs."""

# The controller names a replica after its deployment, and adds a number.
_REPLICA_ID = re.compile(r"(?P<deployment>.+)-\d+")


def join_names(names: Iterable[str]) -> str:
    return ", ".join(names) or "none"


def name_error(problem: str, known: Iterable[str]) -> MiniserveError:
    """Return an error that states the problem, and lists the names that would have been right."""
    return MiniserveError(f"{problem}. There are: {join_names(known)}.")


def check_app_exists(status: Json, name: str) -> None:
    if name not in status["applications"]:
        raise name_error(f"there is no application {name!r}", status["applications"])


def named_or_only_app(client: Client, name: str | None) -> str:
    """Return `name`, or if none was given, the name of the instance's only application."""
    if name:
        return name
    names: list[str] = list(client.status()["applications"])
    if len(names) != 1:
        raise name_error("name an application", names)
    return names[0]


def find_deployment(status: Json, name: str) -> tuple[str, str]:
    """Return the application and the deployment for `DEPLOYMENT` or `APP/DEPLOYMENT`."""
    apps = status["applications"]
    owners = [app_name for app_name, app in apps.items() if name in app["deployments"]]
    if len(owners) == 1:
        return owners[0], name
    if owners:
        problem = f"several applications have a deployment {name!r}"
        raise name_error(problem, _full_names(status, owners))
    # A deployment's own name may contain a slash, so this reading comes last.
    app_name, slash, deployment_name = name.partition("/")
    if app_name and slash:
        return app_name, deployment_name
    raise name_error(f"there is no deployment {name!r}", _full_names(status, apps))


def _full_names(status: Json, app_names: Iterable[str]) -> list[str]:
    return [
        f"{app_name}/{deployment_name}"
        for app_name in app_names
        for deployment_name in status["applications"][app_name]["deployments"]
    ]


def filter_for_name(client: Client, name: str | None) -> dict[str, str]:
    """Return the `app`, `deployment` or `replica` filter that selects what has this name.

    Something that was deleted is still found, by its events or by the form of its id.
    """
    if name is None:
        return {}
    status = client.status()
    events = client.get("events", limit=MAX_RECORDS)
    app_names = list(status["applications"])
    deployment_names = sorted({deployment["name"] for deployment in _deployments(status)})

    if name in app_names or any(event["app"] == name for event in events):
        return {"app": name}
    if name in deployment_names or any(event["deployment"] == name for event in events):
        return {"deployment": name}
    app_name, _, deployment_name = name.partition("/")
    if app_name in app_names and deployment_name:
        return {"app": app_name, "deployment": deployment_name}
    if name in SYSTEM_PROCESSES or deployment_of_replica(name):
        return {"replica": name}
    raise MiniserveError(
        f"nothing is named {name!r}. Applications: {join_names(app_names)}. "
        f"Deployments: {join_names(deployment_names)}."
    )


def select(client: Client, name: str | None, **filters: str | None) -> dict[str, str]:
    """Combine a command's NAME, which may be `APP/DEPLOYMENT`, with its flags that select."""
    given = {key: value for key, value in filters.items() if value is not None}
    return filter_for_name(client, name) | given


def without_replica(filters: dict[str, str]) -> dict[str, str]:
    """Select a replica's deployment in its place.

    A system process has no deployment, and the head then refuses its name and lists the right ones.
    """
    others = dict(filters)
    replica_id = others.pop("replica", None)
    if replica_id is not None:
        others["deployment"] = deployment_of_replica(replica_id) or replica_id
    return others


def deployment_of_replica(replica_id: str) -> str | None:
    """Return the deployment that a replica's id names, or None if this is not such an id.

    The id is all that is left of a replica that died without writing a log line.
    """
    match = _REPLICA_ID.fullmatch(replica_id)
    if match is None:
        return None
    return match["deployment"]


def live_replicas(status: Json) -> list[str]:
    """Return the id of each replica in the status."""
    return [
        replica["replica_id"]
        for deployment in _deployments(status)
        for replica in deployment["replicas"]
    ]


def _deployments(status: Json) -> list[Json]:
    deployments: list[Json] = []
    for app in status["applications"].values():
        deployments += app["deployments"].values()
    return deployments
