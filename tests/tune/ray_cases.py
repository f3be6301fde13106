"""A search through a real Ray cluster on loopback. `test_machines.py` runs it."""

import os
import signal
import tempfile
from pathlib import Path

import numpy as np
import pytest
import ray
from ray._private.node import Node
from ray.cluster_utils import Cluster

import tilegen
from tests.tune.kernels import X, statuses, tuned_double


@pytest.fixture
def address(tmp_path, monkeypatch):
    """Two nodes: one with CPUs and two GPUs, and one with a GPU of another model."""
    monkeypatch.setenv("STANDIN_LOG", str(tmp_path / "launches"))
    # Even with the dashboard and statistics off, this server asks for the cloud's metadata.
    monkeypatch.setattr(Node, "start_api_server", lambda *args, **kwargs: None)
    common = {"node_ip_address": "127.0.0.1", "object_store_memory": 80 << 20}
    head = {"include_dashboard": False, "no_monitor": True, "include_log_monitor": False}
    # The paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        monkeypatch.setenv("RAY_TMPDIR", folder)
        cluster = Cluster()
        try:
            monkeypatch.setenv("STANDIN_GPUS", "90")
            cluster.add_node(num_cpus=1, num_gpus=2, **head, **common)
            monkeypatch.setenv("STANDIN_GPUS", "80")
            cluster.add_node(num_cpus=0, num_gpus=1, include_log_monitor=False, **common)
            monkeypatch.setenv("STANDIN_GPUS", "")
            yield cluster.address
        finally:
            ray.shutdown()
            cluster.shutdown()


def test_a_search_outlives_a_worker_that_is_killed_midway(address, tmp_path):
    def runs():
        return [line.split() for line in (tmp_path / "launches").read_text().splitlines()]

    killed = []

    def check(ours, theirs):
        # Each timing process is the child of its Ray worker.
        if not killed:
            killed.append(runs()[-1][3])
            assert b"ray::Host" in Path(f"/proc/{killed[0]}/cmdline").read_bytes()
            os.kill(int(killed[0]), signal.SIGKILL)
        return np.array_equal(ours, theirs)

    configs = [{"us": us} for us in (150, 110, 100, 130, 120, 140)] + [{"vice": "crash"}]
    options = {"warmup": 0, "rep": 8, "ray": address}
    kernel = tuned_double(configs, ref_prog=lambda a: 2 * a, manual_check_prog=check, **options)()

    assert [trial.config["us"] for trial in kernel.tuning.ranked] == list(range(100, 160, 10))
    assert statuses(kernel.tuning.trials)["crash"] == "crashed"
    assert kernel.target == "sm_90a" and {run[4] for run in runs()} == {"90"}
    assert killed and len({run[3] for run in runs()}) > 1
    assert (
        not Path(f"/proc/{killed[0]}/cmdline").exists()
        or not Path(f"/proc/{killed[0]}/cmdline").read_bytes()
    )
    np.testing.assert_array_equal(kernel(X), 2 * X)
    with pytest.raises(tilegen.ArgumentError, match=r"has no B200(.|\n)*Stand-in"):
        tuned_double(configs, gpu="B200", **options)()
