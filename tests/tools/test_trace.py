import gzip
import json
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from miniserve.exceptions import ConfigError
from miniserve.tools import trace
from miniserve.tools.trace import Trace, read_trace
from miniserve.tools.trace.table import MAX_LINE

CLEAN = "timestamp,duration_s\n10,0.5\n11.5,0.25\n14,2\n"
EXPECTED = Trace([0, 1.5, 4], [0.5, 0.25, 2])


@pytest.fixture
def read(tmp_path):
    def read(text, service_time_s=None):
        path = tmp_path / "trace.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_trace(path, service_time_s)

    return read


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", " | "),
        CLEAN.replace("\n", "\n\n,\n"),
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
        ("Café traffic, by timestamp\n\n" + CLEAN).encode("cp1252"),
        '"Duration (s)", "TimeStamp",note\n2,14,"a,\nb"\n0.5,10\n0.25,11.5,,\n',
        "timestamp,duration_s\n10,0.5\n# joined\ntimestamp,duration_s\n11.5,0.25\n14,2",
        "timestamp_ms,duration_ms\n1700000000000,500\n1700000001500,250\n1700000004000,2000\n",
        'timestamp,duration_s\n"1,700,000,000",.5\n"1,700,000,001.5",.25\n"1,700,000,004",2\n',
        '{"Timestamp": 14, "duration_s": 2}\n\n{"duration_s": "0.5", "timestamp": 10}\n'
        '{"timestamp": 11.5, "duration_s": 0.25}',
    ],
)
def test_a_trace_as_people_save_it_reads_like_a_clean_one(read, saved):
    assert read(saved) == EXPECTED


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("1700000000.1", "1700000090.6"),
        ("2023-11-16 23:59:00.0000000", "2023-11-17 00:00:30.5000000"),
        ("2023-11-16T23:59:00Z", "2023-11-17T01:00:30.5+01:00"),
        ("2023/11/16 23:59:00 UTC", "2023/11/17 0:00:30.5 UTC"),
        ("16.11.2023 23:59", "17.11.2023 00:00:30,5"),
        ("11/16/23 11:59 PM", "11/17/23 12:00:30.5 AM"),
        ("01/02/2024 10:00:00", "01/02/2024 10:01:30.5"),
        ("Nov 16, 2023 23:59:00", "November 17, 2023 00:00:30.5"),
        ("Thu, 16 Nov 2023 23:59:00 GMT", "17/Nov/2023:00:00:30.5 +0000"),
    ],
)
def test_timestamps_are_seconds_or_dates(read, first, second):
    assert read(f'TIMESTAMP,Tokens\n"{second}",1\n"{first}",2\n') == Trace([0, 90.5])


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("", 1, "no header"),
        ("time,size\n1,2\n", 1, "'timestamp' column"),
        ("timestamp,Timestamp\n1,2\n", 1, "two columns"),
        ("timestamp\n1\nsoon\n", 3, "got 'soon'"),
        ("timestamp\n1\nnan\n", 3, "got 'nan'"),
        ("timestamp\n2024-01-01 10:00\n17\n", 3, "one way throughout"),
        ("timestamp\n2024-01-01 10:00\n2024-01-01 10:01Z\n", 3, "time zone"),
        ("timestamp\n01/02/2024 10:00\n02/02/2024 10:00\n", 3, "two ways"),
        ("timestamp\tduration_s\n1\t1,234\n", 2, "two ways"),
        ("timestamp\n1700000000000\n", 2, "timestamp_ms"),
        ("timestamp\n1700000000\n0\n", 2, "over a year after '0' on line 3"),
        ("timestamp,duration_s\n1,5,0,25\n", 2, "4 cells under 2 headers"),
        ("timestamp,duration_s\n1,-2\n", 2, "got '-2'"),
        ("timestamp,duration_s\n1,2\n2,\n", 3, "--service-time"),
        ("timestamp,duration_s\n1,2\n,2\n", 3, "no timestamp"),
        ('timestamp,note\n1,"open\n2,x\n', 3, "quotes"),
        ('{"timestamp": 1}\n{"timestamp": \n{"timestamp": 3}\n', 2, "JSON object"),
        ('{"timestamp": true}\n', 1, "got True"),
        ('{"timestamp": 1}\n{"timestamp_ms": 2000}\n', 2, "unit"),
        ('{"timestamp_ms": 1000}\n{"timestamp": 2}\n', 2, "unit"),
        ('[{"timestamp": 1}]', 1, "JSON array"),
        (gzip.compress(CLEAN.encode(), mtime=0), 1, "unpack it"),
        (b"\x1f\x8b\x08\n{\x93\xfe\n", 2, "unpack it"),
        ('{timestamp": 1}\n{"timestamp": 2}\n', 1, "JSON object"),
        (b"PK\x03\x04", 1, "save it as CSV"),
        pytest.param("timestamp\n" + "1" * (MAX_LINE + 1), 2, "longer", id="long line"),
    ],
)
def test_a_doubtful_trace_is_refused_with_the_line_and_the_cause(read, text, line, words):
    with pytest.raises(ConfigError) as caught:
        read(text)
    assert f"trace.csv:{line}: " in str(caught.value)
    assert words in str(caught.value)


