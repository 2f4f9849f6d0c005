"""How a group of options is checked, and how its faults are put into words."""

import difflib
import logging
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import pydantic
from pydantic_core import PydanticCustomError

from miniserve.config.errors import _explain
from miniserve.config.suggestions import name_hint

# The validation context for what another miniserve process wrote: a newer one may know more keys.
LENIENT = {"lenient": True}


log = logging.getLogger("miniserve")


def _mend_bounds(schema: dict[str, Any]) -> None:
    """pydantic writes a bound that follows a validator under its own name, not JSON Schema's."""
    keywords = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum"}
    for name in keywords.keys() & schema.keys():
        schema[keywords[name]] = schema.pop(name)
    inner = [*schema.get("properties", {}).values(), *schema.get("anyOf", ())]
    for part in [*inner, schema.get("additionalProperties")]:
        if isinstance(part, dict):
            _mend_bounds(part)


class Options(pydantic.BaseModel):
    """A group of options. What was never set stays unset when the group is dumped."""

    model_config = pydantic.ConfigDict(
        allow_inf_nan=False, hide_input_in_errors=True, json_schema_extra=_mend_bounds
    )

    renamed: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """Older spellings, with the names that they stand for."""
    unsupported: ClassVar[Mapping[str, str]] = {}
    """Ray Serve's options that miniserve lacks, with what to do instead."""
    place: ClassVar[str] = ""
    """Where this group is written, for a key that was put in the wrong one."""

    @classmethod
    def parse(cls, values: Any, subject: str = "") -> Self:
        """Validate, or raise a ConfigError that names the key and the cause."""
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as invalid:
            raise _explain(invalid.errors()[0], values, subject) from None

    def with_overrides(self, values: Mapping[str, Any], subject: str = "") -> Self:
        """A copy in which each given key replaces the present value whole."""
        kept = self.model_dump()
        for key in values:
            for name in self.renamed.get(key, ()):
                kept.pop(name, None)
        return self.parse(kept | dict(values), subject)

    @pydantic.model_serializer(mode="wrap")
    def _only_what_was_set(self, dump: pydantic.SerializerFunctionWrapHandler) -> Any:
        return {key: value for key, value in dump(self).items() if key in self.model_fields_set}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_names(cls, values: Any, info: pydantic.ValidationInfo) -> Any:
        if not isinstance(values, Mapping) or info.context == LENIENT:
            return values
        current = {key: value for key, value in values.items() if key not in cls.renamed}
        for old, names in cls.renamed.items():
            if old in values:
                log.warning("%r is an older spelling: write %s", old, " and ".join(names))
                current |= {name: values[old] for name in names if current.get(name) is None}
        for key in current:
            if key not in cls.model_fields:
                context = {"text": cls._unknown(str(key)), "keys": (key,)}
                raise PydanticCustomError("unknown_option", "{text}", context)
        return current

    @classmethod
    def _unknown(cls, key: str) -> str:
        if key in cls.unsupported:
            return f"miniserve has no option {key!r}: {cls.unsupported[key]}."
        groups = [cls, *(group for group in Options.__subclasses__() if group.place)]
        homes = {name: group for group in reversed(groups) for name in group.model_fields}
        if key in homes:
            return f"option {key!r} does not go here. It belongs {homes[key].place}."
        close = difflib.get_close_matches(key, homes, n=1, cutoff=0.9)
        if close and homes[close[0]] is not cls:
            return f"unknown option {key!r}. Did you mean {close[0]!r}, {homes[close[0]].place}?"
        return f"unknown option {key!r}. {name_hint(key, cls.model_fields)}"
