"""Measure miniserve beside Starlette on uvicorn, Mosec, LitServe, BentoML and Ray Serve.

    python bench/compare.py
    python bench/compare.py --servers miniserve,uvicorn --cases noop,memory

It needs Linux and wrk, and for Ray root or user namespaces. docs/performance.md has the method.
The exit code is 1 if a server did not start or gave a wrong answer. The table shows missed targets.
"""

import argparse
import compileall
import os
import platform
import re
import shlex
import shutil
import signal
import sys
import time
from pathlib import Path

from comparison import BenchError, environments, report
from comparison.cases import CASES, RAY_CASES
from comparison.servers import NAMES, RAYS
from comparison.stage import Stage

import miniserve


def some_of(known):
    def parse(text):
        if unknown := [name for name in text.split(",") if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return list(dict.fromkeys(text.split(",")))

    return {"type": parse, "default": list(known), "help": f"some of {','.join(known)}"}


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def read_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", **some_of(CASES))
    parser.add_argument("--servers", **some_of(NAMES))
    parser.add_argument("--rounds", type=positive, default=3, help="turns for each server")
    parser.add_argument("--seconds", type=positive, default=3, help="the length of a turn")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "out")
    options = parser.parse_args()
    if "miniserve" not in options.servers:
        parser.error("--servers must include miniserve.")
    if sys.platform != "linux" or not shutil.which("wrk"):
        parser.error("this benchmark needs Linux, and wrk on the PATH.")
    if not RAY_CASES.intersection(options.cases):
        options.servers = [name for name in options.servers if name not in RAYS]
    return options


def prepare(options):
    """Fetch what is missing. For Ray, then start again with no network but loopback."""
    further_packages = []
    if "images" in options.cases:
        further_packages = environments.image_packages()
        os.environ["BENCH_IMAGE_MODEL"] = environments.export_image_model()
    for name in options.servers:
        environments.install(name, further_packages)
    if "embed" in options.cases and "BENCH_MODEL" not in os.environ:
        os.environ["BENCH_MODEL"] = environments.fetch_model()
    if set(RAYS).intersection(options.servers) and not environments.has_only_loopback():
        os.execvp("unshare", environments.on_loopback(sys.executable, *sys.argv))
    # pip compiled the peers, but it does not compile an editable install.
    compileall.compile_dir(Path(miniserve.__file__).parent, quiet=1)


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = model[1] if model else platform.machine()
    return f"{len(os.sched_getaffinity(0))} cores of {cpu} and Python {platform.python_version()}"


def run(options, results):
    with Stage(options.servers, options.rounds, options.seconds) as stage:
        for case in options.cases:
            began = time.monotonic()
            try:
                for row, entrant, value in CASES[case](stage):
                    results["samples"].setdefault(row, {}).setdefault(entrant, []).append(value)
                    print(f"  {row:9}{entrant:16}{value:12,.3f} {report.ROWS[row].unit}")
            except BenchError as error:
                stage.fail(error)
            results["failures"] += [f"`{case}`: {failure}" for failure in stage.failures]
            stage.failures.clear()
            report.write(results, options.out)
            print(f"{case} took {time.monotonic() - began:.0f} s")


def main():
    options = read_options()
    prepare(options)
    sys.stdout.reconfigure(line_buffering=True)
    # The servers are paused between turns, so they must be ended however this ends.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    results = {
        "command": shlex.join(["python", "bench/compare.py", *sys.argv[1:]]),
        "machine": machine(),
        "versions": {
            package: environments.version_of(package)
            for package in map(environments.package_of, options.servers)
        },
        "samples": {},
        "failures": [],
    }
    try:
        run(options, results)
    except KeyboardInterrupt:
        results["failures"].append("the last case: it was interrupted.")
    report.write(results, options.out)
    print(f"\n{report.markdown(results)}\nThe results are in {options.out}.")
    try:
        report.plot(results, options.out / "results.png")
    except ImportError:
        print('There is no plot, since that needs matplotlib: pip install ".[plot]"')
    sys.exit(bool(results["failures"]))


if __name__ == "__main__":
    main()
