import pickle
import subprocess
import sys

import msgpack
import pytest

from miniserve import _context, metrics
from miniserve.metrics import Counter, Gauge, Histogram


@pytest.fixture(autouse=True)
def no_metrics(monkeypatch):
    monkeypatch.setattr(metrics, "_families", {})


def samples():
    return [sample for family in metrics.snapshot() for sample in family["samples"]]


def test_each_kind_becomes_a_plain_family():
    Counter("hits", "Cache hits.").inc()
    Counter("hits_total").inc(2)
    Gauge("depth").set(-4)
    Histogram("size", boundaries=[1, 10]).observe(5)
    hits, depth, size = msgpack.unpackb(msgpack.packb(metrics.snapshot()))
    assert hits == {
        "name": "hits",
        "type": "counter",
        "help": "Cache hits.",
        "samples": [["hits_total", {}, 3]],
    }
    assert depth["samples"] == [["depth", {}, -4]]
    assert size["samples"] == [
        ["size_bucket", {"le": "1.0"}, 0],
        ["size_bucket", {"le": "10.0"}, 1],
        ["size_bucket", {"le": "+Inf"}, 1],
        ["size_count", {}, 1],
        ["size_sum", {}, 5],
    ]


async def test_a_replica_adds_its_names_and_the_route(monkeypatch):
    counter = Counter("hits", tag_keys=("route", "model")).set_default_tags({"model": "a"})
    replica = _context.ReplicaContext("shop", "Ranker", _context.ReplicaID("Ranker-1"))
    monkeypatch.setattr(_context, "replica", replica)
    _context.request.set(_context.RequestContext(route_prefix="/shop"))
    counter.inc()
    counter.inc(2, {"model": "b"})
    own = {"application": "shop", "deployment": "Ranker", "replica": "Ranker-1", "route": "/shop"}
    assert samples() == [
        ["hits_total", own | {"model": "a"}, 1],
        ["hits_total", own | {"model": "b"}, 2],
    ]


def test_tag_values_are_bounded_and_no_count_is_lost(caplog):
    counter = Counter("hits", tag_keys=("user",))
    for user in range(1500):
        counter.inc(tags={"user": str(user)})
    assert len(samples()) == 1001
    assert samples()[-1] == ["hits_total", {"user": "_other"}, 500]
    assert len(caplog.records) == 1


def test_a_metric_works_after_pickling_into_another_process():
    pickled = pickle.dumps(Gauge("depth"))
    metrics._families.clear()
    pickle.loads(pickled).set(2)
    assert samples() == [["depth", {}, 2]]


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda: Counter("a").inc(0), ValueError, "more than 0"),
        (lambda: Counter("miniserve_requests"), ValueError, "taken"),
        (lambda: Counter("a b"), ValueError, "letters"),
        (lambda: Counter("a", tag_keys=["k"]), TypeError, "tuple"),
        (lambda: Counter("a", tag_keys=("replica",)), ValueError, "already has"),
        (lambda: Counter("a", tag_keys=("k",)).inc(), ValueError, "needs a value"),
        (lambda: Counter("a", tag_keys=("k",)).inc(tags={"k": 1}), TypeError, "str"),
        (lambda: Counter("a").set_default_tags({"k": "v"}), ValueError, "no tag"),
        (lambda: Histogram("a"), ValueError, "boundaries"),
        (lambda: Histogram("a", boundaries=[0, 1]), ValueError, "above 0"),
        (lambda: (Counter("a"), Gauge("a")), ValueError, "another type"),
    ],
)
def test_misuse_is_refused(misuse, error, words):
    with pytest.raises(error, match=words):
        misuse()


def test_a_process_without_metrics_does_not_import_prometheus():
    code = (
        "import sys, miniserve.api.batch, miniserve.metrics as m;"
        "print(m.snapshot(), 'prometheus_client' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[] False\n"
