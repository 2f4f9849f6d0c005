"""Figures of stacked panels over time. matplotlib is an extra, so it is imported late."""

import importlib.util
import os
from pathlib import Path
from typing import TYPE_CHECKING

from miniserve.exceptions import ConfigError, MiniserveError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp")


def check(path: Path) -> None:
    """Refuse a plot that could not be saved. Call it before a long run."""
    _need_matplotlib()
    if path.suffix.lower() not in _FORMATS:
        raise ConfigError(f"--plot {path}: the name should end in one of {', '.join(_FORMATS)}.")
    if not path.parent.is_dir():
        raise ConfigError(f"--plot {path}: there is no folder {path.parent}.")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ConfigError(f"--plot {path}: this file cannot be written.")


def figure(rows: int) -> "Figure":
    """A figure whose `axes` are `rows` panels, one above the other, that share the time axis."""
    _need_matplotlib()
    from matplotlib.figure import Figure

    made = Figure(figsize=(10, 0.6 + 2.2 * rows), layout="constrained")
    made.subplots(rows, sharex=True)
    for panel in made.axes:
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    made.axes[-1].set_xlabel("seconds")
    return made


def save(figure: "Figure", path: Path) -> None:
    """Write the figure in the format that the file's name asks for."""
    check(path)
    try:
        figure.savefig(path, dpi=120)
    except OSError as error:
        raise MiniserveError(f"Cannot write the plot {path}: {error.strerror}.") from None


def _need_matplotlib() -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise ConfigError("--plot needs matplotlib: pip install 'miniserve[plot]'")
