"""What a deploy or a delete does to an application's record, and the history of its deploys.

A change is stored before the controller acts on it, and storing can fail. So `after_deploy` and
`after_delete` return a new record and leave the present one as it is.
"""

from miniserve.controller.records import AppRecord, Deploy, DeployOutcome
from miniserve.controller.rollout import canary_stages
from miniserve.controller.rollout.changes import behaviour_of
from miniserve.controller.rollout.phases import AppEvent, next_phase
from miniserve.spec import AppSpec, DeployOptions

KEPT_DEPLOYS = 20


def after_deploy(present: AppRecord | None, spec: AppSpec, now: float) -> AppRecord:
    """The record that a deploy of `spec` leads to. `present` is None for a new application."""
    options = spec.deploy_options or DeployOptions()
    spec = spec.model_copy(update={"deploy_options": None})
    record = AppRecord(spec=spec)
    if present is not None:
        # An application that is being deleted starts again with no history and no rollback target.
        if present.phase != "deleting":
            record = present.model_copy(update={"spec": spec, "message": ""})
        record.phase = next_phase(present.phase, AppEvent.DEPLOY)
        record.generation = present.generation + 1
    canary_stages.apply_deploy(present, record, options, now)
    record.history = _history_with_deploy(record, options, now)
    if present is not None and options.returns_to is not None:
        _mark_rolled_back_by_hand(record.history, present)
    return record


def after_delete(present: AppRecord) -> AppRecord:
    phase = next_phase(present.phase, AppEvent.DELETE)
    return present.model_copy(update={"phase": phase, "canary": None})


def record_outcome(record: AppRecord, outcome: DeployOutcome) -> None:
    """Give the latest deploy its outcome, and the record's message.

    A rollback undoes every deploy since the version that it returns to. For example, a deploy of
    new code and a later change of its replica count are both marked `rolled_back`.
    """
    stable_behaviour = behaviour_of(record.spec)
    for deploy in reversed(record.history):
        is_undone = outcome == "rolled_back" and behaviour_of(deploy.spec) != stable_behaviour
        if deploy.outcome != "deploying" and not is_undone:
            return
        if deploy.outcome in ("deploying", "succeeded"):
            deploy.outcome = outcome
            deploy.message = record.message
            if outcome == "rolled_back":
                _unmark_restored(record, deploy)


def _mark_rolled_back_by_hand(history: list[Deploy], present: AppRecord) -> None:
    """Mark the deploys that `present` serves or rolls out, which the last of `history` leaves."""
    rollback = history[-1]
    left_identities = {spec.identity for spec in (present.spec, present.stable) if spec}
    left_identities.discard(rollback.spec.identity)
    interrupted = [deploy.number for deploy in present.history if deploy.outcome == "deploying"]
    for index, deploy in reversed(list(enumerate(history[:-1]))):
        if deploy.rolled_back_by is not None or deploy.outcome in ("rolled_back", "failed"):
            continue
        if deploy.number in interrupted or deploy.spec.identity in left_identities:
            history[index] = deploy.model_copy(update={"rolled_back_by": rollback.number})
        elif deploy.outcome == "succeeded":
            return


def _unmark_restored(record: AppRecord, undone: Deploy) -> None:
    """If `undone` was a rollback by hand, the version that it tried to leave is serving again."""
    for deploy in record.history:
        if deploy.rolled_back_by == undone.number and deploy.spec.identity == record.spec.identity:
            deploy.rolled_back_by = None


def _history_with_deploy(record: AppRecord, options: DeployOptions, now: float) -> list[Deploy]:
    """A copy of the record's history that ends with a deploy of the record's spec."""
    history = list(record.history)
    number = 1
    if history:
        latest = history[-1]
        number = latest.number + 1
        if _continues_rollout(record, latest):
            number = history.pop().number
            options = latest.options
        elif latest.outcome == "deploying":
            history[-1] = latest.model_copy(update={"outcome": "superseded"})
    history.append(Deploy(number=number, spec=record.spec, time=now, options=options))
    if len(history) > KEPT_DEPLOYS:
        del history[_index_to_forget(history)]
    return history


def _continues_rollout(record: AppRecord, latest: Deploy) -> bool:
    """True if the record's spec only scales a new version that `latest` is still rolling out."""
    spec = record.spec
    if latest.outcome != "deploying":
        return False
    if record.canary is not None:
        return record.canary.id != record.generation
    if record.stable and record.stable.version == spec.version:
        return False
    return latest.spec.version == spec.version and latest.spec.identity == spec.identity


def _index_to_forget(history: list[Deploy]) -> int:
    """The oldest deploy whose successor has the same version, or else the oldest of all.

    So changes of a replica count cannot push out the versions that a user may want to return to.
    """
    for index in range(len(history) - 2):
        if history[index].spec.version == history[index + 1].spec.version:
            return index
    return 0
