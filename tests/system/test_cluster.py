"""Several nodes on this machine, joined by hand."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

from tests.support.harness import Traffic, family, fetch, is_alive, wait_until
from tests.support.nodes import join, nodes_of, where, worker_command


@pytest.fixture
def head(instance):
    return instance.start("--resources", '{"CPU": 0}')


def test_code_and_data_reach_a_node_that_never_sees_the_folder(head):
    worker = join(head, "b", CPU=1)
    head.write("project/weights.txt", "42")
    head.write("project/model.py", "VALUE = int(pathlib.Path('weights.txt').read_text())")
    head.write(
        "project/service.py",
        """
        @serve.deployment(autoscaling_config={"min_replicas": 0}, ray_actor_options={"num_cpus": 1})
        def answer():
            import model
            return model.VALUE

        app = answer.bind()
        """,
    )
    head.cli("deploy", "service:app", "--working-dir", "project")
    shutil.rmtree(head.folder / "project")
    assert head.get().json() == fetch(worker.port).json() == 42
    assert nodes_of(head) == ["b"]


def test_a_wrong_token_and_a_taken_id_are_refused_with_the_reason(head):
    join(head, "b")
    wrong = head.cli(*worker_command(head, "c"), env={"MINISERVE_TOKEN": "guess"}, code=1)
    assert "the token is wrong" in wrong.stderr
    for taken in ("b", "head"):
        again = head.cli(*worker_command(head, taken), code=1)
        assert f"a node with the id '{taken}' has already joined" in again.stderr
    assert set(head.status()["nodes"]) == {"head", "b"}


def test_replicas_get_their_devices_and_threads_and_one_that_fits_nowhere_says_why(head):
    worker = join(head, "gpu", CPU=8, GPU=2)
    head.deploy(where(4, "max_ongoing_requests=1", num_gpus=0.5, num_cpus=2))
    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(fetch, worker.port, "/?hold") for _ in range(4)]
        wait_until(lambda: len(head.records("held")) == 4)
        head.open_gate("release")
        seen = [reply.result().json() for reply in replies]
    assert sorted(one["CUDA_VISIBLE_DEVICES"] for one in seen) == ["0", "0", "1", "1"]
    assert {one["OMP_NUM_THREADS"] for one in seen} == {"2"}

    head.cli("scale", "where", 5, "--no-wait")
    wait_until(lambda: "it needs 0.5 GPU" in head.deployment()["message"])
    join(head, "more", CPU=2, GPU=1)
    wait_until(lambda: nodes_of(head) == ["gpu"] * 4 + ["more"])


def test_max_replicas_per_node_spreads_them_and_scaling_down_spares_the_head(instance):
    head = instance.start("--resources", '{"CPU": 4}')
    join(head, "b", CPU=4)
    head.deploy(where(4, "max_replicas_per_node=2", num_cpus=1))
    assert sorted(nodes_of(head)) == ["b", "b", "head", "head"]
    head.cli("scale", "where", 2)
    assert nodes_of(head) == ["head", "head"]


def test_sigterm_moves_a_workers_replicas_and_fails_no_request(head):
    leaving = join(head, "b", CPU=2)
    head.deploy(where(2, num_cpus=1))
    join(head, "c", CPU=2)
    pids = family(leaving.pid)
    with head.traffic() as traffic:
        traffic.wait_for_more()
        leaving.send_signal(signal.SIGTERM)
        assert leaving.wait(60) == 0
        traffic.wait_for_more()
    assert not traffic.failures
    assert nodes_of(head) == ["c", "c"]
    assert not any(map(is_alive, pids))
    wait_until(lambda: "b" not in head.status()["nodes"])


def test_a_node_that_is_frozen_beyond_its_grace_comes_back_without_duplicates(instance):
    head = instance.start("--resources", '{"CPU": 0}', "--node-grace", 7)
    frozen = join(head, "b", CPU=1)
    head.deploy(where(1, num_cpus=1))
    join(head, "c", CPU=1)
    (first,), pids = head.pids(), family(frozen.pid)
    with ThreadPoolExecutor() as pool:
        held = pool.submit(head.get, "/?hold")
        wait_until(lambda: head.records("held"))
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        assert held.result().status == 502
    wait_until(lambda: nodes_of(head) == ["c"])
    assert head.get().json()["pid"] != first
    wait_until(lambda: "b" not in head.status()["nodes"])

    for pid in pids:
        os.kill(pid, signal.SIGCONT)
    wait_until(lambda: "b" in head.status()["nodes"] and not is_alive(first))
    assert nodes_of(head) == ["c"]
    wait_until(lambda: fetch(frozen.port).json()["pid"] == head.pids()[0])


def test_a_worker_keeps_serving_while_the_head_is_away_and_is_adopted_again(head):
    worker = join(head, "b", CPU=1)
    head.deploy(where(1, num_cpus=1))
    pids, admin_port, processes = head.pids(), head.admin_port, head.processes()
    with Traffic(worker.port, 2, pause_s=0.01) as traffic:
        head.launcher.kill()
        wait_until(lambda: not any(map(is_alive, processes)))
        traffic.wait_for_more()
        head.start("--admin-port", admin_port, "--resources", '{"CPU": 0}')
        wait_until(lambda: head.pids() == pids)
    assert not traffic.failures
    assert head.get().json()["pid"] == pids[0]

    head.cli("shutdown", "-y")
    assert worker.wait(30) == 0


def test_links_and_the_admin_api_work_under_tls_and_refuse_another_authority(instance):
    def certificate(name):
        authority = trustme.CA()
        cert, ca = (instance.folder / f"{name}{kind}.pem" for kind in ("", "-ca"))
        authority.issue_cert("node").private_key_and_cert_chain_pem.write_to_path(cert)
        authority.cert_pem.write_to_path(ca)
        return "--tls-cert", cert, "--tls-ca", ca

    ours, theirs = certificate("ours"), certificate("theirs")
    flags = "--port", 0, "--admin-port", 0, "--resources", '{"CPU": 0}'
    launcher = instance.spawn("start", *flags, *ours)
    wait_until(lambda: "The admin API" in launcher.output())
    join(instance, "b", *ours, CPU=1)
    instance.deploy(where(1, num_cpus=1))
    status = json.loads(instance.cli("status", "--json").stdout)
    (replica,) = status["applications"]["default"]["deployments"]["where"]["replicas"]
    assert replica["node_id"] == "b"
    assert fetch(status["http_options"]["port"]).json()["pid"] == replica["pid"]

    stranger = instance.cli(*worker_command(instance, "c", *theirs), code=1)
    assert "its certificate is not trusted" in stranger.stderr
    unreadable = {"MINISERVE_TLS_CA": "missing.pem"}
    asked = instance.cli("status", "--address", status["address"], env=unreadable, code=2)
    assert "cannot read the TLS authority missing.pem" in asked.stderr


def test_a_worker_without_a_proxy_announces_no_url(instance):
    head = instance.start("--proxy-location", "HeadOnly")
    worker = head.spawn(*worker_command(head, "b"))
    wait_until(lambda: worker.output() == "Node b has joined\n")
    assert list(head.status()["proxies"]) == ["head"]
