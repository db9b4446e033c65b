"""Islands as real processes. They are forked from a server that has imported torch, so each starts at once."""

import multiprocessing
import os
import signal
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

import train_gpt2_muon as script
from common import checkpoints, flags, islands
from common.console import launch
from common.islands import Island
from support import ROOT, curve, free_port

SCRIPT = "train_gpt2_muon.py"
MODEL = dict(preset="smoke", n_layer=1, n_embd=32, seq_len=32, total_batch=128, device="cpu", precision="fp32")
MODEL |= dict(val_tokens=256, sample_tokens=0)
# Saves fall inside rounds and on their ends, and the last round is short.
DILOCO = MODEL | dict(steps=14, inner_steps=4, save_every=3, val_every=4, master_ip="127.0.0.1", num_nodes=2)

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["island_support", "torch._dynamo"])


def words(settings):
    return [f"--{name}={value}" for name, value in settings.items() if value is not None]


def train(folder, data, **settings):
    """A run in this process."""
    return script.main(flags.parse(script.Config, argv=words(MODEL | dict(out_dir=folder, data=data) | settings)))


def set_trap(place, step, action):
    """At a place in a step, send this process a signal, or sleep for some seconds."""
    if place == "pieces of":
        islands.PIECE = step
        return
    if place == "count the bytes":
        transfer = Island._transfer

        def counted(self, tensors, collective):
            return transfer(self, tensors, lambda x: print(f"sent {self.step} {x.nbytes}") or collective(x))

        Island._transfer = counted
        return
    if place == "reverse the parameters":
        start = Island.start
        Island.start = lambda self, weights, shared: start(self, dict(reversed(weights.items())), shared)
        return
    owner, name = {
        "after the step": (Island, "log"),
        "before the transfer": (Island, "_transfer"),
        "after the transfer": (Island, "spread"),
        "in the save": (checkpoints.Checkpoints, "_write"),
    }[place]
    original = getattr(owner, name)

    def trapped(self, *arguments, **options):
        if (arguments[0] if place == "in the save" else self.step) == step:
            if place != "in the save":
                self.checkpoints.wait()  # so that the test knows which steps are saved
            os.kill(os.getpid(), action) if isinstance(action, signal.Signals) else time.sleep(action)
        return original(self, *arguments, **options)

    setattr(owner, name, trapped)


def _process(argv, env, output, traps):
    os.environ.clear()
    os.environ.update(env)
    with open(output, "w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    for trap in traps:
        set_trap(*trap)
    launch(lambda: script.main(flags.parse(script.Config, argv=argv)))


class Node:
    """One island or branch. With several ranks, the last one gets the traps."""

    def __init__(self, folder, settings, traps=(), ranks=1):
        self.dir, self.output, self.ranks = Path(folder), Path(f"{folder}.0.txt"), []
        self.dir.parent.mkdir(parents=True, exist_ok=True)
        group = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port(), WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks)
        for rank in range(ranks):
            env = os.environ | {name: str(v) for name, v in (group | dict(RANK=rank, LOCAL_RANK=rank)).items()}
            job = words(dict(out_dir=folder) | settings), env, f"{folder}.{rank}.txt", traps * (rank == ranks - 1)
            self.ranks.append(FORKS.Process(target=_process, args=job, daemon=True))
            self.ranks[-1].start()

    def wait(self):
        self.ranks[0].join(600)
        return self.ranks[0].exitcode

    def kill(self):
        for process in self.ranks:
            process.kill()
            process.join()

    @property
    def said(self):
        return self.output.read_text()

    @property
    def last_line(self):
        return self.said.splitlines()[-1]

    @property
    def saved(self):
        return [step for step, _ in checkpoints.listed(self.dir / "checkpoints")]


class Fleet:
    """Launches the islands of one run, again and again."""

    def __init__(self, folder, data, **settings):
        self.folder, self.settings, self.nodes = folder, DILOCO | dict(data=data) | settings, []

    def start(self, traps=None, own=None, ranks=None, **settings):
        """`traps`, `own` flags and `ranks` are by island."""
        self.kill()
        settings = self.settings | dict(gloo_port=free_port()) | settings
        self.nodes = [
            Node(
                self.folder / str(k), settings | dict(node_rank=k) | (own or {}).get(k, {}),
                (traps or {}).get(k, []), (ranks or {}).get(k, 1),
            )
            for k in range(self.settings["num_nodes"])
        ]  # fmt: skip
        return self.nodes

    def run(self, status=0, **options):
        nodes = self.start(**options)
        assert [node.wait() for node in nodes] == [status] * len(nodes), [node.said[-1500:] for node in nodes]
        return nodes

    def kill(self):
        for node in self.nodes:
            node.kill()


def start_fork_server():
    """It finds the modules to preload by the environment."""
    from multiprocessing import forkserver

    import pytest

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join(map(str, [ROOT, ROOT / "tests", Path(__file__).parent])))
        forkserver.ensure_running()


def tensors(run, prefix="model/", step=None):
    place = Path(run) / f"checkpoints/step_{step:08d}" if step is not None else checkpoints.find(Path(run))
    found = {name: tensor for path in place.glob("*.safetensors") for name, tensor in load_file(path).items()}
    return {name.removeprefix(prefix): tensor for name, tensor in found.items() if name.startswith(prefix)}


def same(ours, theirs):
    return bool(ours) and ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


def assert_identical(nodes, others):
    """Every loss, and the whole last checkpoint."""
    for node, other in zip(nodes, others, strict=True):
        assert all(curve(node.dir, key) == curve(other.dir, key) for key in ("step", "loss", "val_loss", "tokens"))
        assert same(tensors(node.dir, ""), tensors(other.dir, ""))
