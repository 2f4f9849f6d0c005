"""Carries out every request that changes applications.

A deploy has two parts. First its applications are built (`builds.py`), which can take minutes and
changes nothing. Then one mailbox action checks the specs and stores all of them or none. The
controller's loop does the rollout afterwards. A scale, restart, rollback or delete has only the
second part. `change_order.py` keeps a slow deploy from undoing a later request.
"""

import contextlib
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence

from miniserve.config import HTTPOptions, ServeConfig, options_that_restart
from miniserve.controller.admin.api_keys import set_api_keys
from miniserve.controller.admin.builds import BuildResult, Builds, Uploads
from miniserve.controller.admin.change_order import Change, ChangeOrder, PendingChange
from miniserve.controller.admin.deploy_options import (
    RequestedOptions,
    ignored_canary_warnings,
    refuse_checks_without_http,
)
from miniserve.controller.admin.earlier_snapshots import keep_unchanged_versions
from miniserve.controller.admin.grpc_setup import GrpcSetup
from miniserve.controller.admin.spec_diff import diff_specs
from miniserve.controller.admin.specs import batch_size_warnings, check_route_prefixes, finalize
from miniserve.controller.core import Controller
from miniserve.controller.mailbox import Mailbox
from miniserve.controller.records import AppRecord
from miniserve.exceptions import MiniserveError
from miniserve.instance.deploy_result import AppResult, DeployResult
from miniserve.spec import ApiKeys, AppSpec, GrpcSpec, Source


