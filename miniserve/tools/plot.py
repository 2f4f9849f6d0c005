"""What the plots of `load` and `simulate` share: a figure of stacked panels.

matplotlib is an optional dependency and is slow to import, so it is imported only to draw.
"""

import importlib.util
import os
from pathlib import Path
from typing import TYPE_CHECKING

from miniserve.exceptions import ConfigError, MiniserveError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp")

_WIDTH_INCHES = 10
_PANEL_HEIGHT_INCHES = 2.2
_X_AXIS_HEIGHT_INCHES = 0.6
_DOTS_PER_INCH = 120


def check(path: Path) -> None:
    """Raise a ConfigError if no plot could be saved at `path`. Call this before a long run."""
    _require_matplotlib()
    if path.suffix.lower() not in _FORMATS:
        raise ConfigError(f"--plot {path}: the name should end in one of {', '.join(_FORMATS)}.")
    if not path.parent.is_dir():
        raise ConfigError(f"--plot {path}: there is no folder {path.parent}.")
    if not _is_writable(path):
        raise ConfigError(f"--plot {path}: this file cannot be written.")


def figure(rows: int, x_label: str = "seconds") -> "Figure":
    """A figure whose `axes` are `rows` panels, one above the other, that share the x axis."""
    _require_matplotlib()
    from matplotlib.figure import Figure

    height = max(2, rows) * _PANEL_HEIGHT_INCHES + _X_AXIS_HEIGHT_INCHES
    new_figure = Figure(figsize=(_WIDTH_INCHES, height), layout="constrained")
    new_figure.subplots(rows, sharex=True)
    for panel in new_figure.axes:
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    new_figure.axes[-1].set_xlabel(x_label)
    return new_figure


def save(figure: "Figure", path: Path) -> None:
    """Write the figure in the format that the file's name asks for."""
    check(path)
    try:
        figure.savefig(path, dpi=_DOTS_PER_INCH)
    except OSError as error:
        raise MiniserveError(f"Cannot write the plot {path}: {error.strerror}.") from None


def _is_writable(path: Path) -> bool:
    if not path.exists():
        return os.access(path.parent, os.W_OK)
    return not path.is_dir() and os.access(path, os.W_OK)


def _require_matplotlib() -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise ConfigError("--plot needs matplotlib: pip install matplotlib")