def test_service_time_fills_in_only_what_is_missing(read):
    assert read("timestamp\n1\n2\n").durations is None
    assert read("timestamp\n1\n2\n", 0.3).durations == [0.3, 0.3]
    assert read("timestamp,duration_s\n1,\n2,5\n", 0.3).durations == [0.3, 5]
    with pytest.raises(ConfigError, match="--service-time"):
        read(CLEAN, float("nan"))


def test_an_access_log_is_a_trace(read, caplog):
    keys = ("timestamp", "duration_s", "method", "path", "app")
    lines = [
        (1700000002, 1, "POST", "/b?x=1", "shop"),
        (1700000003, None, "GET", "/refused", "shop"),
        (1700000001, None, "GET", "/favicon.ico", None),
        (1700000000, 5, "GET", "/a", "shop"),
    ]
    text = "".join(json.dumps(dict(zip(keys, line, strict=True))) + "\n" for line in lines)
    assert read(text + '{"timestamp": 17') == Trace(
        [0, 2, 3], [5, 1, 3], [("GET", "/a"), ("POST", "/b?x=1"), ("GET", "/refused")]
    )
    assert "unfinished last line" in caplog.text
    assert "matched no application" in caplog.text


def test_an_access_log_may_have_lines_with_and_without_a_version(read):
    line = {"timestamp": 1, "duration_s": 2, "app": "shop"}
    lines = [line, line | {"version": "ab12"}, line | {"version": None}]
    assert read("".join(json.dumps(each) + "\n" for each in lines)) == Trace([0] * 3, [2] * 3)


def test_a_log_that_ends_within_a_character_loses_only_its_last_line(read):
    assert read('{"timestamp": 1}\n{"timestamp": 2, "app": "é'.encode()[:-1]) == Trace([0])


def test_no_file_no_requests_and_too_many_are_refused(read, tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match="cannot read"):
        read_trace(tmp_path / "gone.csv")
    with pytest.raises(ConfigError, match="no requests"):
        read("timestamp\n")
    monkeypatch.setattr(trace, "MAX_REQUESTS", 2)
    with pytest.raises(ConfigError, match="at most 2"):
        read(CLEAN)


samples = st.sampled_from(
    [
        CLEAN,
        "timestamp;duration_s\n16.11.2023 23:59:00;0,5\n17.11.2023 00:00:30;1\n",
        "timestamp\n2023-11-16T23:59:00Z\n0001-01-01T00:00:00+01:00\n",
        '{"timestamp": 1e308, "duration_s": [1]}\n{"timestamp": -1e308, "path": 3}\n',
    ]
)
pieces = st.sampled_from([*'\n\r\t\0,;"-.{}9', "e999"]).map(str.encode) | st.binary(max_size=4)


@settings(
    derandomize=True, deadline=None, max_examples=300, suppress_health_check=list(HealthCheck)
)
@given(sample=samples, edits=st.lists(st.tuples(st.integers(0, 80), pieces), max_size=3))
def test_a_damaged_trace_reads_soundly_or_gets_a_clear_error(read, sample, edits):
    data = sample.encode()
    for at, piece in edits:
        data = data[:at] + piece + data[at + 1 :]
    try:
        found = read(data, 1)
    except ConfigError as error:
        assert re.search(r"trace\.csv(:\d+)?: ", str(error))
    else:
        assert found.arrivals[0] == 0
        assert found.arrivals == sorted(found.arrivals)
        assert len(found.durations) == len(found.arrivals)
        assert all(0 <= value <= trace.MAX_SECONDS for value in found.arrivals + found.durations)
