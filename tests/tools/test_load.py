import asyncio
import json
import os
import pty
import signal
import socket
import sys
import time
from collections import namedtuple

import pytest
import typer
from aiohttp import web
from typer.testing import CliRunner
from yarl import URL

from miniserve.cli.load import load
from miniserve.exceptions import ConfigError
from miniserve.tools.load.bodies import read_bodies
from miniserve.tools.load.replica_count import count_replicas
from miniserve.tools.load.schedule import due_times, level_at, parse_stages
from miniserve.tools.load.search import is_falling_behind
from miniserve.tools.load.tokens import TokenStream

COMMAND = [sys.executable, "-c", "import typer, miniserve.cli.load as m; typer.run(m.load)"]
Seen = namedtuple("Seen", "time method target headers body")


class Server:
    """Records what arrives. The path says how to answer."""

    def __init__(self):
        self.seen, self.running, self.peak = [], 0, 0
        self.transports, self.in_step = set(), 0
        self.release = asyncio.Event()

    async def handle(self, request):
        body = await request.read()
        self.seen.append(
            Seen(time.monotonic(), request.method, request.raw_path, request.headers, body)
        )
        number = len(self.seen)
        self.running += 1
        self.peak = max(self.peak, self.running)
        try:
            return await self.answer(request, number)
        finally:
            self.running -= 1

    async def answer(self, request, number):
        action = request.path[1:]
        if action == "mixed":
            action = ["ok", "drop", "busy", "cut", "moved", "hold"][(number - 1) % 6]
        if action == "twenty":  # Each step of a search has connections of its own.
            is_new_step = all(one.is_closing() for one in self.transports)
            self.transports.add(request.transport)
            self.in_step = 1 if is_new_step else self.in_step + 1
            action = "busy" if self.in_step > 20 else "ok"
        if action == "hold":
            await self.release.wait()
        if action in ("stream", "cut"):
            response = web.StreamResponse()
            await response.prepare(request)
            for pause in (0.1, 0.3) if action == "stream" else (0,):
                await asyncio.sleep(pause)
                await response.write(b"chunk")
        if action in ("drop", "cut"):
            request.transport.close()
        if action in ("stream", "cut"):
            return response
        await asyncio.sleep(float(request.query.get("sleep", 0)))
        status = {"busy": 503, "moved": 302}.get(action, 200)
        return web.Response(text="ok", status=status, headers={"Location": "/ok"})

    async def has_seen(self, count):
        async with asyncio.timeout(30):
            while len(self.seen) < count:
                await asyncio.sleep(0.005)


@pytest.fixture
async def server(tmp_path, monkeypatch):
    monkeypatch.setenv("MINISERVE_HOME", str(tmp_path / "home"))
    server = Server()
    runner = web.ServerRunner(web.Server(server.handle))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    server.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    yield server
    server.release.set()
    await runner.cleanup()


async def start(*args, stderr=asyncio.subprocess.PIPE):
    return await asyncio.create_subprocess_exec(
        *COMMAND, *map(str, args), stdout=asyncio.subprocess.PIPE, stderr=stderr
    )


async def finish(process, code=0):
    out, err = await process.communicate()
    assert process.returncode == code, err
    assert b"\x1b[K" not in err
    return json.loads(out)


async def run(*args, code=0):
    return await finish(await start(*args, "--json"), code)


def test_a_rate_is_evenly_spaced_and_a_ramp_follows_its_area():
    assert [*due_times(parse_stages("--rate", "4", 100, 1))] == [0, 0.25, 0.5, 0.75]
    up = [*due_times(parse_stages("--rate", "0..200", 1000, 10))]
    down = [*due_times(parse_stages("--rate", "200..0", 1000, 10))]
    assert (len(up), up[250]) == (1000, pytest.approx(5))
    assert (len(down), down[750]) == (1000, pytest.approx(5))


def test_steps_take_their_own_seconds_or_share_the_rest():
    stages = parse_stages("--rate", "0:2,1,2", 100, 6)
    assert [*due_times(stages)] == [2, 3, 4, 4.5, 5, 5.5]
    assert [level_at(stages, now) for now in (1, 3, 5, 7)] == [0, 1, 2, 0]


