"""Turns a config into specs, by asking the head's worker to run a builder for each application.

The builder is a separate process, so the controller never imports the user's code.
"""

from dataclasses import dataclass, field
from typing import Any, cast

import anyio
import anyio.to_thread

from miniserve.app.snapshot.capture import capture_app
from miniserve.config import ApplicationConfig, ServeConfig
from miniserve.config.base import LENIENT
from miniserve.controller.admin.specs import apply_config
from miniserve.controller.core import Controller
from miniserve.controller.mailbox import Mailbox
from miniserve.exceptions import ConfigError, DeployFailedError, MiniserveError
from miniserve.spec import HEAD_NODE, AppSpec, Source
from miniserve.wire.channel import Channel
from miniserve.wire.messages import Build

# A last resort. The worker's own limits on pip and on the import are shorter.
_BUILD_TIMEOUT_S = 3600
# A controller that has just started may get a request before the head's worker has connected.
_HEAD_CONNECT_TIMEOUT_S = 10


@dataclass
class BuildResult:
    """What the builders found in one config."""

    specs: list[AppSpec] = field(default_factory=list)
    """One for each application, in the order of the config."""
    warnings: list[str] = field(default_factory=list)
    added_files: list[str] = field(default_factory=list)
    """As in `DeployResult`."""


class Builds:
    """Runs the builds of deploys and of `miniserve build`. It stores no spec."""

    def __init__(self, controller: Controller, mailbox: Mailbox) -> None:
        self._controller = controller
        self._cluster = controller.cluster
        self._mailbox = mailbox

    async def build(self, config: ServeConfig, sources: dict[str, Source]) -> BuildResult:
        """Build all applications concurrently. If several fail, one error lists them all.

        `sources` describes the code that the client has uploaded, by application.
        """
        result = BuildResult()
        specs: dict[int, AppSpec] = {}
        errors: dict[int, MiniserveError] = {}

        async def build_app(index: int, app: ApplicationConfig) -> None:
            try:
                answer = await self._run_builder(app, sources.get(app.name))
                built = AppSpec.model_validate(answer["spec"], context=LENIENT)
                spec = apply_config(built, app)
            except MiniserveError as error:
                errors[index] = error
                return
            spec.logging_config = app.logging_config or config.logging_config
            specs[index] = spec
            result.warnings += answer["warnings"]
            result.added_files += answer["added_files"]

        async with anyio.create_task_group() as tasks:
            for index, app in enumerate(config.applications):
                tasks.start_soon(build_app, index, app)
        if errors:
            raise _one_error(errors, config)
        result.specs = [specs[index] for index in sorted(specs)]
        return result

    async def _run_builder(self, app: ApplicationConfig, source: Source | None) -> dict[str, Any]:
        """Return the value of the builder's answer."""
        if source is None:
            source = await self._capture_on_head(app)
        source = source.model_copy(
            update={
                "import_path": app.import_path,
                "args": app.args,
                "env_vars": app.runtime_env.env_vars,
            }
        )
        try:
            head = await self._head_channel()
            answer: dict[str, Any] = await head.ask(
                Build(app=app.name, source=source), _BUILD_TIMEOUT_S
            )
        except OSError:  # A lost link, or a timeout.
            raise MiniserveError("the head's worker did not answer.") from None
        return answer

    async def _head_channel(self) -> Channel:
        """Wait for the head's worker to be connected. Raises TimeoutError if it is not."""
        with anyio.fail_after(_HEAD_CONNECT_TIMEOUT_S):
            while True:
                head = self._cluster.nodes.get(HEAD_NODE)
                if head and head.channel:
                    return cast(Channel, head.channel)
                await self._mailbox.next_step()

    async def _capture_on_head(self, app: ApplicationConfig) -> Source:
        """Snapshot the code of an application that came without an upload, from the head's disk."""
        folders = self._code_folders(app.name)
        capture = await anyio.to_thread.run_sync(capture_app, app.model_dump(), folders)

        def store_blobs() -> None:
            for data in capture.blobs:
                self._cluster.store.put_blob(data)

        await self._mailbox.ask(store_blobs)
        return Source(**capture.source)

    def _code_folders(self, app_name: str) -> list[str]:
        """Return where the application's code was before, then where the instance started."""
        folders = [self._cluster.settings.cwd]
        app = self._controller.apps.get(app_name)
        if app:
            source = app.record.spec.deployments[-1].source
            if source.folder and not source.is_working_dir:
                folders.insert(0, source.folder)
        return folders


def _one_error(errors: dict[int, MiniserveError], config: ServeConfig) -> MiniserveError:
    """Combine the errors of the applications at these indexes. The first decides the class."""
    problems = []
    for index in sorted(errors):
        problems += _problems_in_app(errors[index], index, config.applications[index])
    combined = ConfigError.combine(problems)
    if isinstance(errors[min(errors)], ConfigError):
        return combined
    return DeployFailedError(str(combined))


def _problems_in_app(
    error: MiniserveError, index: int, app: ApplicationConfig
) -> list[ConfigError]:
    """Name the application in each message, and make each config path start at the top."""
    if not isinstance(error, ConfigError):
        error = ConfigError(str(error))
    problems = []
    for problem in error.problems:
        path_in_app = problem.path or ("import_path",)
        message = f"application {app.name}: {problem}"
        problems.append(ConfigError(message, ("applications", index, *path_in_app)))
    return problems
