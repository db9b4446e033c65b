"""Fixtures for all tests. `support.py` has the helpers."""

import os
import tempfile
from pathlib import Path

import pytest

from support import prose

# Before torch is imported: the tests run side by side, one to a core, and never touch the user's cache.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # xdist's workers inherit it
        cache = tempfile.TemporaryDirectory(prefix="trainsheet-cache-")
        config.add_cleanup(cache.cleanup)
        os.environ["TRAINSHEET_CACHE"] = cache.name


@pytest.fixture(autouse=True)
def one_compiler_for_a_gpu_test(request, monkeypatch):
    """Each of the tests that run side by side would start a compiling process for every core."""
    if request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture
def few_settings(monkeypatch):
    """Triton tunes each kernel over two of its settings. All of fla-core's take minutes to compile."""
    from triton.runtime import Autotuner

    monkeypatch.setattr(Autotuner, "prune_configs", lambda *args, real=Autotuner.prune_configs: real(*args)[:2])


@pytest.fixture(scope="session")
def text_file(tmp_path_factory) -> Path:
    """About 60 kB of generated sentences."""
    path = tmp_path_factory.mktemp("text") / "prose.txt"
    path.write_text(prose(60_000), encoding="utf-8")
    return path