def test_poisson_arrivals_keep_the_rate_and_vary_the_gaps():
    times = [*due_times(parse_stages("--rate", "1000", 1000, 10), poisson=True)]
    gaps = sorted(b - a for a, b in zip(times, times[1:], strict=False))  # noqa: RUF007
    assert len(times) == pytest.approx(10_000, rel=0.03)
    assert gaps[len(gaps) // 2] == pytest.approx(0.000693, rel=0.05)


async def test_a_closed_loop_holds_its_clients_and_waits_for_the_last_answers(server):
    report = await run(f"{server.url}/?sleep=0.2", "--concurrency", 5, "--duration", 0.7)
    assert server.peak == 5
    assert report["statuses"] == {"200": len(server.seen)}
    assert (report["requests"], report["errors"]) == (len(server.seen), 0)
    assert 0.199 <= report["latency_s"]["p50"] <= report["latency_s"]["max"]


async def test_an_open_loop_keeps_sending_while_nothing_is_answered(server):
    process = await start(f"{server.url}/hold", "--rate", 100, "-n", 40, "--json")
    await server.has_seen(40)
    server.release.set()
    assert (await finish(process))["requests"] == server.peak == 40


async def test_latency_counts_from_when_a_request_was_due_and_a_stalled_generator_warns(server):
    process = await start(server.url, "--rate", 50, "-n", 50, "--json")
    await server.has_seen(1)
    process.send_signal(signal.SIGSTOP)
    await asyncio.sleep(1.3)
    process.send_signal(signal.SIGCONT)
    report = await finish(process)
    assert report["requests"] == len(server.seen) == 50
    assert report["latency_s"]["p50"] > 0.3
    assert "could not keep up" in report["warnings"][0]


async def test_errors_are_counted_by_kind_and_nothing_is_sent_twice(server):
    report = await run(f"{server.url}/mixed", "-c", 1, "-n", 6, "--timeout", 1)
    assert report["requests"] == len(server.seen) == 6
    kinds = ["connection lost", "HTTP 503", "response cut short", "timeout"]
    assert report["errors_by_kind"] == dict.fromkeys(kinds, 1)
    assert report["statuses"] == {"200": 2, "302": 1, "503": 1}
    assert report["latency_s"]["max"] > 0.99


async def test_a_server_that_is_down_fails_the_run():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        report = await run(f"127.0.0.1:{unused.getsockname()[1]}", "-n", 3, "--timeout", 1, code=1)
    assert (report["errors"], report["statuses"]) == (3, {})
    assert "No request was answered" in report["failures"][0]


async def test_first_byte_is_the_bodys_and_only_missed_thresholds_fail(server):
    limits = ["--max-p50", 0.2, "--max-p99", 50, "--max-error-rate", 0, "--min-rps", 1000]
    report = await run(f"{server.url}/stream", "-n", 3, *limits, code=1)
    assert 0.099 <= report["ttfb_s"]["p50"] < report["latency_s"]["p50"]
    assert [text.split()[0] for text in report["failures"]] == ["--max-p50", "--min-rps"]


async def test_method_headers_and_a_json_file_arrive_as_given(server, tmp_path):
    (tmp_path / "body.json").write_text('{"é": 1}', "utf-8-sig")
    flags = ["-X", "put", "-H", "X-Tag: a:b", "-H", "X-Tag: c", "-d", f"@{tmp_path}/body.json"]
    await run(f"{server.url}/a?q=1", "-n", 1, *flags)
    (seen,) = server.seen
    assert (seen.method, seen.target, seen.body) == ("PUT", "/a?q=1", '{"é": 1}'.encode())
    assert seen.headers["Content-Type"] == "application/json"
    assert seen.headers.getall("X-Tag") == ["a:b", "c"]


async def test_an_access_log_replays_its_methods_and_paths_faster(server, tmp_path):
    lines = [(1030, "DELETE", "@x/a b"), (1000, "GET", "/a%2Fb?x=%20"), (1015, "POST", "//b")]
    rows = [json.dumps({"timestamp": t, "method": m, "path": p}) for t, m, p in lines]
    (tmp_path / "log").write_text("\n".join(rows))
    report = await run(server.url, "--trace", tmp_path / "log", "--speed", 30, "-d", "hi")
    assert [(seen.method, seen.target, seen.body) for seen in server.seen] == [
        ("GET", "/a%2Fb?x=%20", b""),
        ("POST", "//b", b"hi"),
        ("DELETE", "/@x/a%20b", b"hi"),
    ]
    assert 0.99 <= report["duration_s"] < 15


async def test_ctrl_c_waits_for_what_is_in_flight_and_reports(server):
    process = await start(f"{server.url}/?sleep=0.3", "-c", 3, "--duration", 100, "--json")
    await server.has_seen(3)
    process.send_signal(signal.SIGINT)
    report = await finish(process)
    assert report["interrupted"]
    assert report["statuses"] == {"200": len(server.seen)}


async def test_a_second_signal_gives_up_waiting(server):
    process = await start(f"{server.url}/hold", "-c", 3, "--duration", 100, "--json")
    await server.has_seen(3)
    process.send_signal(signal.SIGINT)
    process.send_signal(signal.SIGTERM)
    assert (await finish(process, 1))["errors_by_kind"] == {"abandoned": 3}


async def test_a_terminal_gets_progress_and_a_plot_needs_no_instance(server, tmp_path):
    screen, terminal = pty.openpty()
    try:
        plot = tmp_path / "run.svg"
        process = await start(server.url, "--rate", "0..40:1", "--plot", plot, stderr=terminal)
        out, _ = await process.communicate()
        assert b"in flight" in os.read(screen, 10_000)
    finally:
        os.close(screen)
        os.close(terminal)
    assert process.returncode == 0
    assert "200 × 20" in out.decode()
    assert "latency (s)" in plot.read_text()


def test_replicas_are_those_of_the_application_behind_the_url():
    def app(prefix, *states):
        replicas = [{"state": state} for state in states]
        return {"route_prefix": prefix, "deployments": {"D": {"replicas": replicas}}}

    apps = {"a": app("/", "RUNNING"), "b": app("/api", "RUNNING", "RUNNING", "STARTING")}
    apps["c"] = app(None, "RUNNING")
    status = {"address": "h:80", "http_options": {"port": 81}, "applications": apps}
    urls = [
        "http://h:81/api/x",
        "http://h:81/api",
        "http://h:81/apiary",
        "http://h:82/",
        "http://other:81/",
    ]
    assert [count_replicas(status, URL(url)) for url in urls] == [2, 2, 1, None, None]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--rate 5 -c 5", "only one of"),
        ("--rate fast", "a ramp"),
        ("--rate 1,000", "a ramp"),
        ("--rate 0", "above 0"),
        ("-c 1000000", "20,000"),
        ("--rate 5:20,9 --duration 20", "longer --duration"),
        ("--speed 2", "goes with --trace"),
        ("--trace gone.csv", "cannot read"),
        ("-H Token", "Name: value"),
        ("-X G/T", "a word"),
        ("-d @gone.json", "cannot read"),
        ("--plot run.txt", ".png"),
        ("--plot gone/run.png", "no folder"),
        ("--duration nan", "above 0"),
        ("--max-error-rate 5", "fraction"),
    ],
)
async def test_bad_flags_are_refused_before_anything_is_sent(server, flags, words):
    app = typer.Typer()
    app.command()(load)
    result = CliRunner().invoke(app, [server.url, *flags.split()])
    assert isinstance(result.exception, ConfigError) or result.exit_code == 2
    assert words in f"{result.exception} {result.output}"
    assert not server.seen


