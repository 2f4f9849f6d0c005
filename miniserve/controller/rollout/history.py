"""An application's history of deploys."""

from miniserve.controller.records import AppRecord, Deploy
from miniserve.spec import AppSpec

KEPT_DEPLOYS = 20


def deployed(record: AppRecord | None, spec: AppSpec, now: float) -> AppRecord:
    """The record that a deploy of `spec` leads to. The present one is left as it is."""
    is_new = record is None or record.phase == "deleting"
    generation = record.generation + 1 if record else 1
    record = AppRecord(spec=spec) if record is None or is_new else record.model_copy()
    record.generation = generation
    history = list(record.history)
    number = history[-1].number + 1 if history else 1
    if history and history[-1].outcome == "deploying":
        last = history.pop()
        is_new_code = not record.stable or record.stable.version != spec.version
        if is_new_code and (last.spec.version, last.spec.identity) == (spec.version, spec.identity):
            number = last.number  # Scaling a version that is on its way does not replace it.
        else:
            history.append(last.model_copy(update={"outcome": "superseded"}))
    history.append(Deploy(number=number, spec=spec, time=now))
    if len(history) > KEPT_DEPLOYS:
        # Changes of a count go first, so that they cannot push out the versions to return to.
        older = range(len(history) - 2)
        repeats = [at for at in older if history[at].spec.version == history[at + 1].spec.version]
        del history[repeats[0] if repeats else 0]
    record.spec, record.phase, record.message, record.history = spec, "deploying", "", history
    return record
