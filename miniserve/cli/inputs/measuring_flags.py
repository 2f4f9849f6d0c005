"""The flags and checks that `load` and `simulate` share."""

import math
from typing import Annotated

from typer import BadParameter, Option


def positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise BadParameter(f"should be a number above 0, got {value:g}.")
    return value


def fraction(value: float | None) -> float | None:
    if value is not None and not 0 <= value < 1:
        raise BadParameter(f"should be a fraction below 1 (1% is 0.01), got {value:g}.")
    return value


TimeUnit = Annotated[
    str | None,
    Option(metavar="UNIT", help="Of the trace's timestamps: s, ms, us, ns, min, h or d."),
]
