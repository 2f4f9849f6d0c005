"""What `run`, `deploy` and `build` are pointed at, as a config."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from miniserve.app import archive
from miniserve.cli.inputs import flags
from miniserve.exceptions import ConfigError
from miniserve.instance.client import BUILD_TIMEOUT_S, Client, Json

_CONFIG_ENDINGS = (".yaml", ".yml", ".json")


@dataclass(frozen=True)
class Target:
    config: Json
    folders: list[str]
    """Where its modules are looked for, in order."""
    file: Path | None = None

    @property
    def names(self) -> list[str]:
        return [app.get("name", "default") for app in self.config["applications"]]

    def submit(self, client: Client, action: str = "deploy", **how: bool) -> Any:
        try:
            return self._upload_and_send(client, action, how)
        except ConfigError as error:
            if self.file is None:
                raise ConfigError(str(error).removeprefix("application 1: ")) from None
            from miniserve.config.yaml_file import locate

            raise locate(self.file, error) from None

    def _upload_and_send(self, client: Client, action: str, how: dict[str, bool]) -> Any:
        """Upload each app's code from the first of `folders` to have it, then send the config."""
        began_at = time.monotonic()
        extra = [os.path.abspath(one) for one in os.environ.get("PYTHONPATH", "").split(":") if one]
        sources = {}
        for index, app in enumerate(self.config["applications"]):
            try:
                source = archive.capture(app, [*self.folders, *extra], client.upload)
            except ConfigError as error:
                raise ConfigError(str(error), ["applications", index, "runtime_env"]) from None
            sources[app.get("name", "default")] = source | {"sys_path": extra}
        body = {"config": self.config, "sources": sources, **how}
        return client.send("POST", action, body, BUILD_TIMEOUT_S, began_at)


def read(target: str, pairs: Sequence[str] | None, app_dir: str | None, **app: Any) -> Target:
    """`app` holds the flags that describe one application, None where they are not given."""
    if app_dir and not os.path.isdir(app_dir):
        raise ConfigError(f"--app-dir: there is no folder {app_dir}.")
    folders = [os.path.abspath(app_dir)] if app_dir else []
    app = flags.given(**app, args=_arguments(pairs or ()) or None)
    if target.lower().endswith(_CONFIG_ENDINGS) and (":" not in target or os.path.exists(target)):
        from miniserve.config import ServeConfig
        from miniserve.config.yaml_file import read_options

        if app:
            raise ConfigError(f"with a config file, {next(iter(app))} goes in the file.")
        config = read_options(Path(target), ServeConfig).model_dump(mode="json")
        beside = os.path.dirname(os.path.abspath(target))
        return Target(config, folders or [beside, os.getcwd()], Path(target))

    path, _, attribute = target.rpartition(":") if ":" in target else (target, "", "")
    if path.endswith(".py") or os.sep in path:
        file = Path(app_dir or "", path)
        if not file.is_file() or file.suffix != ".py":
            raise ConfigError(f"there is no Python file {file}.")
        if "." in file.stem:
            raise ConfigError(
                f"Python cannot import {file.name}: take the other dot out of its name."
            )
        # A file inside a package is imported as part of it, so that its relative imports work.
        folder, module = Path(os.path.abspath(file)).parent, file.stem
        while (folder / "__init__.py").exists() and folder != folder.parent:
            folder, module = folder.parent, f"{folder.name}.{module}"
        folders, target = [str(folder)], f"{module}:{attribute}"
    return Target({"applications": [{"import_path": target, **app}]}, folders or [os.getcwd()])


def runtime_env(file: str | None, text: str | None, working_dir: str | None) -> Json | None:
    if not (file or text or working_dir):
        return None
    from miniserve.config import RuntimeEnv
    from miniserve.config.yaml_file import read_options

    env = read_options(Path(file), RuntimeEnv).model_dump() if file else {}
    env |= flags.json_object(text or "{}", "--runtime-env-json")
    env |= flags.given(working_dir=flags.absolute(working_dir))
    return RuntimeEnv.parse(env, "runtime_env").model_dump()


def _arguments(pairs: Sequence[str]) -> dict[str, str]:
    arguments: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not key or not equals or key in arguments:
            fault = "is given twice" if key in arguments else "is not of the form KEY=VALUE"
            raise ConfigError(f"the argument {pair!r} {fault}.")
        arguments[key] = value
    return arguments
