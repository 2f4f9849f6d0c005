import os

import psutil
import pytest

from miniserve.worker import machine

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
MEMORY = psutil.virtual_memory().total
V1 = "5:memory:/docker/1f\n4:cpu,cpuacct:/docker/1f\n1:name=systemd:/docker/1f\n"


@pytest.fixture(autouse=True)
def no_visible_devices(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("groups", "folder", "names"),
    [
        ("0::/", "", ("memory.max", "memory.current", "")),
        (V1, "memory/", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")),
    ],
)
def test_free_memory_is_that_of_the_container_without_its_file_cache(
    tmp_path, groups, folder, names
):
    limit, usage, prefix = names
    statistics = f"{prefix}active_file 5\n{prefix}inactive_file 10"
    files = {limit: 1000, usage: 995, "memory.stat": statistics}
    write(tmp_path / "sys/fs/cgroup", {folder + name: text for name, text in files.items()})
    write(tmp_path, {"proc/self/cgroup": groups.strip()})
    assert machine.free_memory_share(tmp_path) == pytest.approx(0.02)


def version_1(quota, memory, group=""):
    return {
        f"cpu/{group}/cpu.cfs_quota_us": quota,
        f"cpu/{group}/cpu.cfs_period_us": 100000,
        f"memory/{group}/memory.limit_in_bytes": memory,
    }


LIMITS = {
    "no groups": (None, {}, CORES, MEMORY),
    "a container": ("0::/", {"cpu.max": "50000 100000", "memory.max": 2**28}, 0.5, 2**28),
    "no limit": ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, CORES, MEMORY),
    "above the machine": (
        "0::/",
        {"cpu.max": "999999000 1000", "memory.max": 2**60},
        CORES,
        MEMORY,
    ),
    "the tightest of nested groups": (
        "0::/pod/box",
        {
            "pod/cpu.max": "25000 100000",
            "pod/box/cpu.max": "75000 100000",
            "pod/box/memory.max": 2**27,
            "pod/other/memory.max": 2**20,
        },
        0.25,
        2**27,
    ),
    "version 1 in a container": (V1, version_1(50000, 2**28), 0.5, 2**28),
    "version 1 on the host": (V1, version_1(50000, 2**28, "docker/1f"), 0.5, 2**28),
    "version 1 with no limit": (V1, version_1(-1, 9223372036854771712), CORES, MEMORY),
}


@pytest.mark.parametrize(("own", "files", "cpus", "memory"), LIMITS.values(), ids=LIMITS)
def test_a_node_offers_no_more_than_its_control_groups_allow(tmp_path, own, files, cpus, memory):
    write(tmp_path, {"proc/self/cgroup": own.strip()} if own else {})
    write(tmp_path / "sys/fs/cgroup", files)
    assert machine.detect(tmp_path) == {"CPU": cpus, "memory": memory}


@pytest.mark.parametrize(
    ("visible", "devices"),
    [
        (None, ["0", "1"]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("3, 1", ["3", "1"]),
        ("0,2,-1,1", ["0", "2"]),
        ("GPU-8932f937,MIG-11aa", ["GPU-8932f937", "MIG-11aa"]),
    ],
)
def test_gpus_are_those_that_cuda_would_see(tmp_path, monkeypatch, visible, devices):
    write(tmp_path / "dev", dict.fromkeys(["nvidia3", "nvidia5", "nvidiactl", "nvidia-uvm"], ""))
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert machine.gpu_ids(tmp_path) == devices
    assert machine.detect(tmp_path).get("GPU", 0) == len(devices)


TWO_GPUS = """\
GPU 0: NVIDIA H100 80GB HBM3 (UUID: GPU-aa)
GPU 1: NVIDIA H100 80GB HBM3 (UUID: GPU-bb)
"""
PARTITIONED = """\
GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-aa)
  MIG 3g.20gb     Device  0: (UUID: MIG-a0)
  MIG 1g.5gb      Device  1: (UUID: MIG-a1)
GPU 1: NVIDIA A100-SXM4-40GB (UUID: GPU-bb)
"""


@pytest.mark.parametrize(
    ("listing", "environment", "devices"),
    [
        ("No devices were found", {}, []),
        (TWO_GPUS, {}, ["0", "1"]),
        (TWO_GPUS, {"CUDA_VISIBLE_DEVICES": "1,7,0"}, ["1"]),
        (TWO_GPUS, {"NVIDIA_VISIBLE_DEVICES": "GPU-bb"}, ["GPU-bb"]),
        (TWO_GPUS, {"NVIDIA_VISIBLE_DEVICES": "all"}, ["0", "1"]),
        (PARTITIONED, {}, ["MIG-a0", "MIG-a1", "GPU-bb"]),
        (PARTITIONED, {"NVIDIA_VISIBLE_DEVICES": "MIG-a1"}, ["MIG-a1"]),
    ],
)
def test_each_device_that_nvidia_smi_lists_goes_to_one_replica(
    instance, listing, environment, devices
):
    program = instance.write("bin/nvidia-smi", f"#!/bin/sh\ncat <<END\n{listing}\nEND\n")
    program.chmod(0o755)
    instance.env.pop("CUDA_VISIBLE_DEVICES", None)
    head = instance.start(env={"PATH": f"{program.parent}:{os.environ['PATH']}"} | environment)
    assert head.status()["nodes"]["head"]["resources"].get("GPU", 0) == len(devices)
    if devices:
        head.deploy(f"""
            @serve.deployment(num_replicas={len(devices)}, ray_actor_options={{"num_gpus": 1}})
            class Model:
                def __init__(self):
                    record("devices", os.environ["CUDA_VISIBLE_DEVICES"])

            app = Model.bind()
        """)
    assert sorted(head.records("devices")) == sorted(devices)
