import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from miniserve.policy.affinity import key_of, weight
from tests.support.harness import wait_until

APP = """
    @serve.deployment(num_replicas=3, max_ongoing_requests=1)
    class Model:
        async def __call__(self, gate_name=None):
            if gate_name:
                record("held", os.getpid())
                await gate(gate_name)
            return os.getpid()

    @serve.deployment(num_replicas=2)
    class Front:
        def __init__(self, model):
            self.model = model

        async def __call__(self, request):
            return [os.getpid(), await self.model.remote(request.query_params.get("gate"))]

    app = Front.bind(Model.bind())
"""


def homes(count):
    keys = {number: key_of(f"Model-{number}") for number in range(count)}
    sessions = [key_of(f"user {number}") for number in range(5000)]
    return [max(keys, key=lambda number: weight(one, keys[number])) for one in sessions]


def test_sessions_spread_evenly_and_a_new_replica_moves_only_its_share():
    before, after = homes(9), homes(10)
    assert all(430 < count < 570 for count in Counter(after).values())
    assert {new for old, new in zip(before, after, strict=True) if old != new} == {9}


def test_the_hash_is_the_one_that_other_releases_use():
    assert weight(key_of("session"), key_of("Model-1")) == 1140938492840204118


def test_every_router_sends_a_session_to_one_replica_while_it_has_room(instance):
    instance.serve(APP, "--proxies", 2)

    def pids(session, query=""):
        return tuple(instance.get(f"/{query}", headers={"X-Session-Id": session}).json())

    seen = {session: {pids(session) for _ in range(4)} for session in "abcdefghijkl"}
    assert {len(answers) for answers in seen.values()} == {1}
    models = {session: answers.pop()[1] for session, answers in seen.items()}
    assert len(set(models.values())) > 1

    for session in "abc":  # The first call of a new router, whose links are not open yet.
        script = f"""
            handle = serve.get_deployment_handle("Model", "default").options(session_id={session!r})
            print(handle.remote().result())
        """
        assert int(instance.script(script).stdout) == models[session]

    with ThreadPoolExecutor() as pool:
        held = pool.submit(pids, "a", "?gate=end")
        wait_until(lambda: instance.records("held"))
        assert pids("a")[1] != models["a"]
        instance.open_gate("end")
    assert held.result()[1] == pids("a")[1] == models["a"]


def test_models_stay_where_they_are_loaded_when_routers_contend(instance):
    source = """
        @serve.deployment(num_replicas=2, max_ongoing_requests=1)
        class Models:
            @serve.multiplexed(max_num_models_per_replica=1)
            async def load(self, model_id):
                record("loads")

            async def __call__(self):
                await self.load(serve.get_multiplexed_model_id())
                await asyncio.sleep(0.01)

        app = Models.bind()
    """
    instance.serve(source, "--proxies", 2)

    def client(model):
        headers = {"serve_multiplexed_model_id": model}
        return [instance.get(headers=headers).status for _ in range(15)]

    with ThreadPoolExecutor(24) as pool:
        assert json.dumps(list(pool.map(client, "ab" * 12))).count("200") == 360
    # In the order of arrival, about half of the calls would load their model.
    assert len(instance.records("loads")) < 90
