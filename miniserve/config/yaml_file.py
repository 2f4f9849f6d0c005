"""Reads and writes config files, and puts the file and the line on each fault."""

import io
import re
from pathlib import Path
from typing import Any, TypeVar

from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

from miniserve.config.base import Options
from miniserve.config.yaml_tree import Node, read_tree
from miniserve.config.yaml_values import plain_value
from miniserve.exceptions import ConfigError

T = TypeVar("T", bound=Options)


def read_options(path: Path, group: type[T]) -> T:
    """Read a file of options, or raise a ConfigError that begins with `file:line:`."""
    tree = read_tree(path)
    values = tree.plain()
    if isinstance(values, dict):
        # As in Compose files, these keys are a place to keep anchors.
        values = {key: value for key, value in values.items() if not key.startswith("x-")}
    try:
        return group.parse(values)
    except ConfigError as error:
        raise _located(path, tree, error) from None


def locate(path: Path, error: ConfigError) -> ConfigError:
    """The same error, with the place in the file that its `path` leads to."""
    try:
        return _located(path, read_tree(path), error)
    except ConfigError:
        # The file has changed since it was read.
        return type(error)(f"{path}: {error}", error.path)


def _located(path: Path, node: Node, error: ConfigError) -> ConfigError:
    for key in error.path:
        children: dict[Any, Node] = node.children()
        if key not in children:
            break
        node = children[key]
    text = str(error)
    if node.may_be_secret():
        text = re.sub(r", got .*", ".", text, flags=re.DOTALL)
    return type(error)(f"{path}:{node.line}: {text}", error.path)


class _Representer(SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> Any:
        is_plain = re.fullmatch(r"[A-Za-z_/][\w./:-]*", text) and plain_value(text) == text
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if is_plain else '"')


_Representer.add_representer(str, _Representer.represent_text)


def dump(values: dict[str, Any]) -> str:
    """JSON-like values as YAML, in their own order, that reads back unchanged."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.default_flow_style = False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width = 2**30
    yaml.indent(mapping=2, sequence=4, offset=2)
    text = io.StringIO()
    yaml.dump(values, text)
    return text.getvalue()
