"""Clients that send on a schedule whatever comes back, and that may give up waiting."""

import asyncio
import math
import re
import time
from dataclasses import dataclass, field

GAVE_UP = 0
"""In place of a status."""


@dataclass
class Answer:
    sent_s: float
    """Since the start of the run."""
    seconds: float
    status: int
    head: str = ""
    text: str = ""


@dataclass
class Clients:
    """`rate` requests a second, evenly spaced. `answers` are in the order of sending."""

    rate: float
    path: str = "/"
    patience_s: float | None = None
    headers: dict = field(default_factory=dict)
    answers: list = field(default_factory=list)

    def with_status(self, status):
        return [answer for answer in self.answers if answer.status == status]

    def latency_s(self, quantile):
        times = sorted(answer.seconds for answer in self.with_status(200))
        return times[math.ceil(quantile * len(times)) - 1]

    async def send(self, port, seconds):
        began = time.monotonic()
        tasks = []
        for number in range(int(self.rate * seconds)):
            await asyncio.sleep(began + number / self.rate - time.monotonic())
            tasks.append(asyncio.create_task(self._ask(port, began)))
        self.answers = await asyncio.gather(*tasks)

    async def _ask(self, port, began):
        sent_at = time.monotonic()
        try:
            async with asyncio.timeout(self.patience_s):
                response = await self._exchange(port)
        except TimeoutError:
            return Answer(sent_at - began, time.monotonic() - sent_at, GAVE_UP)
        head, _, text = response.partition("\r\n\r\n")
        status = int(re.match(r"HTTP/1.1 (\d+)", head)[1])
        return Answer(sent_at - began, time.monotonic() - sent_at, status, head, text)

    async def _exchange(self, port):
        headers = {"host": "test", "connection": "close", **self.headers}
        lines = [f"GET {self.path} HTTP/1.1", *map(": ".join, headers.items()), "", ""]
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            writer.write("\r\n".join(lines).encode())
            return (await reader.read()).decode()
        finally:
            writer.close()


def run(port, seconds, *groups):
    """Let all groups of clients send at once, and wait for their last answers."""

    async def send_all():
        await asyncio.gather(*(group.send(port, seconds) for group in groups))

    asyncio.run(send_all())
