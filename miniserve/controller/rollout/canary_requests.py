"""What users can ask of a canary, and why each request may be refused."""

from miniserve.controller.rollout.application import Application
from miniserve.controller.rollout.canary import Canary
from miniserve.controller.rollout.faults import Fault
from miniserve.exceptions import MiniserveError


def promote(app: Application) -> None:
    canary = app.canary
    if canary is None:
        raise MiniserveError(
            f"application {app.name} has no canary to promote. `deploy --canary 10` starts one."
        )
    if canary.state.stage == "starting":
        raise MiniserveError(
            f"the canary of {app.name} is still starting. Try again when it serves."
        )
    if canary.state.stage == "preview":
        raise MiniserveError(f"the new version of {app.name} has not passed its check yet.")
    if canary.state.stage == "serving":
        canary.promote()


def pass_check(app: Application, deploy_number: int) -> None:
    canary = _canary_of_deploy(app, deploy_number)
    if canary.state.stage != "preview":
        raise MiniserveError(f"deploy {deploy_number} of {app.name} is not waiting for a check.")
    canary.pass_check()


def abort(app: Application, deploy_number: int, reason: str) -> None:
    _canary_of_deploy(app, deploy_number)
    app.give_up(Fault(reason))


def _canary_of_deploy(app: Application, deploy_number: int) -> Canary:
    if app.canary is None or app.record.history[-1].number != deploy_number:
        raise MiniserveError(
            f"deploy {deploy_number} of {app.name} has no canary or check in progress."
        )
    return app.canary
