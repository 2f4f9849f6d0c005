"""Traces in other units, durations from a formula, and parts of an access log."""

import json

import pytest

from miniserve.exceptions import ConfigError
from miniserve.tools.trace import read_trace
from miniserve.tools.trace.formula import parse_service_time
from miniserve.tools.trace.selection import Selection


@pytest.fixture
def read(tmp_path):
    def read(content, service_time=None, **options):
        if not isinstance(content, str):
            content = "".join(json.dumps(row) + "\n" for row in content)
        (tmp_path / "trace").write_text(content)
        formula = service_time and parse_service_time(service_time)
        return read_trace(tmp_path / "trace", formula, **options)

    return read


def column(times):
    return "\n".join(["timestamp", *map(str, times)])


@pytest.mark.parametrize(
    ("unit", "first", "step"),
    [("ms", 0, 500), ("ms", 1.7e12, 500), ("ns", 1.7e18, 5e8), ("d", 45_000, 0.5 / 86_400)],
)
def test_a_time_unit_scales_the_timestamps(read, caplog, unit, first, step):
    trace = read(column(first + step * index for index in range(100)), time_unit=unit)
    assert trace.arrivals == pytest.approx([0.5 * index for index in range(100)], abs=1e-5)
    assert not caplog.text


@pytest.mark.parametrize(
    ("first", "step", "advice"),
    [
        (0, 360, "--time-unit ms"),
        (45_000.5, 1 / 86_400, "--time-unit d"),
        (0, 0.36, None),
        (0, 15, None),
        (1.7e9, 360, None),
        (45_000, 0.5, None),
    ],
)
def test_timestamps_that_look_like_another_unit_get_a_warning(read, caplog, first, step, advice):
    text = column(first + step * index for index in range(100))
    read(text, time_unit="s")
    assert not caplog.text
    read(text)
    assert advice in caplog.text if advice else not caplog.text


@pytest.mark.parametrize("times", [[1.7e12, 1.7e12 + 5], [0, 4e7]])
def test_timestamps_that_cannot_be_seconds_name_the_flag(read, times):
    with pytest.raises(ConfigError, match="--time-unit"):
        read(column(times))


def test_a_spreadsheets_error_is_no_comment(read):
    with pytest.raises(ConfigError, match=r":3: .*#N/A"):
        read("timestamp,x\n1,1\n#N/A,2\n3,3")


@pytest.mark.parametrize(
    "saved",
    [
        "Timestamp,Response tokens,in\n1,100,\n0,200,",
        "timestamp;response_tokens\n1;100,0\n0;200,0",
        [{"timestamp": 1, "ResponseTokens": 100}, {"ResponseTokens": "200", "timestamp": 0}],
    ],
)
def test_a_formula_gives_each_duration(read, saved):
    assert read(saved, " max(0.02*Response_tokens, 3) + 2**-1").durations == [4.5, 3.5]


def test_a_formula_replaces_durations_and_a_number_only_fills_them_in(read):
    assert read("timestamp,duration_s\n0,2", "duration_s / 2").durations == [1]
    assert read("timestamp,duration_s\n0,2\n1,", "1/4").durations == [2, 0.25]


@pytest.mark.parametrize(
    ("formula", "cause"),
    [
        ("Tokns * 2", "uses 'Tokns', which is no column.*Tokens"),
        ("__import__('os').getpid()", "is not arithmetic"),
        ("Tokens.real", "is not arithmetic"),
        ("[Tokens][0]", "is not arithmetic"),
        ("'a' * 9", "is not arithmetic"),
        ("Tokens +", "is not arithmetic"),
        ("", "is not arithmetic"),
        ("1+" * 400 + "1", "longer than"),
        ("9**9**9**9", "should be 0 to"),
        ("1 / (Tokens - 7)", ":3: .*gives nan"),
        ("Tokens - 8", ":3: .*gives -1"),
        ("Name", ":2: Name should be a number, got 'a'"),
    ],
)
def test_a_bad_formula_names_its_cause(read, formula, cause):
    with pytest.raises(ConfigError, match=cause):
        read("timestamp,Tokens,Name\n0,9,a\n1,7,b", formula or " ")


def line(timestamp, app, deployment, duration_s, **more):
    fields = {"app": app, "deployment": deployment, "duration_s": duration_s}
    return {"timestamp": timestamp, **fields, **more}


LOG = [
    line(0, "a", "Front", 1.0, max_ongoing_requests=50),
    line(0.1, "a", "Model", 0.5, kind="call", max_ongoing_requests=8),
    line(0.2, "a", "Model", 0.12, kind="batch", batch_size=2),
    line(1, "b", "Other", 2.0),
    line(2.1, "a", "Model", 0.7, kind="call", max_ongoing_requests=8),
    line(2.2, "a", "Model", 0.14, kind="batch", batch_size=4),
]


def test_inner_calls_are_read_only_for_their_deployment(read):
    assert read(LOG).durations == [1, 2]
    assert read(LOG, selection=Selection(app="b")).durations == [2]
    selection = Selection(deployment="Model")
    assert read(LOG, selection=selection).durations == [0.5, 0.7]
    assert selection.slots == 8
    assert selection.fit_batches() == pytest.approx((4, 0.1, 0.01))


@pytest.mark.parametrize(
    ("names", "cause"),
    [(("c", None), "no application 'c'.*a, b"), (("b", "Model"), "no deployment 'Model'.*inner")],
)
def test_an_unknown_name_lists_the_known(read, names, cause):
    with pytest.raises(ConfigError, match=cause):
        read(LOG, selection=Selection(*names))


def test_a_point_that_may_separate_thousands_is_not_guessed_at(read):
    assert read("timestamp;n\n0;1.5", "n").durations == [1.5]
    with pytest.raises(ConfigError, match="can be read in two ways"):
        read("timestamp;n\n0;1.374", "n")
