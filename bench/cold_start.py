"""Wake-up time, redeploy time, memory and speed of DistilBERT on PyTorch, in each `warm_start`.

    python bench/cold_start.py [--rounds 5] [--load-s 60] [--ray PYTHON]

Each figure is a ratio to "off" in the same run, and the exit code is 1 if one misses its bound. It
needs Linux, torch and transformers. `--ray` names a Python that also has `ray[serve]`, and needs
root: Ray runs in a network namespace that has only loopback.
"""

import argparse
import contextlib
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.harness import Instance, wait_until

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MODES = ("off", "libraries", "model")
MOST_REPLICAS = 4
APP = """
import torch
from transformers import pipeline

@serve.deployment(warm_start={mode!r}, max_ongoing_requests=1, **{scaling!r})
class Sentiment:
    def __init__(self):
        self.classify = pipeline("sentiment-analysis", {folder!r})
        self.classify("Warm up.")

    def __call__(self, request):
        texts = ["A small framework that starts fast."] * int(request.query_params.get("n", 1))
        began_at = time.perf_counter()
        self.classify(texts, batch_size=len(texts))
        return {{"s": time.perf_counter() - began_at, "threads": torch.get_num_threads()}}

app = Sentiment.bind()  # Edit {edit}.
"""
FROM_ZERO = {"autoscaling_config": {"min_replicas": 0, "downscale_delay_s": 1}}


def timed(function, *arguments):
    began_at = time.monotonic()
    function(*arguments)
    return time.monotonic() - began_at


def ask(instance, path="/"):
    reply = instance.get(path)
    assert reply.status == 200, reply.text
    return reply.json()


def total_mb(instance):
    """The PSS of the whole instance, so that a page which moves between processes counts once."""
    total = 0
    for pid in instance.processes():
        with contextlib.suppress(psutil.Error):
            total += psutil.Process(pid).memory_full_info().pss
    return total / 1e6


def scale(instance, count):
    instance.cli("scale", "Sentiment", count)
    wait_until(lambda: len(instance.replicas(state=None)) == len(instance.pids()) == count, 120)


def memory_after_load(instance, count, seconds):
    scale(instance, count)
    with instance.traffic(2 * count) as traffic:
        time.sleep(seconds)
    assert not traffic.failures
    return total_mb(instance)


def measure(instance, mode, folder, arguments):
    def deploy(edit, scaling):
        instance.deploy(APP.format(mode=mode, scaling=scaling, folder=folder, edit=edit))

    figures = {"launch_s": timed(deploy, 0, {})}
    rounds = range(1, arguments.rounds + 1)
    figures["redeploy_s"] = statistics.median(timed(deploy, edit, {}) for edit in rounds)

    one = memory_after_load(instance, 1, arguments.load_s / 10)
    most = memory_after_load(instance, MOST_REPLICAS, arguments.load_s)
    figures["first_mb"] = one
    figures["further_mb"] = (most - one) / (MOST_REPLICAS - 1)

    deploy(0, FROM_ZERO)
    wakes = []
    for _ in rounds:
        wait_until(lambda: not instance.replicas(state=None), 120)
        wakes.append(timed(ask, instance))
    figures["wake_s"] = statistics.median(wakes)
    return figures


def relative_speeds(instances):
    """The modes take turns, so that a change in the machine's speed affects all alike."""
    ratios = {mode: [] for mode in instances}
    for _ in range(60):
        answers = {}
        for mode, instance in instances.items():
            answers[mode] = ask(instance, "/?n=16")
            time.sleep(0.05)  # OpenMP's threads spin for a moment after their work.
        for mode, answer in answers.items():
            assert answer["threads"] == answers["off"]["threads"]
            ratios[mode].append(answers["off"]["s"] / answer["s"])
    return {mode: statistics.median(values) for mode, values in ratios.items()}


def measure_ray(python, folder, arguments):
    program = Path(__file__).parent / "programs/ray_cold_start.py"
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        command = [python, program, folder, arguments.rounds, arguments.load_s, MOST_REPLICAS]
        in_namespace = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        output = subprocess.check_output(
            [*in_namespace, *map(str, command)],
            env=os.environ | {"HOME": home, "RAY_USAGE_STATS_ENABLED": "0"},
            stderr=subprocess.DEVNULL,
            timeout=1200,
        )
    return json.loads(output.splitlines()[-1])


def print_table(results):
    columns = {
        "wake_s": ("From zero", "{:.2f} s"),
        "launch_s": ("First deploy", "{:.1f} s"),
        "redeploy_s": ("Redeploy", "{:.1f} s"),
        "first_mb": ("Memory with one replica", "{:,.0f} MB"),
        "further_mb": ("Each further replica", "{:,.0f} MB"),
        "speed": ("Inference speed", "{:.0%}"),
    }
    print("| |", " | ".join(title for title, _ in columns.values()), "|")
    print("|---" * (len(columns) + 1) + "|")
    for name, figures in results.items():
        cells = [
            form.format(figures[key]) if key in figures else ""
            for key, (_, form) in columns.items()
        ]
        print(f"| {name} |", " | ".join(cells), "|")


def check_bounds(results):
    off = results["off"]
    bounds = [
        ("From zero, by default", off["wake_s"] / results["libraries"]["wake_s"], 5),
        ("From zero, model", off["wake_s"] / results["model"]["wake_s"], 30),
        ("Redeploy, by default", off["redeploy_s"] / results["libraries"]["redeploy_s"], 3),
        ("Further replicas, model", off["further_mb"] / results["model"]["further_mb"], 6),
        ("Speed, by default", results["libraries"]["speed"], 0.95),
        ("Speed, model", results["model"]["speed"], 0.95),
    ]
    for name, ratio, bound in bounds:
        print(f"{name}: {ratio:.2f}× (at least {bound}×){'' if ratio >= bound else ' MISSED'}")
    return all(ratio >= bound for _, ratio, bound in bounds)


@contextlib.contextmanager
def started_instance():
    with tempfile.TemporaryDirectory() as folder:
        instance = Instance(Path(folder))
        try:
            yield instance.start()
        finally:
            with contextlib.redirect_stdout(io.StringIO()):  # It prints all that it has logged.
                instance.__exit__()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--load-s", type=float, default=60)
    parser.add_argument("--ray", metavar="PYTHON")
    arguments = parser.parse_args()
    # From a folder, so that no figure depends on the network.
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])

    results = {}
    for mode in MODES:  # One at a time, as processes that share a library also share its PSS.
        with started_instance() as instance:
            results[mode] = measure(instance, mode, folder, arguments)
    with contextlib.ExitStack() as stack:
        instances = {mode: stack.enter_context(started_instance()) for mode in MODES}
        for mode, instance in instances.items():
            instance.deploy(APP.format(mode=mode, scaling={}, folder=folder, edit=0))
        for mode, speed in relative_speeds(instances).items():
            results[mode]["speed"] = speed
    if arguments.ray:
        results["Ray Serve"] = measure_ray(arguments.ray, folder, arguments)
    print_table(results)
    sys.exit(0 if check_bounds(results) else 1)


if __name__ == "__main__":
    main()
