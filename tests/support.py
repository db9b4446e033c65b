"""Helpers for tests: real processes, a run's metrics, generated text and models from the hub."""

import json
import os
import random
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


def until(condition, patience_s=120):
    deadline = time.monotonic() + patience_s
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def command(script, *arguments, ranks=1):
    """`script` is relative to the project's root. With several ranks it runs under torchrun, on loopback."""
    torchrun = ["-m", "torch.distributed.run", f"--nproc_per_node={ranks}", "--master_addr=127.0.0.1"]
    launcher = [*torchrun, f"--master_port={free_port()}"] if ranks > 1 else []
    return [sys.executable, *launcher, str(ROOT / script), *map(str, arguments)]


def launch(script, *arguments, ranks=1, status=0, env=None, cwd=None):
    """Run a script to its end and check its exit status."""
    done = subprocess.run(
        command(script, *arguments, ranks=ranks),
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env=os.environ | (env or {}),
        cwd=cwd,
        timeout=900,
    )
    assert done.returncode == status, f"{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done


def refusal(script, *arguments, **options):
    """The one line with which a script refuses bad input."""
    lines = launch(script, *arguments, status=2, **options).stderr.splitlines()
    assert len(lines) == 1 and lines[0].startswith("error: "), lines
    return lines[0]


def rows(run, key="loss"):
    """The rows of a run's metrics.jsonl that have `key`."""
    lines = (Path(run) / "metrics.jsonl").read_text().splitlines()
    return [row for line in lines if key in (row := json.loads(line, parse_constant=pytest.fail))]


def curve(run, key="loss"):
    return [row[key] for row in rows(run, key)]


def prose(size, seed=0):
    """Sentences from a tiny grammar, with some letters outside ASCII."""
    draw, text = random.Random(seed), []
    who = ["The miller", "A heron", "Her brother", "The old café owner", "Їжак", "Nobody", "The ferryman"]
    does = ["watches", "paints", "forgets", "carries", "mends", "follows", "counts"]
    what = ["the river", "a lantern", "seven boats", "the north road", "his winter coat", "the orchard gate"]
    while size > 0:
        text.append(f"{draw.choice(who)} {draw.choice(does)} {draw.choice(what)}" + draw.choice([". ", ".\n", "! "]))
        size -= len(text[-1])
    return "".join(text)


def hanzi(letters, repeats):
    """A loop over so many Chinese characters."""
    return "".join(chr(0x4E00 + i) for i in range(letters)) * repeats


def hub_model(name, files=("*.json", "model.safetensors")):
    """A model's folder from Hugging Face. Without a network the test is skipped, except in CI."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=list(files), ignore_patterns=["*/*"]))
    except Exception as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"cannot fetch {name}: {error}")
