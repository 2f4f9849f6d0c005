"""What the status table says of an application's canary: where it stands, and what comes next."""

from miniserve.instance.client import Json


def describe_canary(name: str, app: Json) -> str:
    """Two lines. The preview's path is left out, since it is a secret."""
    canary = app["canary"]
    version = app["version"]
    if canary["stage"] == "starting":
        standing = f"canary: {version} is starting, and gets no requests"
        return f"{standing}\n{_next('it goes on when it is ready', name)}"
    if canary["stage"] == "preview":
        standing = f"canary: {version} serves only its check, and gets no other requests"
        return f"{standing}\n{_next('it goes on if the check passes', name)}"

    share = f"gets {round(canary['percent'], 1):g}% of the requests"
    if canary["stage"] == "promoting":
        standing = f"canary: {version} is being promoted, and {share}"
        return f"{standing}\n{_next('it replaces the old version', name)}"
    standing = f"canary: {version} {share}"
    if len(canary["steps"]) > 1:
        standing += f" (step {canary['step'] + 1} of {len(canary['steps'])})"
    return f"{standing}\n{_next(_after_step(name, canary), name)}"


def _after_step(name: str, canary: Json) -> str:
    seconds = canary["next_step_in_s"]
    if seconds is None and canary.get("step_duration_s"):
        return f"{canary['steps'][canary['step']]:g}% when its replicas are ready"
    if seconds is None:
        return f"it holds until `miniserve promote {name}`"
    later_steps = canary["steps"][canary["step"] + 1 :]
    if later_steps:
        return f"{later_steps[0]:g}% in {seconds:.0f} s"
    return f"it is promoted in {seconds:.0f} s"


def _next(plan: str, name: str) -> str:
    return f"next: {plan}. `miniserve rollback {name}` ends it."
