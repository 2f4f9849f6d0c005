"""Reading stored lines."""

import os
import re
from pathlib import Path

from miniserve.wire.messages import ReadLogs

# A full disk can leave a torn line, which must not hide the others.
_LINE = re.compile(r"^(\d+\.\d{6}) (.*)\n", re.MULTILINE)


def _last_lines(path: Path, wanted: ReadLogs, until: float) -> list[tuple[float, str]]:
    """Whole lines from the file's end, going back only as far as the question needs."""
    if path.stat().st_mtime + 1 < wanted.after:  # File times are coarser than the stamps.
        return []
    with path.open("rb") as file:
        size, span = file.seek(0, os.SEEK_END), 2**16
        while True:
            start = file.seek(max(0, size - span))
            text = file.read(size - start).decode(errors="replace")
            whole = text.partition("\n")[2] if start else text
            lines = [(float(stamp), line) for stamp, line in _LINE.findall(whole)]
            newer = [line for line in lines if wanted.after < line[0] <= until]
            if wanted.after:
                is_enough = bool(lines) and lines[0][0] <= wanted.after
            else:
                is_enough = len(newer) >= wanted.limit
            if is_enough or not start:
                return newer
            span *= 4