class Deploys:
    """Has one async method for each kind of request. The private methods run in the mailbox."""

    def __init__(self, controller: Controller, mailbox: Mailbox) -> None:
        self._controller = controller
        self._cluster = controller.cluster
        self._mailbox = mailbox
        self._builds = Builds(controller, mailbox)
        self._grpc = GrpcSetup(self._cluster, self._builds)
        self._order = ChangeOrder()

    async def deploy(
        self,
        config: ServeConfig,
        sources: dict[str, Source],
        options: RequestedOptions,
        *,
        prune: bool,
        spares_imperative: bool = False,
        dry_run: bool = False,
        elapsed_s: float = 0,
        is_client_gone: Callable[[], Awaitable[bool]] | None = None,
        api_keys: Mapping[str, ApiKeys] | None = None,
        remove: Collection[str] = (),
        folders: Sequence[str] = (),
        on_stored: Callable[[], None] = lambda: None,
    ) -> DeployResult:
        """Build a config and store it. `prune` deletes the applications that it leaves out.

        With `spares_imperative`, it does not delete those from `serve.run`.
        `api_keys` has those that the client has read. Other files of keys are read on the head.
        `elapsed_s` is how long the client spent on this deploy before it sent the request.
        The last three are for the instance's config file: applications to delete in any case,
        the `folders` of `Builds.build`, and what else to do in the action that stores the deploy.
        """
        # A dry run claims no application, so no later change cancels it.
        claimed_apps = [] if dry_run else [app.name for app in config.applications]
        change = Change.requested(
            "pruning deploy" if prune else "deploy",
            claimed_apps,
            elapsed_s,
            prunes=prune,
            spares_imperative=spares_imperative,
            sets_http_options=bool(config.http_options.model_fields_set),
        )
        with self._ending_uploads() as uploads, self._order.pending(change) as pending:
            with pending.build_scope:
                keys = await self._builds.read_api_keys(config, api_keys or {}, folders)
                built = await self._builds.build(config, sources, uploads, folders)
                await self._builds.check_policies(built.specs)
                grpc = None
                if config.grpc_options is not None:
                    grpc = await self._grpc.prepare(config.grpc_options, built.specs, folders)
            pending.raise_if_overtaken()
            if is_client_gone and await is_client_gone():
                raise MiniserveError("the client left during the build, so nothing was deployed.")
            for spec in built.specs:
                spec.deploy_options = options.for_app(spec)

            def store() -> DeployResult:
                result = self._store_deploy(built.specs, keys, pending, remove, dry_run=dry_run)
                if not dry_run:
                    self._store_instance_options(config, grpc)
                on_stored()
                result["warnings"] += built.warnings
                if built.added_files:
                    result["added_files"] = built.added_files
                result["warnings"] += self._ignored_option_warnings(config)
                if change.sets_http_options and pending.has_outdated_http_options:
                    result["warnings"].append("a later deploy set http_options, so those stay.")
                elif change.sets_http_options:
                    result["http_options"] = self._set_http_options(config.http_options, dry_run)
                return result

            result = await self._mailbox.ask(store)
        if grpc is not None and not dry_run:
            result["warnings"] += await self._grpc.wait_until_listening(grpc)
        return result

    def _store_instance_options(self, config: ServeConfig, grpc: GrpcSpec | None) -> None:
        record = self._cluster.record
        capacity = config.target_capacity if config.applications else record.target_capacity
        if (grpc or record.grpc, capacity) != (record.grpc, record.target_capacity):
            record.grpc = grpc or record.grpc
            record.target_capacity = capacity
            self._cluster.store.put(record)
            self._cluster.is_dirty = True

    async def deploy_specs(self, specs: Sequence[AppSpec], elapsed_s: float) -> DeployResult:
        """Store specs that need no build, because `serve.run` has made them itself."""
        names = [spec.name for spec in specs]
        change = Change.requested("serve.run", names, elapsed_s, is_imperative=True)
        with self._ending_uploads() as uploads, self._order.pending(change) as pending:
            for spec in specs:
                uploads.update((spec.name, blob) for one in spec.deployments for blob in one.blobs)
            await self._builds.check_policies(specs)
            return await self._mailbox.ask(lambda: self._store_deploy(specs, {}, pending))

    async def build(self, config: ServeConfig, sources: dict[str, Source]) -> BuildResult:
        """Build a config, and store nothing."""
        with self._ending_uploads() as uploads:
            return await self._builds.build(config, sources, uploads)

    @contextlib.contextmanager
    def _ending_uploads(self) -> Iterator[Uploads]:
        """The block lists its request's uploads. Afterwards only a stored spec keeps them."""
        uploads: Uploads = set()
        try:
            yield uploads
        finally:
            names = [name for _, name in uploads]
            self._mailbox.tell(lambda: self._controller.registry.blobs.end_uploads(names))

    async def edit(
        self, kind: str, app_name: str, next_spec: Callable[[AppRecord], AppSpec]
    ) -> DeployResult:
        """Store a spec that is derived from an application's record. `kind` names the request."""
        change = Change.requested(kind, [app_name])

        def store() -> DeployResult:
            record = self._controller.app(app_name).record
            if record.phase == "deleting":
                raise MiniserveError(f"application {app_name} is being deleted.")
            result = self._store_specs([next_spec(record)], removed=[], dry_run=False)
            self._order.record(change)
            return result

        return await self._mailbox.ask(store)

    async def decide(self, app_name: str, decision: Callable[[], None]) -> DeployResult:
        """Carry out a decision about an application's canary or check. It stores no new spec."""

        def store() -> DeployResult:
            deploy = self._controller.app(app_name).record.history[-1]
            app_result = AppResult(version=deploy.spec.version, changes=[], deploy=deploy.number)
            result = self._result({app_name: app_result}, removed=[])
            decision()
            return result

        return await self._mailbox.ask(store)

    async def delete(self, app_name: str) -> None:
        """Delete an application, or cancel its first deploy."""
        change = Change.requested("delete", [app_name])

        def store() -> None:
            if app_name in self._controller.apps:
                self._controller.apply([], [app_name])
                self._order.record(change)
                return
            # A first deploy that is still uploading is not known yet. Recording the delete
            # cancels that deploy when it arrives, though the answer here is "no such application".
            is_building = self._order.is_pending(app_name)
            self._order.record(change)
            if not is_building:
                self._controller.app(app_name)  # Raises UnknownNameError.

        await self._mailbox.ask(store)

    async def delete_all(self) -> None:
        change = Change.requested("delete of all applications", [], prunes=True)

        def store() -> None:
            self._controller.apply([], list(self._controller.apps))
            self._order.record(change)

        await self._mailbox.ask(store)

    def _store_deploy(
        self,
        built_specs: Sequence[AppSpec],
        api_keys: Mapping[str, ApiKeys],
        pending: PendingChange,
        remove: Collection[str] = (),
        *,
        dry_run: bool = False,
    ) -> DeployResult:
        """Finalize and store the specs of a deploy, and delete what it prunes."""
        pending.raise_if_overtaken()
        specs = []
        for spec in built_specs:
            spec.logging_config = spec.logging_config or self._cluster.settings.logging_config
            current = self._current_spec(spec.name)
            finalized = finalize(spec, current)
            if current is not None:
                record = self._controller.apps[spec.name].record
                finalized = keep_unchanged_versions(finalized, record, self._cluster.store)
            specs.append(finalized)

        names = {spec.name for spec in specs}
        left_out = [
            name
            for name, app in self._controller.apps.items()
            if name not in names
            and (name in remove or pending.change.prunes_kind(app.record.spec.config is None))
        ]
        removed = [name for name in left_out if name not in pending.apps_changed_later]
        spared = [name for name in left_out if name in pending.apps_changed_later]

        result = self._store_specs(specs, removed, dry_run)
        set_api_keys(self._controller, specs, api_keys, result, dry_run)
        if not dry_run:
            self._order.record(pending.change)
        warnings = result["warnings"]
        for spec in specs:
            warnings += batch_size_warnings(spec)
        for name in spared:
            warnings.append(
                f"application {name} was changed by a later request, so it is not pruned."
            )
        return result

    def _store_specs(
        self, specs: Sequence[AppSpec], removed: list[str], dry_run: bool
    ) -> DeployResult:
        """Store the specs that differ from the current ones, and delete the `removed` apps."""
        apps = self._controller.apps
        staying = {name: app.record for name, app in apps.items() if name not in removed}
        check_route_prefixes(specs, staying)

        app_results = {
            spec.name: AppResult(
                version=spec.version,
                changes=diff_specs(self._current_spec(spec.name), spec),
                deploy=None,
            )
            for spec in specs
        }
        result = self._result(app_results, removed)
        changed = [spec for spec in specs if app_results[spec.name]["changes"]]
        unchanged = [spec for spec in specs if not app_results[spec.name]["changes"]]
        refuse_checks_without_http(changed, self._cluster.settings.proxy_location)
        for spec in unchanged:
            if apps[spec.name].record.canary is not None:
                app_results[spec.name]["continues_canary"] = True
        if dry_run:
            return result

        self._controller.apply(changed, removed)
        for spec in changed:
            result["warnings"] += ignored_canary_warnings(spec, apps[spec.name].record)
        for spec in unchanged:
            apps[spec.name].confirm(spec)
        # An unchanged application may be in the middle of an earlier deploy of the same spec.
        # The client then waits for that one.
        for name, app_result in app_results.items():
            record = apps[name].record
            if record.phase == "deploying":
                app_result["deploy"] = record.history[-1].number
        return result

    def _result(self, app_results: dict[str, AppResult], removed: list[str]) -> DeployResult:
        """Begin the answer to a change. Call this before the change records any event."""
        return DeployResult(
            applications=app_results,
            removed=removed,
            http_options=[],
            warnings=[],
            last_event=self._last_event_id(),
        )

    def _current_spec(self, app_name: str) -> AppSpec | None:
        """Return the spec to compare a deploy with. A failed or deleted application has none."""
        app = self._controller.apps.get(app_name)
        if app is None or app.record.phase in ("failed", "deleting"):
            return None
        return app.record.spec

    def _last_event_id(self) -> int:
        if not self._cluster.events:
            return 0
        return self._cluster.events[-1].id

    def _set_http_options(self, requested: HTTPOptions, dry_run: bool) -> list[str]:
        """Set those options that a running instance can change, and describe each change."""
        cluster = self._cluster
        start_only = set(options_that_restart(requested))
        options = HTTPOptions.parse(requested.model_dump(exclude=start_only))
        old_options = cluster.http_options
        new_options = cluster.settings.http_options.with_overrides(options.model_dump())
        if not dry_run:
            cluster.set_http_options(options)
            cluster.is_dirty = True
        descriptions = []
        for name, old_value in old_options:
            new_value = getattr(new_options, name)
            if new_value != old_value:
                descriptions.append(f"{name} {old_value} → {new_value}")
        return descriptions

    def _ignored_option_warnings(self, config: ServeConfig) -> list[str]:
        """Warn of each option that only a new instance could apply, and that this one lacks."""
        settings = self._cluster.settings
        warnings = []
        for requested, running in [
            (config, settings),
            (config.http_options, settings.http_options),
        ]:
            for name, value in options_that_restart(requested).items():
                accepts_any_port = name == "port" and value == 0
                is_in_force = getattr(requested, name) == getattr(running, name)
                if not is_in_force and not accepts_any_port:
                    warnings.append(
                        f"{name} takes effect only when an instance starts, so it is ignored."
                    )
        return warnings
