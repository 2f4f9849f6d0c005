"""Serving the file of `miniserve start --config`, and applying each change to it.

The file is applied when the instance starts, and whenever its bytes change. A controller that only
restarts leaves it alone, so that a scale or a rollback by hand stays. An application that leaves
the file is deleted. One that never was in the file is not touched.
"""

import hashlib
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import NoReturn

import anyio
import anyio.to_thread

from miniserve.config import ServeConfig, yaml_file
from miniserve.controller.admin.deploy_options import RequestedOptions
from miniserve.controller.admin.deploys import Deploys
from miniserve.controller.core import Controller
from miniserve.controller.mailbox import Mailbox
from miniserve.exceptions import ConfigError, MiniserveError

# The file is polled, because Kubernetes updates it by replacing a link to its folder.
_POLL_S = 0.5
# An import may fail for a passing reason, such as a package index that is down.
_FIRST_RETRY_S = 5
_MAX_RETRY_S = 300

log = logging.getLogger("miniserve")


class ConfigFile:
    def __init__(
        self, path: Path, controller: Controller, mailbox: Mailbox, deploys: Deploys
    ) -> None:
        self._path = path
        self._cluster = controller.cluster
        self._mailbox = mailbox
        self._deploys = deploys
        self._fingerprint = self._read_fingerprint()
        if self._fingerprint != self._cluster.record.config_file_fingerprint:
            self._await_first_apply()

    def _await_first_apply(self) -> None:
        """Keep the proxies from being ready before they have the file's applications."""
        self._cluster.is_config_pending = True
        try:
            config = yaml_file.read_options(self._path, ServeConfig)
        except ConfigError:
            return  # Reported by the first attempt to apply it.
        self._cluster.awaited_apps = [app.name for app in config.applications if app.route_prefix]

    async def run(self, wait_for_nodes: Callable[[], Awaitable[None]] | None) -> NoReturn:
        if wait_for_nodes is not None:
            await wait_for_nodes()  # New code must not be placed on a node with an old image.
        is_due = self._cluster.is_config_pending
        while True:
            async with anyio.create_task_group() as tasks:
                if is_due:
                    tasks.start_soon(self._apply_until_stored, self._fingerprint)
                await self._wait_for_change()
                tasks.cancel_scope.cancel()
            is_due = True

    async def _wait_for_change(self) -> None:
        """Wait until two reads in a row agree on new content. A file may be half written."""
        previous = self._fingerprint
        while True:
            await anyio.sleep(_POLL_S)
            latest = await anyio.to_thread.run_sync(self._read_fingerprint)
            if latest == previous != self._fingerprint:
                self._fingerprint = latest
                return
            previous = latest

    def _read_fingerprint(self) -> str:
        """A hash of the file and of this instance's folder, which differs at each start."""
        try:
            with self._path.open("rb") as file:
                content = file.read(yaml_file.MAX_BYTES + 1)
        except OSError as error:
            return str(error)
        return hashlib.sha256(self._cluster.settings.folder.encode() + content).hexdigest()

    async def _apply_until_stored(self, fingerprint: str) -> None:
        delay_s = _FIRST_RETRY_S
        while not self._cluster.is_closing:
            try:
                await self._apply(fingerprint)
                return
            except MiniserveError as error:
                reason = str(error)
            except Exception as error:  # Otherwise every later controller would end here too.
                log.exception("Applying %s raised:", self._path)
                reason = repr(error)
            await self._mailbox.ask(partial(self._note_failure, reason))
            await anyio.sleep(delay_s)
            delay_s = min(2 * delay_s, _MAX_RETRY_S)

    async def _apply(self, fingerprint: str) -> None:
        config = await anyio.to_thread.run_sync(yaml_file.read_options, self._path, ServeConfig)
        names = [app.name for app in config.applications]
        left_out = set(self._cluster.record.config_file_apps) - set(names)
        try:
            result = await self._deploys.deploy(
                config,
                {},
                RequestedOptions.parse({"message": f"from {self._path.name}"}),
                prune=False,
                remove=left_out,
                folders=self._cluster.settings.config_folders,
                on_stored=partial(self._note_success, names, fingerprint),
            )
        except ConfigError as error:
            raise yaml_file.locate(self._path, error) from None
        for warning in result["warnings"]:
            event = partial(self._cluster.record_event, "deploy", f"{self._path}: {warning}")
            self._mailbox.tell(event)

    def _note_success(self, names: list[str], fingerprint: str) -> None:
        cluster = self._cluster
        cluster.record.config_file_apps = names
        cluster.record.config_file_fingerprint = fingerprint
        cluster.store.put(cluster.record)
        cluster.is_config_pending = False
        cluster.config_error = ""
        cluster.awaited_apps = []
        cluster.is_dirty = True
        cluster.record_event("deploy", f"applied {self._path}")

    def _note_failure(self, reason: str) -> None:
        cluster = self._cluster
        cluster.is_config_pending = False
        if reason != cluster.config_error and not cluster.is_closing:
            cluster.config_error = reason
            message = f"{self._path} was not applied, so nothing has changed: {reason}"
            cluster.record_event("deploy", message)
