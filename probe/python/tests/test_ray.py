"""`probe compare --ray` on two nodes that have only loopback, and each a disk of its own."""

import contextlib
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import torch
from sandbox import sandbox
from test_msprobe_dumps import ARCHIVE
from toys import IDS, Stack, change_output, run

ADDRESS = "127.0.0.1:6379"
OWN_DISK = Path("/proc/self/cwd")
"""Each node runs in another folder, so this path leads elsewhere on each."""
SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_TOKEN": secrets.token_hex()}


class Cluster:
    def __init__(self, inside, folder):
        self.inside, self.folder, self.nodes = inside, folder, []
        self.disks = [folder / "head", folder / "other"]

    def start_node(self, disk, *flags):
        disk.mkdir()
        common = ["--block", "--node-ip-address=127.0.0.1", "--num-cpus=1", "--object-store-memory=100000000"]
        words = [*self.inside(disk), sys.executable, "-u", "-m", "ray.scripts.scripts", "start", *common, *flags]
        log = disk.with_suffix(".log")
        with log.open("w") as out:
            node = subprocess.Popen(words, env=os.environ | SETTINGS, stdout=out, stderr=out, start_new_session=True)
        self.nodes.append(node)
        while "Ray runtime started" not in log.read_text():
            assert node.poll() is None, log.read_text()
            time.sleep(0.1)

    def start_comparing(self, target, golden, *flags):
        (self.folder / "spread.json").unlink(missing_ok=True)
        words = ["compare", target, golden, "--ray", ADDRESS, "--json", "spread.json", *flags]
        words = [*self.inside(self.folder), sys.executable, "-m", "precision_probe", *words]
        return subprocess.Popen(
            words, env=os.environ | SETTINGS, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )

    def result_of(self, comparing):
        out, err = comparing.communicate(timeout=300)
        report = self.folder / "spread.json"
        return comparing.returncode, out, err, json.loads(report.read_text()) if report.exists() else None

    def compare(self, *arguments):
        return self.result_of(self.start_comparing(*arguments))

    def measuring_workers(self):
        for worker in (child for node in self.nodes for child in psutil.Process(node.pid).children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                if " ".join(worker.cmdline()).startswith("ray::probe measure"):
                    yield worker


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    # Ray's sockets need a short path.
    with sandbox() as inside, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as sockets:
        cluster = Cluster(inside, tmp_path_factory.mktemp("cluster"))
        try:
            head = ["--head", "--include-dashboard=false", "--disable-usage-stats", f"--temp-dir={sockets}"]
            cluster.start_node(cluster.disks[0], *head)
            cluster.start_node(cluster.disks[1], f"--address={ADDRESS}")
            yield cluster
        finally:
            for node in (node for node in cluster.nodes if node.poll() is None):
                for process in [*psutil.Process(node.pid).children(recursive=True), psutil.Process(node.pid)]:
                    with contextlib.suppress(psutil.Error):
                        process.kill()
                node.wait()


@pytest.fixture(scope="module")
def whole(cluster):
    """Two ranks of 200 steps, here in one folder and on the nodes one each. Rank 1 of npu goes wrong at step 150."""
    folder = cluster.folder / "whole"
    for name, dtype in (("npu", torch.bfloat16), ("healthy", torch.bfloat16), ("gpu", torch.float32)):
        for rank, disk in enumerate(cluster.disks):
            model, steps = Stack(dtype, layers=12), iter(range(200))
            if (name, rank) == ("npu", 1):
                change_output(model.layers[2].up, lambda out, steps=steps: out * (2 if next(steps) >= 150 else 1))
            with pytest.MonkeyPatch.context() as patch:
                for variable, value in {"RANK": str(rank), "WORLD_SIZE": "2", "PROBE_RUN_ID": name}.items():
                    patch.setenv(variable, value)
                run(model, folder / name, *[(IDS + step) % 100 for step in range(200)], on_full="block")
            shutil.copytree(folder / name / f"rank{rank}", disk / name / f"rank{rank}")
    return folder


@pytest.mark.parametrize(("target", "status"), [("npu", 1), ("healthy", 0)])
@pytest.mark.parametrize("is_shared", [False, True])
def test_the_report_equals_that_of_one_machine(cluster, whole, probe, target, status, is_shared):
    alone, root = probe("compare", whole / target, whole / "gpu"), whole if is_shared else OWN_DISK
    assert alone.json["coverage"]["ranks"] == 2
    found, out, err, report = cluster.compare(root / target, root / "gpu")
    assert (found, out, report) == (status, alone.out, alone.json) and "fetched" not in err


@pytest.mark.parametrize("pair", ["a", "d"])
def test_msprobes_dumps_give_the_same_report_too(cluster, tmp_path, probe, pair):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    folder = next(tmp_path.glob(f"{pair}-*"))
    for process in folder.glob("*/step*/*"):
        disk = cluster.disks[process.name == "rank1"]
        shutil.copytree(process, disk / pair / process.relative_to(folder))
    alone = probe("compare", folder / "target", folder / "golden")
    status, _, err, report = cluster.compare(OWN_DISK / pair / "target", OWN_DISK / pair / "golden")
    assert (status, report) == (1, alone.json) and "fetched" not in err


def test_a_worker_that_is_killed_midway_changes_nothing(cluster, whole, probe):
    alone, is_killed = probe("compare", whole / "npu", whole / "gpu"), False
    # A run may end before a worker is caught at work.
    for _ in range(5):
        comparing = cluster.start_comparing(OWN_DISK / "npu", OWN_DISK / "gpu")
        while not is_killed and comparing.poll() is None:
            if worker := next(cluster.measuring_workers(), None):
                worker.send_signal(signal.SIGKILL)
                is_killed = True
        status, out, _, report = cluster.result_of(comparing)
        assert (status, out, report) == (1, alone.out, alone.json)
        if is_killed:
            break
    assert is_killed


def test_sides_on_different_nodes_are_fetched(cluster, whole, probe):
    for disk, rank in zip(cluster.disks, ("rank1", "rank0"), strict=True):
        shutil.copytree(whole / "gpu" / rank, disk / "swapped" / rank)
    status, _, err, report = cluster.compare(OWN_DISK / "npu", OWN_DISK / "swapped", "--step", "150")
    assert (status, report) == (1, probe("compare", whole / "npu", whole / "gpu", "--step", "150").json)
    assert "no node has both sides of ranks 0-1" in err


def test_what_a_node_lacks_or_has_damaged_is_never_a_match(cluster, whole):
    assert "no node has a dump there" in cluster.compare(OWN_DISK / "absent", OWN_DISK / "gpu")[2]
    lone = shutil.copytree(whole / "healthy" / "rank0", cluster.disks[0] / "lone" / "rank0")
    status, out, *_ = cluster.compare(OWN_DISK / "lone", OWN_DISK / "gpu")
    assert status == 3 and "lacks rank 1" in out
    data = bytearray((lone / "data-00000.bin").read_bytes())
    data[-5] ^= 1
    (lone / "data-00000.bin").write_bytes(data)
    status, _, err, _ = cluster.compare(OWN_DISK / "lone", OWN_DISK / "gpu")
    assert status == 2 and "data-00000.bin: damaged file" in err


def test_a_stale_copy_on_another_node_is_refused(cluster, whole):
    copies = [shutil.copytree(whole / "gpu", disk / "copied") for disk in cluster.disks]
    os.truncate(copies[1] / "rank0" / "index.bin", 100_000)
    status, _, err, _ = cluster.compare(OWN_DISK / "copied", OWN_DISK / "gpu")
    assert status == 2 and "differ in what they have of rank 0" in err


def test_an_address_where_nothing_listens_is_refused_at_once(tmp_path):
    with sandbox() as inside:
        status, _, err, _ = Cluster(inside, tmp_path).compare("npu", "gpu")
    assert status == 2 and f"no Ray cluster answers at {ADDRESS}" in err
