"""`Options`, the base class of every group of options."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self, get_args

import pydantic
from pydantic_core import ErrorDetails, PydanticCustomError

from miniserve._unsupported import asks_for_nothing
from miniserve.config.errors import (
    MAX_PROBLEMS,
    all_of,
    depends_on,
    to_config_error,
    unknown_option_error,
)
from miniserve.config.suggestions import closest_name, name_hint

LENIENT = {"lenient": True}
"""The validation context for what another miniserve process wrote. Unknown keys are ignored,
since a newer release may have more options."""

# An option of another group is suggested only for a very similar name. There are many of them, so
# a looser match would often be a coincidence.
_MIN_SIMILARITY_ACROSS_GROUPS = 0.9

_JSON_SCHEMA_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum"}

log = logging.getLogger("miniserve")


def _use_standard_bounds(schema: dict[str, Any]) -> None:
    """Give the bounds in a JSON Schema their standard keywords, in place.

    pydantic writes a bound that follows a validator under its own name, such as `ge`.
    """
    for name, keyword in _JSON_SCHEMA_BOUNDS.items():
        if name in schema:
            schema[keyword] = schema.pop(name)
    subschemas = [
        *schema.get("properties", {}).values(),
        *schema.get("anyOf", ()),
        schema.get("additionalProperties"),
    ]
    for subschema in subschemas:
        if isinstance(subschema, dict):
            _use_standard_bounds(subschema)


class Options(pydantic.BaseModel):
    """A group of options. It refuses unknown keys, and dumps only the options that were set.

    Leaving an option unset can mean something else than giving its default. For example, setting
    any option of the target autoscaling policy selects that policy. An option that has no use for
    null is unset by it.
    """

    model_config = pydantic.ConfigDict(
        allow_inf_nan=False, hide_input_in_errors=True, json_schema_extra=_use_standard_bounds
    )

    renamed: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """Older spellings, each with the options that it sets."""
    dropped_when_idle: ClassVar[tuple[str, ...]] = ()
    """Options for which the default that Ray Serve writes out counts as unset."""
    unsupported: ClassVar[Mapping[str, str]] = {}
    """Ray Serve's options that this group lacks: its section of `_unsupported.UNSUPPORTED`."""
    place: ClassVar[str] = ""
    """Where this group is written, for the error about an option that is in the wrong group."""

    @classmethod
    def parse(cls, values: Any, subject: str = "") -> Self:
        """Validate `values`, or raise a ConfigError that has every wrong key and its cause."""
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as invalid:
            raise to_config_error(invalid, values, subject) from None

    def with_overrides(self, values: Mapping[str, Any], subject: str = "") -> Self:
        """A copy in which each key of `values` replaces that option whole, without merging."""
        kept = self.model_dump()
        # An older spelling sets only options that have no value, so remove those that it replaces.
        for key in values:
            for name in self.renamed.get(key, ()):
                kept.pop(name, None)
        return self.parse(kept | dict(values), subject)

    @pydantic.model_serializer(mode="wrap")
    def _only_what_was_set(self, dump: pydantic.SerializerFunctionWrapHandler) -> Any:
        return {key: value for key, value in dump(self).items() if key in self.model_fields_set}

    @classmethod
    def _compare_entries(cls, values: Mapping[str, Any]) -> list[PydanticCustomError]:
        """Find conflicts among the entries of a list. They are as written, and may be invalid."""
        return []

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _find_all_problems(
        cls, values: Any, validate: Callable[[Any], Self], info: pydantic.ValidationInfo
    ) -> Self:
        """Report unknown keys, wrong values and conflicts together.

        By itself, pydantic would end at the first of these stages that finds something.
        """
        if not isinstance(values, Mapping) or info.context == LENIENT:
            return validate(values)
        values = cls._check_names(values, info)
        unknown_keys = [key for key in values if key not in cls.model_fields]
        del unknown_keys[MAX_PROBLEMS + 1 :]
        entry_conflicts = cls._compare_entries(values)
        errors: list[ErrorDetails] = []
        try:
            options = validate(values)
        except pydantic.ValidationError as invalid:
            errors = invalid.errors()
        if not (unknown_keys or entry_conflicts or errors):
            return options

        problems: list[PydanticCustomError | ErrorDetails] = [
            unknown_option_error(key, _describe_unknown_option(cls, str(key)))
            for key in unknown_keys
        ]
        # An option that is misspelt is not also missing, and its default causes no conflict.
        misspelt = {closest_name(str(key), cls.model_fields) for key in unknown_keys}
        for error in errors:
            is_missing = error["type"] == "missing" and len(error["loc"]) == 1
            if not (is_missing and error["loc"][0] in misspelt):
                problems.append(error)
        problems += entry_conflicts
        wrong_keys = {*unknown_keys, *(error["loc"][0] for error in errors if error["loc"])}
        problems += cls._conflicts_without(values, wrong_keys, misspelt - values.keys())
        raise all_of(problems)

    @classmethod
    def _conflicts_without(
        cls, values: Mapping[str, Any], wrong_keys: set[Any], misspelt: set[Any]
    ) -> list[ErrorDetails]:
        """Run the validators of the whole group on the options that are right by themselves."""
        right = {
            key: value
            for key, value in values.items()
            if key in cls.model_fields and key not in wrong_keys
        }
        if len(right) == len(values):
            return []
        try:
            cls.model_validate(right)
        except pydantic.ValidationError as invalid:
            uncertain = wrong_keys | misspelt
            return [
                error
                for error in invalid.errors()
                if not error["loc"] and uncertain.isdisjoint(depends_on(error))
            ]
        return []

    # The schemas in stored pickles call this method: keep its name and its parameters.
    @classmethod
    def _check_names(cls, values: Any, info: pydantic.ValidationInfo) -> Any:
        """Drop the settings that ask for nothing, and translate older spellings."""
        if not isinstance(values, Mapping):
            return values
        values = {key: value for key, value in values.items() if not cls._is_idle(key, value)}
        return cls._replace_old_names(values)

    @classmethod
    def _is_idle(cls, key: str, value: Any) -> bool:
        """True if giving this value means the same as leaving the key out."""
        if key in cls.unsupported or key in cls.dropped_when_idle:
            return asks_for_nothing(key, value)
        if value is not None:
            return False
        field = cls.model_fields.get(key)
        if field is None:
            return key in cls.renamed
        has_use_for_null = field.default is None or type(None) in get_args(field.annotation)
        return not has_use_for_null and not field.is_required()

    @classmethod
    def _replace_old_names(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Translate older spellings, with a warning. The current name wins if both are given."""
        translated = {key: value for key, value in values.items() if key not in cls.renamed}
        for old_name, new_names in cls.renamed.items():
            if old_name not in values:
                continue
            log.warning("%r is an older spelling: write %s", old_name, " and ".join(new_names))
            for name in new_names:
                if translated.get(name) is None:
                    translated[name] = values[old_name]
        return translated


def _describe_unknown_option(group: type[Options], key: str) -> str:
    """The message for a key that `group` lacks: it is unsupported, misplaced or misspelled."""
    if key in group.unsupported:
        return f"miniserve has no option {key!r}: {group.unsupported[key]}."

    groups = _groups_by_option(preferred=group)
    if key in groups:
        return f"option {key!r} does not go here. It belongs {groups[key].place}."

    suggestion = closest_name(key, groups, _MIN_SIMILARITY_ACROSS_GROUPS)
    if suggestion is not None and groups[suggestion] is not group:
        return f"unknown option {key!r}. Did you mean {suggestion!r}, {groups[suggestion].place}?"
    return f"unknown option {key!r}. {name_hint(key, group.model_fields)}"


def _groups_by_option(preferred: type[Options]) -> dict[str, type[Options]]:
    """The group that has each option. Of several, `preferred` wins, and then the first defined."""
    groups = dict.fromkeys(preferred.model_fields, preferred)
    for group in Options.__subclasses__():
        if group.place:
            for name in group.model_fields:
                groups.setdefault(name, group)
    return groups
