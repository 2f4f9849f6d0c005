"""Running the named cases of a benchmark, each on an instance of its own."""

import argparse
import contextlib
import io
import sys
import tempfile
from pathlib import Path

from tests.support.harness import Instance


def run_cases(description, *functions):
    """Run those that the command line names, or all. A case returns whether it met its bound."""
    cases = {function.__name__: function for function in functions}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", metavar="|".join(cases))
    names = parser.parse_args().names
    unknown = set(names) - set(cases)
    if unknown:
        parser.error(f"there is no case {unknown.pop()!r}")
    missed = [name for name in names or cases if not _run(cases[name])]
    if missed:
        sys.exit(f"Missed: {', '.join(missed)}")


def _run(case):
    with tempfile.TemporaryDirectory() as folder:
        instance = Instance(Path(folder))
        try:
            return case(instance)
        finally:
            with contextlib.redirect_stdout(io.StringIO()):  # It prints all that it has logged.
                instance.__exit__()
