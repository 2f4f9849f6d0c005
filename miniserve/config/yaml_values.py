"""Converts the nodes from `yaml_tree.py` to values that JSON can carry.

ruamel's constructor is not used, because neither version of YAML reads a config as its author
means it. YAML 1.2 lacks the `yes` and `no` that Ray Serve accepts, YAML 1.1 reads `12:30` as 750,
and both make `2024-05-17` a date, which JSON lacks.
"""

import re
from typing import Any

from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from miniserve.config.yaml_tree import is_plain

_WORDS = {
    "": None,
    "~": None,
    "null": None,
    "true": True,
    "yes": True,
    "on": True,
    "false": False,
    "no": False,
    "off": False,
}

_DIGIT_SEPARATOR = re.compile(r"(?<=[0-9])_(?=[0-9])")
# The lengths are bounded because Python refuses to convert a very long integer to or from text.
_DECIMAL = re.compile(r"[-+]?[0-9]{1,1000}")
_HEX_OR_OCTAL = re.compile(r"[-+]?(0x[0-9a-fA-F]{1,800}|0o[0-7]{1,800})")
_FLOAT = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_INFINITY_OR_NAN = re.compile(r"[-+]?\.(inf|nan)")
# These parts of a cluster file are read as kubectl reads them, for which a mode of 0440 is octal.
_KUBERNETES_KEYS = [("pod_spec",), ("container_spec",)]
_OLD_OCTAL = re.compile(r"0[0-7]{1,20}")
_ITEM = "[]"
"""Stands in a path of keys for an item of a list."""


def to_value(node: Node, keys: tuple[str, ...] = ()) -> Any:
    """The value of a node, with its aliases expanded. `keys` are those of the mappings above it."""
    if isinstance(node, MappingNode):
        return {key.value: to_value(child, (*keys, key.value)) for key, child in node.value}
    if isinstance(node, SequenceNode):
        return [to_value(child, (*keys, _ITEM)) for child in node.value]
    # An environment variable is the text as it was written: 1.10 must not become 1.1.
    is_variable = keys[-3:-1] == ("runtime_env", "env_vars")
    if not is_plain(node) or is_variable:
        return node.value
    if keys[:1] in _KUBERNETES_KEYS and _OLD_OCTAL.fullmatch(node.value):
        return int(node.value, base=8)
    return plain_value(node.value)


def plain_value(text: str) -> Any:
    """What an unquoted scalar means: None, a boolean, a number, or else the text itself."""
    lower = text.lower()
    if lower in _WORDS and text in (lower, text.upper(), text.title()):
        return _WORDS[lower]
    number = _DIGIT_SEPARATOR.sub("", text)
    if _DECIMAL.fullmatch(number):
        return int(number)
    if _HEX_OR_OCTAL.fullmatch(number):
        return int(number, base=0)
    if _FLOAT.fullmatch(number):
        return float(number)
    if _INFINITY_OR_NAN.fullmatch(lower):
        return float(text.replace(".", ""))
    return text
