"""Gives each application of a deploy its `DeployOptions`, and says where they cannot be used."""

from collections.abc import Sequence

from pydantic import Field

from miniserve.config import CanaryConfig, ProxyLocation
from miniserve.config.base import Options
from miniserve.config.fields import Float
from miniserve.controller.records import AppRecord
from miniserve.exceptions import ConfigError
from miniserve.spec import MAX_MESSAGE_LENGTH, AppSpec, DeployOptions


class RequestedOptions(Options):
    """How the applications of one deploy are tried and recorded."""

    canary: CanaryConfig | None = Field(
        None, description="Replaces each application's own canary. With null, there is none."
    )
    check_timeout_s: Float | None = Field(
        None, gt=0, description="Serve only a preview at first. A check has this long to pass."
    )
    watches_errors: bool = Field(True, description="If false, errors cause no rollback.")
    message: str = Field("", max_length=MAX_MESSAGE_LENGTH, description="A note for the history.")
    git_commits: dict[str, str] = Field({}, description="For the history, by application.")

    def for_app(self, spec: AppSpec) -> DeployOptions:
        """The options for one application, whose spec was built from a config."""
        canary = self.canary
        if "canary" not in self.model_fields_set and spec.config:
            canary = spec.config.canary
        return DeployOptions(
            canary=canary,
            check_timeout_s=self.check_timeout_s,
            watches_errors=self.watches_errors,
            message=self.message,
            git_commit=self.git_commits.get(spec.name, ""),
        )


def refuse_checks_without_http(specs: Sequence[AppSpec], proxy_location: ProxyLocation) -> None:
    """A check reaches the new version through its preview, which is served by the proxies."""
    for spec in specs:
        if spec.deploy_options is None or spec.deploy_options.check_timeout_s is None:
            continue
        problem = f"application {spec.name}: a check (--check) needs HTTP"
        if spec.route_prefix is None:
            raise ConfigError(f"{problem}. Give the application a route_prefix.")
        if proxy_location == ProxyLocation.Disabled:
            raise ConfigError(f"{problem}, but the instance's proxy_location is Disabled.")


def ignored_canary_warnings(spec: AppSpec, record: AppRecord) -> list[str]:
    """Warn if `spec` asked for a canary, and the `record` that its deploy led to has none."""
    if spec.deploy_options is None or spec.deploy_options.canary is None:
        return []
    if record.stable is None:
        cause = "no earlier version is serving"
    elif record.canary is None:
        cause = "its replicas stay as they are, so there is nothing to compare"
    else:
        return []
    return [f"application {spec.name}: the canary is ignored, because {cause}."]
