"""Descriptions of failures."""


def headline(error: str) -> str:
    """An error in one line: the exception at the end of a traceback, or else the first line."""
    lines = error.splitlines() or [""]
    frames = [index for index, line in enumerate(lines) if line.startswith("  File ")]
    after = [line for line in lines[frames[-1] :] if not line.startswith(" ")] if frames else []
    return (after or lines)[0][:300]
