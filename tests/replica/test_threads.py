"""A plain `def` handler runs in a thread, and may still give work to the replica's event loop."""

PROGRAM = """
import queue

@serve.deployment
class Worker:
    def __init__(self):
        self.loop = asyncio.get_running_loop()

    def __call__(self):
        words = queue.Queue()
        self.loop.run_in_executor(None, words.put, "from the executor")
        return words.get(timeout=30)

    def later(self):
        return self.loop.run_in_executor(None, str.upper, "awaited")

    @serve.batch
    async def spell(self, words):
        for letters in zip(*words):
            yield letters

app = Worker.bind()
"""


def test_a_plain_handler_uses_the_default_executor(shared, deploy, handle_of):
    deploy("executor", PROGRAM)
    assert shared.get("/executor").text == "from the executor"
    handle = handle_of("executor")
    assert handle.later.remote().result() == "AWAITED"
    assert list(handle.options(stream=True).spell.remote("ab")) == ["a", "b"]
