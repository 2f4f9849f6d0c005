"""Descriptions of failures: in full for the status, and in one line for events and clients."""

import re
from typing import NamedTuple

_MAX_HEADLINE_CHARACTERS = 300


class Fault(NamedTuple):
    """Why a spec is given up."""

    description: str
    """What the controller observed, in one line."""
    error: str = ""
    """The error that a replica reported, often a traceback."""

    @property
    def text(self) -> str:
        if not self.error:
            return self.description
        return f"{self.description}\n{self.error}"

    @property
    def summary(self) -> str:
        """The exception if the error is a traceback, and otherwise the description."""
        line = _exception_line(self.error) or self.description
        return line[:_MAX_HEADLINE_CHARACTERS]

    def with_prefix(self, prefix: str) -> "Fault":
        return Fault(f"{prefix} {self.description}", self.error)


def headline(error: str) -> str:
    """An error in one line: the exception at the end of a traceback, or else the first line."""
    lines = error.splitlines() or [""]
    line = _exception_line(error) or lines[0]
    return line[:_MAX_HEADLINE_CHARACTERS]


def _exception_line(error: str) -> str | None:
    """The first unindented line after the last frame of a traceback, if `error` has one."""
    # The members of an exception group have a margin.
    lines = [re.sub(r"^ +\| ", "", line) for line in error.splitlines()]
    frames = [index for index, line in enumerate(lines) if line.startswith("  File ")]
    if not frames:
        return None
    for line in lines[frames[-1] :]:
        if not line.startswith(" "):
            return line
    return None
