import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import miniserve as serve
from miniserve.exceptions import ConfigError
from miniserve.policy.ranks import Allocator, Numbers, close_gaps
from tests.support.harness import wait_until

APP = """
    @serve.deployment(
        num_replicas=3,
        max_ongoing_requests=1,
        max_queued_requests=1,
        backpressure_config={"status_code": 429, "retry_after_s": 6.5},
    )
    class Model:
        def reconfigure(self, user_config, rank):
            record("ranks", f"{os.getpid()} {rank.rank}")

        async def __call__(self):
            await gate("end")

        def numbers(self, failing_rank=None):
            context = serve.get_replica_context()
            if context.rank.rank == failing_rank:
                raise KeyError("this one")
            return context.rank.rank, context.rank.local_rank, context.world_size

    app = Model.bind()
"""


def test_ranks_stay_dense_and_a_broadcast_reaches_each(started):
    def ranks():
        latest = dict(map(str.split, started.records("ranks")))
        return {int(latest[str(pid)]): pid for pid in started.pids()}

    def broadcast(arguments="", how=""):
        call = f"serve.get_app_handle('default').broadcast('numbers', {arguments}).results({how})"
        return started.script(f"print(sorted({call}, key=str))").stdout.strip()

    started.deploy(APP)
    assert broadcast() == "[(0, 0, 3), (1, 1, 3), (2, 2, 3)]"
    assert broadcast("1", "return_exceptions=True").count("this one") == 1
    victim = ranks()[0]
    os.kill(victim, signal.SIGKILL)
    wait_until(lambda: ranks().get(0, victim) != victim)
    started.cli("scale", "Model", 2)  # The newest stops, and it has rank 0.
    wait_until(lambda: ranks().keys() == {0, 1})
    assert broadcast() == "[(0, 0, 2), (1, 1, 2)]"


def test_a_full_queue_refuses_as_configured_and_does_not_refuse_a_broadcast(started):
    started.deploy(APP)
    with ThreadPoolExecutor() as pool:
        for count in range(1, 5):
            pool.submit(started.get)
            wait_until(
                lambda n=count: sum(map(started.deployment().get, ("running", "queued"))) == n
            )
        try:
            refused = started.get()
            printed = started.script("""
                response = serve.get_app_handle("default").broadcast("numbers")
                try:
                    response.results(timeout_s=1)
                except TimeoutError:
                    (HERE / "end.gate").touch()
                    print(len(asyncio.run(response.results_async())))
            """).stdout
        finally:
            started.open_gate("end")
    assert (refused.status, refused.headers["retry-after"]) == (429, "7")
    assert printed == "3\n"


def test_numbers_fill_gaps_on_several_nodes():
    allocator = Allocator()
    allocator.hold(Numbers("a", 1, 1, 1))
    taken = []
    for node in "aba":
        taken.append(allocator.lowest_free(node))
        allocator.hold(taken[-1])
    assert taken == [("a", 0, 1, 0), ("b", 2, 0, 0), ("a", 3, 1, 2)]
    before = [Numbers("a", 5, 2, 3), Numbers("b", 1, 0, 0), Numbers("a", 1, 2, 0)]
    assert close_gaps(before) == [("a", 0, 1, 1), ("b", 1, 0, 0), ("a", 2, 1, 0)]


def test_only_the_routers_whose_work_sessions_do_are_accepted():
    def deploy_with(router):
        config = serve.config.RequestRouterConfig(request_router_class=router)
        return serve.deployment(lambda: None, request_router_config=config)

    assert deploy_with("ray.serve.llm.request_router.PrefixCacheAffinityRouter")
    assert deploy_with("ray.serve.experimental.consistent_hash_router:ConsistentHashRouter")
    with pytest.raises((ConfigError, TypeError), match="x-session-id"):
        deploy_with("my:Router")
