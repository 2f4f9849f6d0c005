"""Which application serves each route prefix, also while a prefix moves between applications.

An application *claims* the route prefix of its spec, and *holds* the prefixes whose requests it
gets. Both are stored in its record. At rest they are the same. Three rules cover the time between:

1. An application takes the prefix that it claims once its deployments have settled. Applications
   that wait for each other's prefixes, as in a swap, take them in the same pass.
2. It keeps a prefix that it has left until the application that claims it takes it. So no request
   gets 404 during a move.
3. A rollback can make two applications claim one prefix. The holder keeps it. The other one stays
   at the prefix that it holds, if any, and its spec is changed to say so.
"""

from collections.abc import Sequence

from miniserve.controller.cluster import Cluster
from miniserve.controller.rollout.application import Application
from miniserve.spec import AppSpec


def assign_prefixes(cluster: Cluster, apps: Sequence[Application]) -> None:
    """Apply the three rules, and store the records that they change."""
    assignment = _Assignment(cluster, apps)
    assignment.resolve_double_claims()
    assignment.take_claimed()
    assignment.release_unclaimed()
    assignment.store()


class _Assignment:
    """The holders of the prefixes during one pass."""

    def __init__(self, cluster: Cluster, apps: Sequence[Application]) -> None:
        self._cluster = cluster
        self._all_apps = apps
        self._apps = [app for app in apps if app.record.phase != "deleting"]
        self._holders: dict[str, Application] = {}
        for app in self._apps:
            for prefix in app.record.held_prefixes or ():
                self._holders[prefix] = app
        self._seed_new_records()
        self._pass_on_from_deleted()

    def _seed_new_records(self) -> None:
        """Give a free prefix to each new application, and to each that an earlier release stored.

        Where such a release has two applications at one prefix, the later one serves it.
        """
        for app in reversed(self._apps):
            spec = app.serving_spec
            if app.record.held_prefixes is None and spec and spec.route_prefix:
                self._holders.setdefault(spec.route_prefix, app)

    def _pass_on_from_deleted(self) -> None:
        """A deleted application cannot wait, so the claimant serves its prefix as it is."""
        for app in self._all_apps:
            for prefix in app.record.held_prefixes or ():
                if prefix not in self._holders and self._claimants(prefix):
                    self._holders[prefix] = self._claimants(prefix)[0]

    # Rule 3

    def resolve_double_claims(self) -> None:
        # An application that yields claims what it holds, which can make a third one yield.
        while True:
            double_claim = self._find_double_claim()
            if double_claim is None:
                return
            self._yield_claim(*double_claim)

    def _find_double_claim(self) -> tuple[Application, Application] | None:
        """Two applications that claim one prefix: the one that must yield, and the other."""
        first_claimants: dict[str, Application] = {}
        for app in self._apps:
            prefix = _claim(app)
            if prefix is None:
                continue
            first = first_claimants.setdefault(prefix, app)
            if first is app:
                continue
            if self._holders.get(prefix) is app:
                return first, app
            return app, first
        return None

    def _yield_claim(self, app: Application, winner: Application) -> None:
        record = app.record
        lost = _claim(app)
        kept = next(reversed(self._held_by(app)), None)
        record.spec = _with_prefix(record.spec, kept)
        if record.stable and record.stable.route_prefix == lost:
            record.stable = _with_prefix(record.stable, kept)

        consequence = f"stays at {kept}" if kept else "has no route prefix"
        message = (
            f"After a rollback, {app.name} and {winner.name} both asked for the route prefix "
            f"{lost}. {winner.name} keeps it, and {app.name} {consequence}. To move it, deploy "
            "both again."
        )
        record.message = f"{record.message}\n{message}".lstrip()
        self._cluster.store.put(record)
        self._cluster.record_event("deploy", message, app=app.name)

    # Rule 1

    def take_claimed(self) -> None:
        movers = {}
        for app in self._apps:
            prefix = _claim(app)
            if prefix and self._holders.get(prefix) is not app and self._can_take(app, prefix):
                movers[app] = prefix
        # If one application must wait, so must the one that wants its prefix.
        while True:
            blocked = [app for app in movers if not self._is_available(movers[app], movers)]
            if not blocked:
                break
            for app in blocked:
                del movers[app]

        for app, prefix in movers.items():
            giver = self._holders.pop(prefix, None)
            self._holders[prefix] = app
            if giver is not None:
                message = f"took over the route prefix {prefix} from {giver.name}"
                self._cluster.record_event("deploy", message, app=app.name)

    def _can_take(self, app: Application, prefix: str) -> bool:
        # A first deploy takes a free prefix at once, so that early requests wait for its replicas.
        is_first_deploy = app.record.stable is None
        return _has_settled(app) or (is_first_deploy and prefix not in self._holders)

    def _is_available(self, prefix: str, movers: dict[Application, str]) -> bool:
        holder = self._holders.get(prefix)
        return holder is None or holder in movers or self._has_moved(holder)

    # Rule 2

    def release_unclaimed(self) -> None:
        for prefix, app in list(self._holders.items()):
            if prefix != _claim(app) and self._has_moved(app) and not self._claimants(prefix):
                del self._holders[prefix]
                message = f"left the route prefix {prefix}, which no application asks for"
                self._cluster.record_event("deploy", message, app=app.name)

    def _has_moved(self, app: Application) -> bool:
        """True if the application needs no prefix other than the one that it claims."""
        prefix = _claim(app)
        return _has_settled(app) and (prefix is None or self._holders.get(prefix) is app)

    # Bookkeeping

    def store(self) -> None:
        held: dict[Application, list[str]] = {app: [] for app in self._all_apps}
        for prefix, app in self._holders.items():
            held[app].append(prefix)
        for app, prefixes in held.items():
            if prefixes != app.record.held_prefixes:
                app.record.held_prefixes = prefixes
                self._cluster.store.put(app.record)
                self._cluster.is_dirty = True

    def _claimants(self, prefix: str) -> list[Application]:
        return [app for app in self._apps if _claim(app) == prefix]

    def _held_by(self, app: Application) -> list[str]:
        """In the order in which it took them."""
        return [prefix for prefix, holder in self._holders.items() if holder is app]


def _claim(app: Application) -> str | None:
    return app.record.spec.route_prefix


def _has_settled(app: Application) -> bool:
    """True unless a deploy is still starting replicas, or has a canary or a check."""
    record = app.record
    if record.phase != "deploying":
        return True
    if record.canary is not None:
        return False
    if record.stable is not None:
        return app.serving_spec is not record.stable
    deployments = [app.deployments.get(spec.name) for spec in record.spec.deployments]
    return all(deployment and deployment.is_settled for deployment in deployments)


def _with_prefix(spec: AppSpec, prefix: str | None) -> AppSpec:
    """The submitted config changes too, so that `miniserve config` writes what is running."""
    changed = spec.model_copy(update={"route_prefix": prefix})
    if spec.config:
        changed.config = spec.config.with_overrides({"route_prefix": prefix})
    return changed
