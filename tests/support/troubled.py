"""Three applications and eight deployments. One fails, one is slow, one leaks, and one is stuck."""

import contextlib
import socket

from tests.support.harness import wait_until

SHOP = """
    @serve.deployment
    class Prices:
        async def __call__(self):
            return {}["currency"]  # The failure.

    @serve.deployment
    class Stock:
        async def __call__(self):
            return 3

    @serve.deployment
    class Shop:
        def __init__(self, prices, stock):
            self.prices, self.stock = prices, stock

        async def __call__(self, request):
            await self.stock.remote()
            try:
                return await self.prices.remote()
            except KeyError:
                return "no price"

    app = Shop.bind(Prices.bind(), Stock.bind())
"""

SEARCH = """
    @serve.deployment
    class Ranker:
        async def __call__(self):
            await asyncio.sleep(1.2)

    @serve.deployment
    class Search:
        def __init__(self, ranker):
            self.ranker = ranker

        async def __call__(self, request):
            await self.ranker.remote()
            return "found"

    app = Search.bind(Ranker.bind())
"""

MEDIA = """
    @serve.deployment
    class Thumbnails:
        def __init__(self):
            self.cache = []

        async def __call__(self):
            if len(self.cache) < 1500:
                self.cache.append(b"x" * 2**19)

    @serve.deployment
    class Transcoder:
        async def __call__(self):
            wait_for_gate("transcoder")  # It blocks the event loop.

    @serve.deployment
    class Media:
        def __init__(self, thumbnails, transcoder):
            self.thumbnails, self.transcoder = thumbnails, transcoder

        async def __call__(self, request):
            callee = self.transcoder if "video" in request.url.path else self.thumbnails
            await callee.remote()
            return "done"

    app = Media.bind(Thumbnails.bind(), Transcoder.bind())
"""

STUCK_REQUEST = "the-stuck-request"


def line_of(instance, module, text):
    """The number of the module's line that has this text."""
    lines = (instance.folder / f"{module}.py").read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if text in line)


@contextlib.contextmanager
def troubled(instance):
    """Deploy the applications, and keep their traffic going. Every trouble has begun to show."""
    for name, source in {"shop": SHOP, "search": SEARCH, "media": MEDIA}.items():
        instance.deploy(source, "--name", name, "--route-prefix", f"/{name}", module=name)

    def has_symptom(app, deployment, kind):
        return kind in [one["kind"] for one in instance.deployment(deployment, app)["symptoms"]]

    with (
        instance.traffic(1, "/shop", pause_s=0.1),
        instance.traffic(2, "/search"),
        instance.traffic(1, "/media", pause_s=0.1),
        socket.create_connection(("127.0.0.1", instance.port)) as stuck,
    ):
        head = f"GET /media/video HTTP/1.1\r\nhost: a\r\nx-request-id: {STUCK_REQUEST}\r\n\r\n"
        stuck.sendall(head.encode())
        wait_until(lambda: has_symptom("media", "Thumbnails", "growing"), 60, 0.25)
        wait_until(lambda: has_symptom("media", "Transcoder", "hanging"))
        wait_until(lambda: has_symptom("search", "Ranker", "slow"))
        yield instance
