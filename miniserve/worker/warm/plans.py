"""What a node has learned about the library imports of each application (`app/libraries/`).

A plan outlives its version. It is the guess for the next one, unless the text of that predicts
other steps. Plans hold values of environment variables, so they never leave the worker's memory.
"""

import os
from dataclasses import dataclass, field
from typing import Any

from miniserve.app.libraries import prediction
from miniserve.app.snapshot import own_code, tree
from miniserve.spec import digest
from miniserve.wire.messages import Build, ImportsDiverged, ImportsSeen, LibraryImport
from miniserve.worker.environments import Environment

BUILDER = ""
"""In place of a deployment's name."""

_MAX_REFUSALS = 200

StepsKey = tuple[str, ...]


def key_of(steps: list[LibraryImport]) -> StepsKey:
    """Equal for steps that a template would take in the same way."""
    return tuple(digest(step.module, step.names, step.variables) for step in steps)


@dataclass(eq=False)
class Plan:
    steps: list[LibraryImport]
    predicted: StepsKey
    """What the text of the code predicted when the plan was made."""
    version: str = ""
    """The version that has been seen to take these steps. Empty for a guess."""
    reason: str = ""
    """Why the plan ends before a slow import."""


@dataclass
class AppPlans:
    """The plans of one application."""

    _plans: dict[str, Plan] = field(default_factory=dict)
    """By deployment."""
    _refusals: dict[tuple[str, StepsKey], str] = field(default_factory=dict)
    """Why no template can take the last of these steps, for each setup."""
    restarts: dict[str, int] = field(default_factory=dict)
    """By deployment, as in the latest spec that was started here."""
    model_refusals: dict[tuple[str, str], str] = field(default_factory=dict)
    """By deployment and version, why the model can have no template."""

    def plan_for(self, deployment: str, version: str, environment: Environment) -> Plan:
        known = self._plans.get(deployment)
        if known is not None and known.version == version:
            return known
        steps = _predict(environment)
        predicted = key_of(steps)
        if known is not None and known.predicted == predicted:
            return known
        builders = self._plans.get(BUILDER)
        if builders is not None and builders.predicted == predicted:
            steps = builders.steps
        self._plans[deployment] = Plan(steps, predicted)
        return self._plans[deployment]

    def usable_steps(self, plan: Plan, setup_key: str) -> tuple[list[LibraryImport], str]:
        """The steps before the first that a template has refused, and why they end."""
        key = key_of(plan.steps)
        for position in range(len(key)):
            refusal = self._refusals.get((setup_key, key[: position + 1]))
            if refusal is not None:
                return plan.steps[:position], refusal
        return plan.steps, plan.reason

    def refuse(self, setup_key: str, steps: list[LibraryImport], reason: str) -> None:
        _put_bounded(self._refusals, (setup_key, key_of(steps)), reason)

    def refuse_model(self, deployment: str, version: str, reason: str) -> None:
        _put_bounded(self.model_refusals, (deployment, version), reason)

    def forget_refusals(self) -> None:
        """The libraries may have changed."""
        self._refusals.clear()

    def learn(self, deployment: str, version: str, guess: Plan, seen: ImportsSeen) -> Plan:
        if deployment == BUILDER and key_of(seen.imports) != key_of(guess.steps):
            self._plans.clear()  # Those of the deployments began with the old steps.
        self._plans[deployment] = Plan(seen.imports, guess.predicted, version, seen.reason)
        return self._plans[deployment]

    def shorten(self, deployment: str, version: str, plan: Plan, report: ImportsDiverged) -> None:
        """A fork has diverged. A guess is recorded anew, but a version's own plan stays short."""
        if self._plans.get(deployment) is not plan:
            return  # Another process has reported first.
        shorter = Plan(plan.steps[: report.position], plan.predicted)
        if plan.version == version:
            shorter.version = version
            shorter.reason = report.reason
        self._plans[deployment] = shorter


def _put_bounded(refusals: dict[Any, str], key: object, reason: str) -> None:
    refusals[key] = reason
    if len(refusals) > _MAX_REFUSALS:
        del refusals[next(iter(refusals))]


def version_of(environment: Environment) -> str:
    task = environment.launch.task
    assert task is not None
    if isinstance(task, Build):
        return digest(task.source.model_dump(mode="json"))
    return task.spec.version


def _predict(environment: Environment) -> list[LibraryImport]:
    launch = environment.launch
    source = launch.source
    if source.import_path is None:
        return []
    folders = [launch.archive] if launch.archive else []
    if launch.tree:
        originals = [source.folder, *own_code.leading_own_entries(source.sys_path)]
        folders += [os.path.join(launch.tree, tree.FILES) + folder for folder in originals]
    module, colon, _ = source.import_path.partition(":")
    if not colon:
        module = module.rpartition(".")[0] or module
    if not folders:
        return []  # An installed application's modules are the user's own, although in a library.
    return prediction.predict(module, folders, {**os.environ, **environment.setup.variables})
