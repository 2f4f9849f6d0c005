"""The one version id that people see: the application's.

The controller tells replicas apart by their deployment's version, which is another hash. Tables,
metrics and the access log show the application's version in its place.
"""

from collections.abc import Callable

from miniserve.controller.records import AppRecord

FindAppVersion = Callable[[str], str | None]
"""`app_version`, for the present record of one application."""


def app_version(record: AppRecord, deployment_version: str) -> str | None:
    """The application's version that a deployment's version is part of. None if it is forgotten.

    A deployment that an update leaves alone is part of both versions. It counts as the old one
    until the rollout has finished, so that all replicas of an application at rest show one id.
    """
    specs = [record.stable, record.spec, record.previous_stable]
    specs += [deploy.spec for deploy in reversed(record.history)]
    for spec in specs:
        if spec and any(part.version == deployment_version for part in spec.deployments):
            return spec.version
    return None
