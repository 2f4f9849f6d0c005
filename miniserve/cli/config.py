"""`miniserve config`: writes a config file from a running instance."""

from miniserve.cli.inputs import flags
from miniserve.cli.inputs.names import check_app_exists
from miniserve.cli.output.config_file import write_config
from miniserve.cli.output.console import warn
from miniserve.instance.client import Client


def config(
    name: flags.OnlyApp = None,
    output: flags.OutputPath = None,
    address: flags.Address = None,
) -> None:
    """Write the config that is running, as a file that deploys again unchanged. It has env_vars.

    Example: miniserve config -o serve.yaml
    """
    client = Client.require(address)
    running = client.get("config")
    status = client.status()
    app_names = list(status["applications"])
    if name:
        check_app_exists(status, name)
        app_names = [name]
        running["applications"] = [app for app in running["applications"] if app["name"] == name]

    names_with_config = {app["name"] for app in running["applications"]}
    for app_name in app_names:
        if app_name not in names_with_config:
            warn(f"{app_name} came from serve.run, so it has no config.")
    write_config(running, output)
