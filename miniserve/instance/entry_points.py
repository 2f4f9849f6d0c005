"""How each process is started."""

import os
import sys


def python_command(entry: str, python: str = sys.executable) -> list[str]:
    """A command that calls `module:function` with its further arguments."""
    module, _, function = entry.partition(":")
    package_home = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    # -P: a user's queue.py in the working folder must not replace the standard library's.
    # Collecting while the framework is imported finds nothing and takes a tenth of the time.
    code = (
        f"import gc, sys; gc.disable(); sys.path.append({package_home!r}); "
        f"import {module} as m; sys.path.pop(); m.{function}(*sys.argv[1:])"
    )
    return [python, "-P", "-u", "-c", code]
