"""Turns the TARGET of `run`, `deploy` and `build` into a config, and submits it with its code.

A target is an import path, a Python file or a config file. The first two become a config with one
application. The command never imports the user's code: a builder on the head does that.
"""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from miniserve.app import git
from miniserve.app.snapshot.capture import NO_EXTRAS_WARNING, capture_app, python_path, resolve_path
from miniserve.cli.inputs import flags
from miniserve.cli.output.console import warn
from miniserve.exceptions import ConfigError
from miniserve.instance.client import BUILD_TIMEOUT_S, Client, Json
from miniserve.instance.deploy_result import DeployResult

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")


@dataclass(frozen=True)
class Submission:
    """A config, and the places on this machine where its code is found."""

    config: Json
    folders: list[str]
    """Where the config's modules are looked for, in order."""
    config_file: Path | None = None
    on_copied: Callable[[Iterable[str]], None] = lambda paths: None
    """Is told the paths of the files that a deploy copies, also if the deploy then fails."""

    @property
    def app_names(self) -> list[str]:
        return [app.get("name", "default") for app in self.config["applications"]]

    def deploy(
        self,
        client: Client,
        options: Json | None = None,
        *,
        prune: bool = False,
        dry_run: bool = False,
    ) -> DeployResult:
        """`options` is the field of that name in the request, without the git commits."""
        options = options or {}
        began_at = time.monotonic()
        if "check_timeout_s" in options:
            client.require_deploy_options("a check")
        if options.get("canary") or any(app.get("canary") for app in self.config["applications"]):
            client.require_deploy_options("a canary")

        api_keys = self._read_api_keys()
        sources, warnings = self._upload_code(client)
        body: Json = {"sources": sources, "prune": prune, "dry_run": dry_run}
        if api_keys:
            body["api_keys"] = api_keys
        if client.knows_deploy_options():
            body["options"] = options | {"git_commits": _git_commits(sources)}
        else:
            if "message" in options:
                warn("the instance runs an earlier release of miniserve, which keeps no --message.")
            if any("extra_archives" in source for source in sources.values()):
                warn(NO_EXTRAS_WARNING)
        result: DeployResult = self._submit(client, "deploy", body, began_at)
        self.on_copied(result.get("added_files", []))
        # A builder on this machine gives the same warnings.
        result["warnings"] += [text for text in warnings if text not in result["warnings"]]
        return result

    def build(self, client: Client) -> Json:
        """Return the config with the options that the code sets. Nothing is deployed."""
        began_at = time.monotonic()
        sources, _ = self._upload_code(client)
        config: Json = self._submit(client, "build", {"sources": sources}, began_at)
        return config

    def _submit(self, client: Client, path: str, fields: Json, began_at: float) -> Any:
        body = {"config": self.config, **fields}
        try:
            return client.send("POST", path, body, BUILD_TIMEOUT_S, began_at)
        except ConfigError as error:
            raise self._explain(error) from None

    def _read_api_keys(self) -> Json:
        """The hashes of each application's keys, by its name."""
        keys = {}
        for index, app in enumerate(self.config["applications"]):
            if app.get("api_keys_file") is None:
                continue
            from miniserve.app.keys_file import read_keys

            try:
                found = read_keys(resolve_path(app["api_keys_file"], self.folders))
            except ConfigError as error:
                path: list[str | int] = ["applications", index, "api_keys_file"]
                raise self._explain(ConfigError(str(error), path)) from None
            keys[self.app_names[index]] = found.model_dump()
        return keys

    def _upload_code(self, client: Client) -> tuple[dict[str, Json], list[str]]:
        """Upload each application's code. Return each Source by its name, and the warnings."""
        sys_path = python_path()
        sources = {}
        warnings = []
        errors = []
        for index, app in enumerate(self.config["applications"]):
            try:
                capture = capture_app(app, self.folders, sys_path)
            except ConfigError as error:
                errors.append(ConfigError(str(error), ["applications", index, "runtime_env"]))
                continue
            self.on_copied(capture.files)
            for data in capture.blobs:
                client.upload(data)
            sources[self.app_names[index]] = capture.source
            warnings += capture.warnings
        if errors:
            raise self._explain(ConfigError.combine(errors))
        return sources, warnings

    def _explain(self, error: ConfigError) -> ConfigError:
        """Return the error in terms of what the user wrote: a line in a file, or flags."""
        from miniserve.config import ApplicationConfig
        from miniserve.config.yaml_file import locate

        if self.config_file:
            return locate(self.config_file, error)
        # The head refers to an unnamed application by its position in the config, and the user
        # wrote no config. Checking the application alone finds the same fault without a position.
        for app in self.config["applications"]:
            if not app.get("name"):
                try:
                    ApplicationConfig.parse(app)
                except ConfigError as error_without_position:
                    return error_without_position
        return error


