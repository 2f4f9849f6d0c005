"""`miniserve promote`: ends a canary by making it the application's version."""

from miniserve.cli.inputs import flags
from miniserve.cli.inputs.names import named_or_only_app
from miniserve.cli.output.console import say
from miniserve.cli.output.progress import follow_rollout
from miniserve.instance.client import Client


def promote(
    app: flags.OptionalApp = None,
    no_wait: flags.NoWait = False,
    address: flags.Address = None,
) -> None:
    """Give a canary all the requests, and retire the version before it.

    Example: miniserve promote default
    """
    client = Client.require(address)
    name = named_or_only_app(client, app)
    result = client.promote(name)
    say(f"{name}: will promote version {result['applications'][name]['version']}")
    if not no_wait:
        follow_rollout(client, result)