def test_a_plot_without_matplotlib_is_refused_with_the_way_out(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ConfigError, match="pip install matplotlib"):
        load("http://127.0.0.1:0/", plot=tmp_path / "run.png")


def bodies_seen(server):
    return [(seen.body, seen.headers["Content-Type"]) for seen in server.seen]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_the_lines_of_a_file_are_sent_in_turn(server, tmp_path, encoding):
    (tmp_path / "bodies").write_bytes('{"a": "é\u2028"}\r\n\r\n[2]'.encode(encoding))
    await run(server.url, "--bodies", tmp_path / "bodies", "-c", 1, "-n", 3)
    first = ('{"a": "é\u2028"}'.encode(), "application/json")
    assert bodies_seen(server) == [first, (b"[2]", "application/json"), first]
    assert server.seen[0].method == "POST"


async def test_the_files_of_a_folder_are_sent_with_their_types(server, tmp_path):
    folder = tmp_path / "images"
    (folder / "inner").mkdir(parents=True)
    for name in ("b.png", "a", ".DS_Store"):
        (folder / name).write_bytes(b"\xff" + name.encode())
    await run(server.url, "--bodies", folder, "--rate", 50, "-n", 2)
    expected = [(b"\xffa", "application/octet-stream"), (b"\xffb.png", "image/png")]
    assert sorted(bodies_seen(server)) == expected


