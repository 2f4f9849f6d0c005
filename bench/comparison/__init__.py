"""The parts of bench/compare.py."""


class BenchError(Exception):
    """A server did not start, or gave a wrong answer."""
