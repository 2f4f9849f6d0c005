"""Printing the lines of a node's processes on the worker's stderr, which is the launcher's."""

from miniserve.instance.lossy_output import LossyOutput

_STDERR = 2


class Echo:
    """Lines that cannot be printed are dropped. The log files still have them."""

    def __init__(self, is_enabled: bool) -> None:
        self._output = LossyOutput() if is_enabled else None

    def write(self, process: str, lines: list[str]) -> None:
        if self._output is not None:
            text = "".join(f"[{process}] {line}\n" for line in lines)
            self._output.write(_STDERR, text.encode())

    def flush(self) -> None:
        if self._output is not None:
            self._output.flush()
