"""Turns a config into specs, by asking the head's worker to run a builder for each application.

The builder is a separate process, so the controller never imports the user's code.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import anyio
import anyio.to_thread

from miniserve.app.keys_file import read_keys
from miniserve.app.snapshot.capture import capture_app, python_path, resolve_path
from miniserve.config import ApplicationConfig, ServeConfig
from miniserve.config.base import LENIENT
from miniserve.controller.admin.scaling_options import apply_capacity
from miniserve.controller.admin.specs import apply_config
from miniserve.controller.core import Controller
from miniserve.controller.custom_policies import question_for
from miniserve.controller.mailbox import Mailbox
from miniserve.exceptions import ConfigError, DeployFailedError, MiniserveError
from miniserve.spec import HEAD_NODE, ApiKeys, AppSpec, Source
from miniserve.wire.channel import Channel
from miniserve.wire.messages import Build, CallInApp

# A last resort. The worker's own limits on pip and on the import are shorter.
_BUILD_TIMEOUT_S = 3600
# A controller that has just started may get a request before the head's worker has connected.
_HEAD_CONNECT_TIMEOUT_S = 10
# Each import may take hundreds of megabytes, and more imports than cores finish no sooner.
_MIN_BUILDS_AT_ONCE = 2
_MAX_BUILDS_AT_ONCE = 4

Uploads = set[tuple[str, str]]
"""The blobs that were uploaded for one request, each with the name of its application."""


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

    async def build(
        self,
        config: ServeConfig,
        sources: dict[str, Source],
        uploads: Uploads,
        folders: Sequence[str] = (),
    ) -> BuildResult:
        """Build all applications, a few at a time. If several fail, one error lists them all.

        `sources` describes the code that the client has uploaded, by application. Other code is
        looked for on the head, in `folders` if there are any. Every blob is added to `uploads`.
        """
        for name, source in sources.items():
            uploads.update(_uploads_of(name, source))
        at_once = min(max(os.cpu_count() or 1, _MIN_BUILDS_AT_ONCE), _MAX_BUILDS_AT_ONCE)
        slots = anyio.Semaphore(at_once)
        result = BuildResult()
        specs: dict[int, AppSpec] = {}
        errors: dict[int, MiniserveError] = {}

        async def build_app(index: int, app: ApplicationConfig) -> None:
            try:
                async with slots:
                    source = sources.get(app.name) or await self._capture_on_head(app, folders)
                    uploads.update(_uploads_of(app.name, source))
                    answer = await self._run_builder(app, source)
                built = AppSpec.model_validate(answer["spec"], context=LENIENT)
                uploads.update(_uploads_of(app.name, built.deployments[-1].source))
                spec = apply_config(built, app)
            except MiniserveError as error:
                errors[index] = error
                return
            spec.logging_config = app.logging_config or config.logging_config
            if config.target_capacity is not None:
                apply_capacity(spec, config.target_capacity)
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

    async def _run_builder(self, app: ApplicationConfig, source: Source) -> dict[str, Any]:
        """Return the value of the builder's answer."""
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

    async def call_in_app(self, question: CallInApp) -> Any:
        try:
            return await (await self._head_channel()).ask(question, _BUILD_TIMEOUT_S)
        except OSError:  # A lost link, or a timeout.
            raise MiniserveError("the head's worker did not answer.") from None

    async def check_policies(self, specs: Sequence[AppSpec]) -> None:
        """Raise ConfigError if an autoscaling policy cannot be imported."""
        for spec in specs:
            for deployment in spec.deployments:
                question = question_for(spec.name, deployment)
                if question is None:
                    continue
                try:
                    await self.call_in_app(question)
                except MiniserveError as error:
                    subject = f"the autoscaling policy {question.setup['policy_function']}"
                    raise ConfigError(f"{subject} cannot be loaded: {error}") from None

    async def read_api_keys(
        self, config: ServeConfig, given: Mapping[str, ApiKeys], folders: Sequence[str]
    ) -> dict[str, ApiKeys]:
        """The keys of each application that has an `api_keys_file`, from `given` or that file."""
        keys = {}
        for index, app in enumerate(config.applications):
            if app.api_keys_file is None:
                continue
            path = resolve_path(app.api_keys_file, folders or self._code_folders(app.name))
            try:
                found = given.get(app.name) or await anyio.to_thread.run_sync(read_keys, path)
            except ConfigError as error:
                raise ConfigError(str(error), ["applications", index, "api_keys_file"]) from None
            keys[app.name] = found
        return keys

    async def _capture_on_head(self, app: ApplicationConfig, folders: Sequence[str]) -> Source:
        """Snapshot the code of an application that came without an upload, from the head's disk."""
        sys_path = python_path() if folders else []
        folders = folders or self._code_folders(app.name)
        capture = await anyio.to_thread.run_sync(capture_app, app.model_dump(), folders, sys_path)

        def store_blobs() -> None:
            for data in capture.blobs:
                self._controller.registry.blobs.upload(data)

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


def _uploads_of(app_name: str, source: Source) -> Uploads:
    return {
        (app_name, name)
        for name in [source.archive, *source.extra_archives, *source.py_modules]
        if name
    }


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