def _git_commits(sources: dict[str, Json]) -> dict[str, str]:
    """An installed package has no archive, and its `folder` says nothing about its code."""
    return {
        name: git.commit_of(source["folder"])
        for name, source in sources.items()
        if "archive" in source
    }


def read_submission(
    target: str, arguments: Sequence[str] | None, app_dir: str | None, **app_options: Any
) -> Submission:
    """`app_options` come from the flags that describe one application. None means not given."""
    _check_app_dir(app_dir)
    app_options = flags.without_none(**app_options)
    if arguments:
        app_options["args"] = _parse_arguments(arguments)

    if _is_config_file(target):
        if app_options:
            raise ConfigError(f"with a config file, {next(iter(app_options))} goes in the file.")
        return read_submission_file(Path(target), app_dir)
    import_path, folder = _resolve_import_path(target, app_dir)
    return Submission({"applications": [{"import_path": import_path, **app_options}]}, [folder])


def read_runtime_env(
    file: str | None, json_text: str | None, working_dir: str | None
) -> Json | None:
    """Merge the three flags that give a runtime_env. Each overrides those before it."""
    if not (file or json_text or working_dir):
        return None
    from miniserve.app.uris import is_uri
    from miniserve.config import RuntimeEnv
    from miniserve.config.yaml_file import read_options

    runtime_env: Json = {}
    if file:
        runtime_env = read_options(Path(file), RuntimeEnv).model_dump()
    runtime_env |= flags.parse_json_object(json_text, "--runtime-env-json")
    if working_dir:
        runtime_env["working_dir"] = (
            working_dir if is_uri(working_dir) else os.path.abspath(working_dir)
        )
    return RuntimeEnv.parse(runtime_env, "runtime_env").model_dump()


def _parse_arguments(pairs: Sequence[str]) -> dict[str, str]:
    arguments: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if key in arguments:
            raise ConfigError(f"the argument {pair!r} is given twice.")
        if not key or not equals:
            raise ConfigError(f"the argument {pair!r} is not of the form KEY=VALUE.")
        arguments[key] = value
    return arguments


def _check_app_dir(app_dir: str | None) -> None:
    if app_dir and not os.path.isdir(app_dir):
        raise ConfigError(f"--app-dir: there is no folder {app_dir}.")


def _is_config_file(target: str) -> bool:
    if not target.lower().endswith(_CONFIG_SUFFIXES):
        return False
    # With a colon it may be an import path, such as `main:apps.json`.
    return ":" not in target or os.path.exists(target)


def read_submission_file(path: Path, app_dir: str | None) -> Submission:
    from miniserve.config import ServeConfig
    from miniserve.config.yaml_file import read_options

    _check_app_dir(app_dir)
    config = read_options(path, ServeConfig).model_dump(mode="json")
    if app_dir:
        return Submission(config, [os.path.abspath(app_dir)], path)
    return Submission(config, [os.path.abspath(path.parent), os.getcwd()], path)


def _resolve_import_path(target: str, app_dir: str | None) -> tuple[str, str]:
    """Return the import path for a module or a Python file, and the folder to import it from."""
    location, colon, attribute = target.rpartition(":")
    if not colon:
        location = target
        attribute = ""
    is_file = location.endswith(".py") or os.sep in location
    if not is_file:
        return target, os.path.abspath(app_dir or os.curdir)

    file = Path(app_dir or "", location)
    if not file.is_file() or file.suffix != ".py":
        raise ConfigError(f"there is no Python file {file}.")
    if "." in file.stem:
        raise ConfigError(f"Python cannot import {file.name}: take the other dot out of its name.")
    # A file inside a package is imported as part of it, so that its relative imports work.
    module = file.stem
    folder = Path(os.path.abspath(file)).parent
    while (folder / "__init__.py").exists() and folder != folder.parent:
        module = f"{folder.name}.{module}"
        folder = folder.parent
    return f"{module}:{attribute}", str(folder)