async def test_every_repeated_body_is_sent(server):
    await run(server.url, "-d", "one", "-d", "two", "-c", 1, "-n", 2)
    assert [seen.body for seen in server.seen] == [b"one", b"two"]


async def test_a_trace_sends_its_own_bodies(server, tmp_path):
    rows = [{"body": {"a": 1}}, {"body": "text", "method": "PUT"}, {}, {"method": "GET"}]
    lines = [json.dumps(row | {"timestamp": index / 20}) for index, row in enumerate(rows)]
    (tmp_path / "trace").write_text("\n".join(lines))
    await run(server.url, "--trace", tmp_path / "trace", "-d", "spare")
    sent = {(seen.method, seen.body) for seen in server.seen}
    assert sent == {("POST", b'{"a":1}'), ("PUT", b"text"), ("POST", b"spare"), ("GET", b"")}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \n", "is empty"),
        (b'{"a": 1}\n{"a":\n', ":2: .* is not valid JSON"),
        (b"\x89PNG\xff", "is not text"),
        (None, "No such file"),
    ],
)
def test_a_bad_bodies_file_names_its_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "bodies").write_bytes(content)
    with pytest.raises(ConfigError, match=cause):
        read_bodies(tmp_path / "bodies")


@pytest.mark.parametrize("flag", ["--max-p50", "--max-p99", "--max-ttfb-p99", "--min-rps"])
async def test_a_run_without_a_success_meets_no_threshold(server, flag):
    report = await run(f"{server.url}/busy", "-n", 5, flag, 9, code=1)
    assert report["failures"] == [f"{flag} 9 was missed: no request succeeded (HTTP 503)."]


async def test_the_search_finds_the_rate_at_which_a_server_begins_to_refuse(server, tmp_path):
    plot = tmp_path / "rates.svg"
    flags = ("--find-max", "--max-p99", 30, "--duration", 0.5, "--rate", 8, "--plot", plot)
    report = await run(f"{server.url}/twenty", *flags)
    # A step of 0.5 s at 40 a second has 20 requests.
    assert 38 <= report["max_rate"] <= 40
    assert [step["rate"] for step in report["steps"][:4]] == [8, 16, 32, 64]
    assert report["errors"] == 0
    assert "latency (s)" in plot.read_text()


async def test_a_search_that_no_rate_passes_fails(server):
    flags = ("--find-max", "--max-p99", 0.01, "--duration", 0.5, "--rate", 8)
    report = await run(f"{server.url}/?sleep=0.05", *flags, code=1)
    assert report["max_rate"] is None
    assert [step["rate"] for step in report["steps"]] == [8, 4]


@pytest.mark.parametrize(
    ("latency_at", "expected"),
    [
        (lambda time: 0.1 + 0.1 * time, True),
        (lambda time: 0.1 + time % 0.5, False),
        (lambda time: 2 if 2 < time < 3.7 else 0.1, False),
    ],
    ids=["growing", "varied", "one-stall"],
)
def test_only_a_queue_that_keeps_growing_counts_as_falling_behind(latency_at, expected):
    latencies = [(index / 100, latency_at(index / 100)) for index in range(500)]
    assert is_falling_behind(latencies, 5) == expected


@pytest.mark.parametrize(
    ("events", "events_with_text", "count"),
    [
        ([{"choices": [{"delta": {"role": "assistant", "content": ""}}]}], 0, 0),
        ([{"choices": [{"delta": {"content": "é"}}]}] * 2, 2, 2),
        ([{"choices": [{"text": "a b", "index": 0}]}, {"usage": {"completion_tokens": 2}}], 1, 2),
        ([{"type": "response.output_text.delta", "delta": "a"}, {"price": 3}, 5], 1, 1),
    ],
)
def test_tokens_are_counted_however_a_stream_is_split(events, events_with_text, count):
    text = "".join(f"data: {json.dumps(event)}\r\n\r\n" for event in events) + "data: [DONE]\n\n"
    stream = TokenStream()
    for byte in text.encode():
        stream.feed(bytes([byte]), now=1)
    assert (len(stream.times), stream.count) == (events_with_text, count)
