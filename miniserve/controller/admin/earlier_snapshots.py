"""Keeps a version that an earlier release deployed, when its code is deployed again unchanged.

That release took another snapshot of the same code. It had no extra archives, and it kept the
`.git` file of a worktree in a working_dir.
"""

from miniserve.app import archive
from miniserve.controller.records import AppRecord
from miniserve.controller.store import Store
from miniserve.spec import AppSpec, DeploymentSpec, Source


def keep_unchanged_versions(spec: AppSpec, record: AppRecord, store: Store) -> AppSpec:
    """Give each deployment of a finalized spec its running snapshot, if that has the same code."""
    deployments = []
    for new in spec.deployments:
        running = record.spec.find(new.name)
        kept = new
        if (
            running
            and running.version != new.version
            and _is_same_code(new, running, record, store)
        ):
            source = _with_snapshot_of(running.source, new.source)
            candidate = new.model_copy(update={"source": source}).with_version(new.restarts)
            if candidate.version == running.version:
                kept = candidate
        deployments.append(kept)
    return spec.model_copy(update={"deployments": deployments})


def _is_same_code(
    new: DeploymentSpec, running: DeploymentSpec, record: AppRecord, store: Store
) -> bool:
    old = running.source
    changed_at = new.source.extras_changed_at
    if old.extras_changed_at is not None or changed_at is None:
        return False
    # The running replicas read the code of the extra archives from the disk.
    if changed_at >= _first_deployed_at(running, record):
        return False
    if new.source.extra_archives and not set(new.source.sys_path) <= set(old.sys_path):
        return False
    if new.source.archive == old.archive:
        return True
    if not old.is_working_dir or not old.archive:
        return False
    data = store.blob(old.archive)
    return bool(data and archive.blob_name(archive.without_git_files(data)) == new.source.archive)


def _with_snapshot_of(old: Source, new: Source) -> Source:
    fields = old.model_dump(include={"archive", "extra_archives", "extras_changed_at"})
    return new.model_copy(update=fields)


def _first_deployed_at(deployment: DeploymentSpec, record: AppRecord) -> float:
    """The time of the first deploy of this version, or 0 if the history no longer has one."""
    for deploy in record.history:
        deployed = deploy.spec.find(deployment.name)
        if deployed is not None and deployed.version == deployment.version:
            return deploy.time
    return 0
