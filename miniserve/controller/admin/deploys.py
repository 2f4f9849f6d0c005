"""Every change to applications. A deploy builds its apps first, then changes all or none."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, cast

import anyio
import anyio.to_thread

from miniserve.app import archive
from miniserve.config import ApplicationConfig, HTTPOptions, ServeConfig, options_that_restart
from miniserve.config.base import LENIENT
from miniserve.controller.admin.change_order import Change, ChangeOrder, PendingChange
from miniserve.controller.admin.spec_diff import differences
from miniserve.controller.admin.specs import check_prefixes, completed, overridden, warnings_about
from miniserve.controller.core import Controller
from miniserve.controller.mailbox import Mailbox
from miniserve.controller.records import AppRecord
from miniserve.exceptions import ConfigError, DeployFailedError, MiniserveError
from miniserve.spec import HEAD_NODE, AppSpec, Source
from miniserve.wire.channel import Channel
from miniserve.wire.messages import Build

# The worker's own limits on pip and on the import come first.
_BUILD_TIMEOUT_S = 3600

Result = dict[str, Any]


class Deploys:
    def __init__(self, controller: Controller, mailbox: Mailbox) -> None:
        self._controller = controller
        self._cluster = controller.cluster
        self._mailbox = mailbox
        self._order = ChangeOrder()

    async def deploy(
        self,
        config: ServeConfig,
        sources: dict[str, Source],
        has_left: Callable[[], Awaitable[bool]] | None = None,
        *,
        prune: bool,
        dry_run: bool,
        elapsed_s: float = 0,
    ) -> Result:
        """`elapsed_s` is how long the client spent on this deploy before it sent the request."""
        # A dry run claims no application, so no later change cancels it.
        claimed = [] if dry_run else [app.name for app in config.applications]
        change = Change.requested(
            "pruning deploy" if prune else "deploy",
            claimed,
            elapsed_s,
            prunes=prune,
            sets_http_options=bool(config.http_options.model_fields_set),
        )
        with self._order.pending(change) as pending:
            with pending.build_scope:
                specs, warnings = await self.build(config, sources)
            pending.raise_if_overtaken()
            if has_left and await has_left():
                raise MiniserveError("the client left during the build, so nothing was deployed.")

            def apply() -> Result:
                result = self._apply(specs, pending, dry_run=dry_run)
                result["warnings"] += warnings + self._ignored(config)
                if change.sets_http_options and pending.has_outdated_http_options:
                    result["warnings"].append("a later deploy set http_options, so those stay.")
                else:
                    result["http_options"] = self._set_http_options(config.http_options, dry_run)
                return result

            return await self._mailbox.ask(apply)

    async def deploy_specs(self, specs: Sequence[AppSpec], elapsed_s: float = 0) -> Result:
        """For `serve.run`, which has described its applications itself."""
        change = Change.requested("serve.run", [spec.name for spec in specs], elapsed_s)
        with self._order.pending(change) as pending:
            return await self._mailbox.ask(lambda: self._apply(specs, pending))

    async def alter(self, kind: str, name: str, altered: Callable[[AppRecord], AppSpec]) -> Result:
        change = Change.requested(kind, [name])

        def apply() -> Result:
            record = self._controller.app(name).record
            if record.phase == "deleting":
                raise MiniserveError(f"application {name} is being deleted.")
            result = self._commit([altered(record)], [], dry_run=False)
            self._order.record(change)
            return result

        return await self._mailbox.ask(apply)

    async def delete(self, name: str) -> None:
        change = Change.requested("delete", [name])

        def apply() -> None:
            awaits_first_deploy = name not in self._controller.apps and self._order.is_pending(name)
            if not awaits_first_deploy:
                self._controller.apply([], [self._controller.app(name).name])
            self._order.record(change)

        await self._mailbox.ask(apply)

    async def delete_all(self) -> None:
        change = Change.requested("delete of all applications", [], prunes=True)

        def apply() -> None:
            self._controller.apply([], [*self._controller.apps])
            self._order.record(change)

        await self._mailbox.ask(apply)

    async def build(
        self, config: ServeConfig, sources: dict[str, Source]
    ) -> tuple[list[AppSpec], list[str]]:
        specs: dict[int, AppSpec] = {}
        faults: dict[int, MiniserveError] = {}
        warnings: list[str] = []

        async def build_one(index: int, app: ApplicationConfig) -> None:
            try:
                built = await self._run_builder(app, sources.get(app.name), warnings)
                specs[index] = overridden(built, app)
                specs[index].logging_config = app.logging_config or config.logging_config
            except ConfigError as error:
                path: Any = ("applications", index, *(error.path or ["import_path"]))
                faults[index] = ConfigError(f"application {app.name}: {error}", path)
            except MiniserveError as error:
                faults[index] = DeployFailedError(f"application {app.name}: {error}")

        async with anyio.create_task_group() as tasks:
            for index, app in enumerate(config.applications):
                tasks.start_soon(build_one, index, app)
        if faults:
            raise faults[min(faults)]
        return [specs[index] for index in sorted(specs)], warnings

    async def _run_builder(
        self, app: ApplicationConfig, source: Source | None, warnings: list[str]
    ) -> AppSpec:
        given = {"import_path": app.import_path, "args": app.args}
        source = source or await self._capture(app)
        source = source.model_copy(update=given | {"env_vars": app.runtime_env.env_vars})
        with anyio.move_on_after(10):
            while not getattr(self._cluster.nodes.get(HEAD_NODE), "channel", None):
                await anyio.sleep(0.02)
        try:
            head = cast(Channel, self._cluster.nodes[HEAD_NODE].channel)
            answer = await head.ask(Build(app=app.name, source=source), _BUILD_TIMEOUT_S)
        except (OSError, KeyError, AttributeError):
            raise MiniserveError("the head's worker did not answer.") from None
        warnings += answer["warnings"]
        return AppSpec.model_validate(answer["spec"], context=LENIENT)

    async def _capture(self, app: ApplicationConfig) -> Source:
        """A config that came alone names code on the head: where it was, or where that started."""
        cluster, present = self._cluster, self._controller.apps.get(app.name)
        folders = [cluster.settings.cwd]
        if present and not (was := present.record.spec.deployments[-1].source).is_working_dir:
            folders.insert(0, was.folder or folders[0])
        kept: list[bytes] = []
        fields = await anyio.to_thread.run_sync(
            archive.capture, app.model_dump(), folders, kept.append
        )
        await self._mailbox.ask(lambda: [cluster.store.put_blob(data) for data in kept])
        return Source(**fields)

    def _apply(
        self, built: Sequence[AppSpec], pending: PendingChange, *, dry_run: bool = False
    ) -> Result:
        pending.raise_if_overtaken()
        specs = []
        for spec in built:
            spec.logging_config = spec.logging_config or self._cluster.settings.logging_config
            specs.append(completed(spec, self._present(spec.name)))
        names = {spec.name for spec in specs}
        left_out = []
        if pending.change.prunes:
            left_out = [name for name in self._controller.apps if name not in names]
        removed = [name for name in left_out if name not in pending.apps_changed_later]
        result = self._commit(specs, removed, dry_run)
        if not dry_run:
            self._order.record(pending.change)
        result["warnings"] += [text for spec in specs for text in warnings_about(spec)]
        result["warnings"] += [
            f"application {name} was changed by a later request, so it is not pruned."
            for name in left_out
            if name not in removed
        ]
        return result

    def _set_http_options(self, given: HTTPOptions, dry_run: bool) -> list[str]:
        """Returns what changes. A config without any leaves them alone."""
        cluster = self._cluster
        if not given.model_fields_set:
            return []
        options = HTTPOptions.parse(given.model_dump(exclude={*options_that_restart(given)}))
        was, now = (
            cluster.http_options,
            cluster.settings.http_options.with_overrides(options.model_dump()),
        )
        if not dry_run:
            cluster.set_http_options(options)
            cluster.is_dirty = True
        return [
            f"{key} {old} → {getattr(now, key)}" for key, old in was if old != getattr(now, key)
        ]

    def _ignored(self, config: ServeConfig) -> list[str]:
        settings = self._cluster.settings
        pairs = (config, settings), (config.http_options, settings.http_options)
        return [
            f"{key} takes effect only when an instance starts, so it is ignored."
            for given, running in pairs
            for key, value in options_that_restart(given).items()
            if value not in (getattr(running, key), 0)  # Any port will do for port 0.
        ]

    def _present(self, name: str) -> AppSpec | None:
        app = self._controller.apps.get(name)
        return app.record.spec if app and app.record.phase not in ("failed", "deleting") else None

    def _commit(self, specs: Sequence[AppSpec], removed: list[str], dry_run: bool) -> Result:
        controller, names = self._controller, {spec.name for spec in specs}
        staying = {name: app.record for name, app in controller.apps.items()}
        check_prefixes(specs, {k: v for k, v in staying.items() if k not in {*names, *removed}})
        found = {spec.name: differences(self._present(spec.name), spec) for spec in specs}
        last_event = self._cluster.events[-1].id if self._cluster.events else 0
        if not dry_run:
            controller.apply([spec for spec in specs if found[spec.name]], removed)
            for spec in specs:
                if not found[spec.name]:
                    controller.apps[spec.name].confirm(spec)
        results: dict[str, Result] = {
            spec.name: {"version": spec.version, "changes": found[spec.name], "deploy": None}
            for spec in specs
        }
        for name in () if dry_run else names:
            if (record := controller.apps[name].record).phase == "deploying":
                results[name]["deploy"] = record.history[-1].number
        others = {"removed": removed, "http_options": [], "warnings": [], "last_event": last_event}
        return {"applications": results} | others
