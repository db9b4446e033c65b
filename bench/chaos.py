"""Kill a run again and again, harm its files, and compare its end with an unbroken run's. Needs Linux.

    python bench/chaos.py                                     # the whole campaign of docs/clusters.md
    python bench/chaos.py --script train_dragon.py --kills 20 --ranks 2
    python bench/chaos.py --script my_idea/train_mine.py --kills 20 -- --preset smoke --data notes.txt

The unbroken run of one rank is a plain command. All others are forked from here, with the libraries already imported,
and get their ranks as from torchrun.
Rank 0 freezes itself at a file operation drawn at random. What it was doing is then read
off the disk and counted, and the blow falls. The exit status is 1 if any promise is broken.
"""

import atexit
import faulthandler
import gc
import importlib
import json
import os
import random
import re
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from common import checkpoints, flags
from common.console import Stop, UserError, launch, say
from common.metrics import read_rows
from common.remote import Store


@dataclass(kw_only=True)
class Config(flags.Flags):
    script: str | None = None
    """The script; its flags follow a bare --. Default: each of the project's, at a tiny size."""
    kills: int = 20
    """Signals to send. When a run finishes before that, another begins."""
    ranks: tuple[int, ...] = (1,)
    """Processes. With several counts the run has a leg for each, and must agree within --tolerance, not bit for bit."""
    steps: int = 40
    """Of each run."""
    tolerance: float = 1e-4
    """For each loss, when the ranks change. Each weight may be ten times as far, as Adam magnifies rounding."""
    mishaps: float = 0.3
    """The share of launches that also meet damage, a lost disk, a full disk or a second launch."""
    remote: str | None = None
    """Where the mirrors go, such as s3://BUCKET/chaos. Default: a temporary folder. Every other run has one."""
    patience: float = 1800
    """Seconds that a forked launch may take. It then counts as hung, and each rank's threads say where they are."""
    seed: int = 0
    """Of the blows. Where they land also depends on timing."""


TINY = {  # dropout is on where there is any
    "train_gpt2_muon.py": "--n_layer 2 --n_embd 32 --n_head 1 --seq_len 32 --total_batch 128 --val_tokens 256"
    " --sample_tokens 0",
    "train_dragon.py": "--d_model 32 --sequence_length 32 --batch_size 4 --val_iterations 1 --parallel fsdp",
    "train_lora.py": "--val_tokens 256 --samples 0 --lora_dropout 0.1",
    "train_asr_finetune.py": "--batch_seconds 2 --dropout 0.1",
    "train_tpu_jax.py": "--hidden_size 32 --intermediate_size 48 --num_hidden_layers 1 --num_reasoning_layers 0"
    " --max_seq_length 32 --val_tokens 256",
}
ANY_RANKS = {"train_lora.py": "--lora_dropout 0", "train_asr_finetune.py": "--dropout 0 --batches_per_step 4"}
# A moment to aim at: which file operations of rank 0 belong to it, and how many of them may pass first.
AIMS = {
    "start-up": (r"", 70),
    "download": (r"^open .*\.fetched", 8),
    "training": (r"^open .*/metrics\.jsonl$", 8),
    "save": (r"^(open|os\.rename) .*(\.partial|orbax-checkpoint-tmp)", 20),
    "pruning": (r"^(open|os\.rmdir|shutil\.rmtree) .*\.pruned", 4),
    "upload": (r"^open .*\.uploading", 12),
    "pruning the mirror": (r"^shutil\.rmtree .*/mirror/.*/checkpoints/", 3),
}
TRACES = {"save": r"\.partial|orbax-checkpoint-tmp", "pruning": r"\.pruned", "upload": r"\.uploading"}  # on the disk
HARMS = ("flipped bit", "truncated file", "missing file")
GRACE_S = 30  # torchrun's, between SIGTERM and SIGKILL
ON_OWN_DISK = "TRAINSHEET_CHAOS_MOUNTS"


class Broken(Stop):
    label = "broken"


def fork(work: Callable[[], object], output: Path, env: dict[str, str]) -> int:
    sys.stdout.flush()
    if pid := os.fork():
        return pid
    status = 1
    try:
        for stream in (1, 2):
            os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
        os.environ.update(env)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        faulthandler.register(signal.SIGUSR2, 2)  # works while a stuck thread holds the interpreter
        for name in [name for name in sys.modules if name.partition(".")[0] == "common"]:
            del sys.modules[name]  # a script has its own
        work()
        status = 0
    except SystemExit as leaving:
        status = int(leaving.code or 0)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)


def freeze_at(home: Path, aim: str, count: int, delay_s: float) -> None:
    """Stop this process at the `count`th of the aim's file operations under `home`, or `delay_s` later."""
    begun = aim in ("start-up", "download")

    def watch(event: str, details: tuple[Any, ...]) -> None:
        nonlocal begun, count
        if count > 0 and (event == "open" or event.startswith(("os.", "shutil."))):
            text = " ".join([event, *(str(part) for part in details[: 1 if event == "open" else 2])])
            begun = begun or (event == "open" and details[1] == "a" and text.endswith("/metrics.jsonl"))  # a first row
            if begun and str(home) in text and re.search(AIMS[aim][0], text) and not (count := count - 1):
                timer = threading.Timer(delay_s, signal.raise_signal, [signal.SIGSTOP])  # `kill` would let it run on
                timer.start() if delay_s else timer.run()

    sys.addaudithook(watch)


def preload(source: str, jax: bool) -> None:
    """Import what the script will, once for all launches. A module that is left out only costs time."""
    names = "jax flax.nnx optax orbax.checkpoint" if jax else "torch torch._dynamo torch.distributed.fsdp"
    names += " PIL.ImageDraw PIL.PngImagePlugin fsspec.implementations.local"
    if "data.chat" in source:
        names += " transformers.models.auto.tokenization_auto transformers.tokenization_utils_tokenizers jinja2"
    if "import transformers" in source:
        speech = "modeling_wav2vec2_bert", "feature_extraction_seamless_m4t", "processing_wav2vec2_bert"
        names += " transformers.models.auto.modeling_auto transformers.models.wav2vec2.tokenization_wav2vec2"
        names += "".join(f" transformers.models.{re.sub('.*(ing|ion)_', '', name)}.{name}" for name in speech)
    for name in names.split():
        with suppress(ImportError):
            importlib.import_module(name)
    gc.freeze()  # else each child's first collection copies every page
    atexit.register(gc.unfreeze)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Launch:
    """The ranks of one start of a script."""

    def __init__(
        self, words: list[str], ranks: int, jax: bool, output: Path, prepare: Callable[[], None], patience_s: float
    ) -> None:
        self.output, self.patience_s, self.statuses, port = output, patience_s, dict[int, int](), free_port()
        self.grace_s = 1 if jax else GRACE_S  # JAX's hosts take 100 s to miss a dead one

        def start(rank: int) -> int:
            env, joining = {}, []
            if ranks > 1 and jax:
                joining = f"--coordinator_address 127.0.0.1:{port} --num_processes {ranks} --process_id {rank}".split()
            elif ranks > 1:
                env = dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks, MASTER_PORT=port)

            def run() -> None:
                sys.argv, sys.path[0] = words + joining, str(Path(words[0]).parent)
                if rank == 0:
                    prepare()
                runpy.run_path(words[0], run_name="__main__")

            return fork(run, output, {"MASTER_ADDR": "127.0.0.1"} | {name: str(n) for name, n in env.items()})

        output.write_text("")
        self.pids = [start(rank) for rank in range(ranks)]

    @property
    def said(self) -> str:
        return self.output.read_text(errors="replace")

    def send(self, signum: int, pids: list[int] | None = None) -> None:
        for pid in set(pids or self.pids) - self.statuses.keys():
            os.kill(pid, signum)

    def wait(self, until_frozen: bool = False) -> bool:
        """Until all have ended, or else rank 0 has frozen: True. As under torchrun, one's failure ends the rest."""
        deadline, failed_at = time.monotonic() + self.patience_s, None
        while live := [pid for pid in self.pids if pid not in self.statuses]:
            for pid in live:
                found, status = os.waitpid(pid, os.WNOHANG | os.WUNTRACED)
                if found and not os.WIFSTOPPED(status):
                    self.statuses[pid] = os.waitstatus_to_exitcode(status)
                elif found and until_frozen:
                    self.send(signal.SIGSTOP)
                    return True
            if failed_at is None and any(self.statuses.values()):
                failed_at = time.monotonic()
                self.send(signal.SIGTERM)
            if failed_at and time.monotonic() > failed_at + self.grace_s:
                self.send(signal.SIGKILL)
            if time.monotonic() > deadline:
                self.show_hang()
                raise Broken(f"the run hangs: no end in {self.patience_s:g} s; if it is slow, raise --patience")
            time.sleep(0.02)
        return False

    def show_hang(self) -> None:
        """Say the last lines and where each rank is, and end the ranks."""
        say(self.said[-2000:])
        for rank, pid in enumerate(self.pids):
            if pid in self.statuses:
                say(f"rank {rank} has ended with status {self.statuses[pid]}")
                continue
            state, seen = Path(f"/proc/{pid}/status").read_text().partition("State:")[2].split("\n")[0], len(self.said)
            self.send(signal.SIGUSR2, [pid])
            self.send(signal.SIGCONT, [pid])
            time.sleep(1)
            say(f"rank {rank} is in state {state.strip()}:\n{self.said[seen:]}")
        self.send(signal.SIGKILL)


def weights(run: Path, step: int) -> dict[str, Any]:
    folder = run / "checkpoints" / checkpoints.name_of(step)
    if (folder / "arrays").exists():
        import jax
        import numpy as np
        import orbax.checkpoint as ocp

        reader = ocp.PyTreeCheckpointer()
        stored = reader.metadata(folder / "arrays").item_metadata.tree
        how = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), stored)
        tree = reader.restore(folder / "arrays", restore_args=how)["params"]
        return {str(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
    import torch

    from common.state import Saved

    saved = Saved(folder, "model/")
    found = {name: torch.empty(shape, dtype=torch.float64) for name, shape in saved.shapes.items()}
    for name, tensor in found.items():
        saved.copy_into(name, tensor)
    return {name: tensor.numpy() for name, tensor in found.items()}


def differences(run: Path, whole: Path, step: int) -> dict[str, Any]:
    """The largest gaps between two finished runs, and whether every bit is the same."""
    ours, theirs = (
        [(row["step"], key, row[key]) for row in read_rows(path / "metrics.jsonl") for key in ("loss", "val_loss")
         if key in row]
        for path in (run, whole)
    )  # fmt: skip
    a, b = weights(run, step), weights(whole, step)
    if not (ours and a) or [row[:2] for row in ours] != [row[:2] for row in theirs] or a.keys() != b.keys():
        raise Broken(f"{run} and {whole} have other rows or weights")
    return {
        "same": ours == theirs and all(a[name].tobytes() == b[name].tobytes() for name in a),
        "loss": max(abs(x[2] - y[2]) for x, y in zip(ours, theirs, strict=True)),
        "weight": max(float(abs(a[name] - b[name]).max(initial=0)) for name in a),
    }


class Campaign:
    def __init__(self, config: Config, words: list[str], home: Path) -> None:
        self.config, self.words, self.home = config, words, home
        self.draw, self.counts, self.gaps = random.Random(config.seed), Counter[str](), {"loss": 0.0, "weight": 0.0}
        self.jax = bool(re.search(r"^import jax", Path(words[0]).read_text(), re.MULTILINE))
        self.disk, self.run = home / "disk", home / "disk/run"
        self.store: Store | None = None
        self.harmed: set[int] = set()  # steps of which a damaged copy may be about
        self.deck: dict[str, list[str]] = {}
        self.disk.mkdir()
        self.own_disk = ON_OWN_DISK in os.environ
        if self.own_disk:
            subprocess.run(["mount", "-t", "tmpfs", "chaos", self.disk], check=True)

    def deal(self, *choices: str) -> str:
        """At random, but each once before any comes again."""
        deck = self.deck.setdefault(str(choices), [])
        deck += [] if deck else self.draw.sample(choices, len(choices))
        return deck.pop()

    def expect(self, holds: object, promise: str, started: Launch) -> None:
        if not holds:
            say(started.said[-3000:])
            raise Broken(f"{promise}; the ranks' statuses are {list(started.statuses.values())}, after the lines above")

    def mirrored(self) -> dict[int, list[str]]:
        found: dict[int, list[str]] = {}
        for name in self.store.list("checkpoints") if self.store else []:
            found.setdefault(int(name.split("/")[1][5:]), []).append(name)
        return found

    def saved(self) -> tuple[list[int], list[int]]:
        """The steps on the disk, and the sealed ones in the mirror."""
        sealed = [step for step, names in self.mirrored().items() if any(n.endswith("/mirror.json") for n in names)]
        return [step for step, _ in checkpoints.listed(self.run / "checkpoints")], sorted(sealed)

    def moments(self, started: Launch) -> list[str]:
        """What the frozen run is in the middle of. It may be several things."""
        names = " ".join(path.name for pattern in ("*", "checkpoints/*") for path in self.run.glob(pattern))
        if not re.search(r"^(step +\d+/|resumed from)", started.said, re.MULTILINE):
            return ["start-up"] + ["download"] * (".fetched" in names and "fetching" in started.said)
        found = [moment for moment, trace in TRACES.items() if re.search(trace, names)]
        sealed = self.saved()[1]
        halves = [step for step in self.mirrored().keys() - sealed if step < max(sealed, default=0)]
        return found + ["pruning the mirror"] * bool(halves and "upload" not in found) or ["training"]

    def spoil(self, content: bytes, harm: str) -> bytes | None:
        at = self.draw.randrange(len(content))
        flipped = content[:at] + bytes([content[at] ^ 1 << self.draw.randrange(8)]) + content[at + 1 :]
        return {"flipped bit": flipped, "truncated file": content[:at]}.get(harm)

    def damage(self, store: Store, step: int) -> tuple[str, str]:
        names = [name for name in store.list(f"checkpoints/{checkpoints.name_of(step)}") if store.read(name)]
        name, harm = self.draw.choice([n for n in names if not n.endswith("/mirror.json")]), self.deal(*HARMS)
        content = self.spoil(store.read(name) or b"", harm)
        store.remove([name]) if content is None else store.write(name, content)
        self.harmed.add(step)
        return harm, name

    def resize_disk(self, size: str) -> None:
        subprocess.run(["mount", "-o", f"remount,size={size}", self.disk], check=True, capture_output=True)

    def start(self, words: list[str], ranks: int, aim: str | None = None, name: str = "output") -> Launch:
        most = AIMS[aim or "start-up"][1]
        count = self.draw.randint(1, self.draw.choice([most // 3, most]))
        delay_s = self.draw.choice([0, 0, self.draw.uniform(0, 0.002)])

        def prepare() -> None:
            if aim:
                freeze_at(self.home, aim, count, delay_s)

        return Launch(words, ranks, self.jax, self.home / name, prepare, self.config.patience)

    def prepare_mishap(self) -> tuple[str, tuple[str, str] | None]:
        """Choose what else goes wrong in the next launch, and do the harm that comes before it."""
        local, sealed = self.saved()
        possible = {
            "second launch": True,
            "full disk": self.own_disk,
            "damage": len(set(local) - self.harmed) > 1 and local[-1] >= max(sealed, default=0),
            "lost disk": bool(sealed),
            "damaged mirror": len(set(sealed) - self.harmed) > 1,
        }
        if self.draw.random() >= self.config.mishaps:
            return "", None
        choices = self.draw.sample([name for name in possible if possible[name]], sum(map(bool, possible.values())))
        mishap = min(choices, key=lambda name: self.counts[name] / (3 if name == "damage" else 1))
        if mishap in ("lost disk", "damaged mirror"):
            shutil.rmtree(self.run, ignore_errors=True)
        if mishap == "damage":
            return mishap, self.damage(Store(str(self.run)), local[-1])
        return mishap, self.damage(self.store, sealed[-1]) if self.store and mishap == "damaged mirror" else None

    def one_launch(self, words: list[str], ranks: int) -> bool:
        """Returns whether it reached its end."""
        peace = self.counts["kills"] >= self.config.kills
        mishap, harm = ("", None) if peace else self.prepare_mishap()
        aims = ["training", "save", "save", "pruning"] + ["upload", "upload", "pruning the mirror"] * bool(self.store)
        aims += ["start-up"] * 2 * (mishap in ("", "full disk"))  # the others are judged by what a resume says
        aim = "download" if mishap == "lost disk" else self.deal(*aims)
        newest = max({step for steps in self.saved() for step in steps} - self.harmed, default=0)
        started, blow = self.start(words, ranks, None if peace else aim), None
        try:
            if started.wait(until_frozen=True):
                blow = self.strike(started, words, mishap)
                started.send(signal.SIGCONT)
                started.wait()
        finally:
            started.send(signal.SIGKILL)
        said, finished = started.said, not any(started.statuses.values())
        resumed = re.search(r"^resumed from .*, after step (\d+)", said, re.MULTILINE)
        if resumed or re.search(r"^step +\d+/", said, re.MULTILINE):
            self.expect(int(resumed[1] if resumed else 0) >= newest, f"it should go on from step {newest}", started)
        self.expect(self.harmed or "damaged" not in said, "a checkpoint was damaged, and not by us", started)
        self.expect(finished or blow, "the run failed by itself", started)
        if blow == "full disk":
            self.resize_disk("50%")
            clear = re.search(r"^error: .*No space left", said, re.MULTILINE) and "Traceback" not in said
            self.expect(finished or clear, "a full disk should end the run with one clear line", started)
            mishap = "" if finished else mishap
        elif blow == "SIGTERM" and ranks == 1:
            self.expect(started.statuses[started.pids[0]] in (0, 143, -15), "SIGTERM should save and leave", started)
        if promised := re.search(r"SIGTERM: saved step (\d+)", said):
            self.expect(int(promised[1]) in self.saved()[0], "the step said to be saved is not there", started)
        if harm:
            step, file = harm[1].split("/", 2)[1:]
            named = re.search(rf"damaged checkpoint \S*{step}: " + ("" if self.jax else re.escape(file)), said)
            # Orbax writes some files that a load never reads. The comparison at the end shows that they did no harm.
            self.expect(named or (self.jax and mishap == "damage"), f"a {harm[0]} in {harm[1]} went unseen", started)
            self.counts[harm[0] if named else "damage to an unread file"] += 1
        if mishap and (blow or mishap not in ("full disk", "second launch")):
            self.counts[mishap] += 1
        return finished

    def strike(self, started: Launch, words: list[str], mishap: str) -> str:
        if mishap == "full disk":
            self.resize_disk(str(shutil.disk_usage(self.disk).used + self.draw.choice([4096, 65536])))
            return mishap
        if mishap == "second launch":
            before = {path: path.stat().st_mtime_ns for path in self.run.rglob("*")}
            (second := self.start(words, 1, name="second")).wait()
            self.expect(list(second.statuses.values()) == [2] and "in use" in second.said, "it was not refused", second)
            self.expect(before == {path: path.stat().st_mtime_ns for path in self.run.rglob("*")}, "it wrote", second)
        name, whom = self.deal("SIGKILL", "SIGKILL", "SIGTERM"), self.deal("one rank", "all ranks")
        facts = [name, *self.moments(started)] + [whom] * (len(started.pids) > 1)
        self.counts.update(["kills", *facts])
        say(f"kill {self.counts['kills']}: {', '.join(facts)}" + f"; also: {mishap}" * bool(mishap))
        started.send(signal.Signals[name], [self.draw.choice(started.pids)] if whom == "one rank" else None)
        return name

    def unbroken(self) -> Path:
        whole, ranks = self.home / "unbroken", self.config.ranks[0]
        words = [*self.words, "--out_dir", str(whole)]
        if ranks > 1:
            (started := self.start(words, ranks)).wait()
            self.expect(not any(started.statuses.values()), "the unbroken run failed", started)
            return whole
        done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
        if done.returncode:
            raise UserError(f"the unbroken run failed: {done.stderr[-1000:]}")
        return whole

    def compare(self, whole: Path) -> None:
        """In a child, as a framework that has started cannot be forked."""
        (output := self.home / "comparison").write_text("")
        work = lambda: print(json.dumps(differences(self.run, whole, self.config.steps)))  # noqa: E731
        if os.waitpid(fork(work, output, {}), 0)[1]:
            raise Broken(output.read_text()[-1000:])
        found = json.loads(output.read_text().splitlines()[-1])
        close = max(found["loss"], found["weight"] / 10) <= self.config.tolerance
        if not (found["same"] or (len(set(self.config.ranks)) > 1 and close)):
            raise Broken(f"losses differ from the unbroken run's by {found['loss']:.1e}, weights {found['weight']:.1e}")
        self.gaps = {key: max(gap, found[key]) for key, gap in self.gaps.items()}
        self.counts.update(["runs"] + ["bit-identical"] * found["same"])

    def go(self) -> None:
        preload(Path(self.words[0]).read_text(), self.jax)
        whole, legs = self.unbroken(), self.config.ranks
        while self.counts["kills"] < self.config.kills or not self.counts["runs"]:
            shutil.rmtree(self.run, ignore_errors=True)
            url = f"{self.config.remote or self.home / 'mirror'}/{self.home.name}-{self.counts['runs']}"
            self.store, self.harmed = None if self.counts["runs"] % 2 else Store(url), set()
            words = [*self.words, "--out_dir", str(self.run)] + ["--remote", url] * bool(self.store)
            for leg, ranks in enumerate(legs, 1):
                stop = ["--stop_at", str(self.config.steps * leg // len(legs))] * (leg < len(legs))
                while not self.one_launch(words + stop, ranks):
                    pass
            self.compare(whole)
            say(f"run {self.counts['runs']} has finished as it should; {self.counts['kills']} kills so far")


def one_script(config: Config, given: list[str]) -> None:
    if not (script := Path(str(config.script))).exists() and not (script := ROOT / script).exists():
        raise UserError(f"--script {config.script} does not exist; check the path")
    tiny = f"--preset smoke {TINY.get(script.name, '')} {ANY_RANKS.get(script.name, '') * (len(config.ranks) > 1)}"
    rhythm = f"--steps {config.steps} --log_every 1 --val_every {config.steps // 2} --save_every 2 --keep_last 2"
    home = Path(tempfile.mkdtemp(prefix="chaos-"))
    usual = {"OMP_NUM_THREADS": "1", "TRAINSHEET_HEARTBEAT_S": "0.3", "JAX_COMPILATION_CACHE_DIR": str(home / "xla")}
    os.environ.update(usual | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"} | dict(os.environ))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no frozen rank is left behind
    campaign = Campaign(config, [str(script.resolve()), *(given or tiny.split()), *rhythm.split()], home)
    if not campaign.own_disk:
        say("no disk is filled, as this system allows no mount of our own (unshare -rm)")
    try:
        campaign.go()
    except Broken:
        shutil.copytree(campaign.disk, home / "disk as it was")
        say(f"the files are kept in {home}")
        raise
    finally:
        say(json.dumps({"script": script.name, "ranks": config.ranks, **campaign.counts, "gaps": campaign.gaps}))
    if campaign.own_disk:
        subprocess.run(["umount", campaign.disk], check=True)
    shutil.rmtree(home)


def main(config: Config, given: list[str]) -> None:
    config.require("kills", lambda n: n >= 0, "0 or more")
    config.require("ranks", lambda counts: min(counts) >= 1, "1 or more")
    config.require("steps", lambda n: n >= 4 * len(config.ranks), "4 or more for each count of --ranks")
    config.require("mishaps", lambda x: 0 <= x < 1, "from 0 to below 1")
    config.require("patience", lambda x: x > 0, "above 0")
    if config.script:
        mounts = ["unshare", "-rm", "mount", "-t", "tmpfs", "chaos", tempfile.gettempdir()]
        may_mount = shutil.which("unshare") and not subprocess.run(mounts, capture_output=True).returncode
        if may_mount and ON_OWN_DISK not in os.environ:
            os.execvpe("unshare", ["unshare", "-rm", sys.executable, *sys.argv], os.environ | {ON_OWN_DISK: "1"})
        one_script(config, given)
        return
    if given:
        raise UserError("the flags after -- are for one script; name it with --script")
    config.idle("kills ranks steps", "without --script")
    names = "tolerance", "mishaps", "remote", "patience", "seed"
    shared = [f"--{name}={getattr(config, name)}" for name in names if config.typed(name)]
    for script, *parts in CAMPAIGN:
        for part in parts:
            if subprocess.run([sys.executable, __file__, "--script", script, *part.split(), *shared]).returncode:
                raise Broken(f"{script} {part}")


CHANGING = "--kills 3 --steps 16 --ranks 1 2 4 1"
CAMPAIGN = [
    ("train_gpt2_muon.py", "--kills 50", "--kills 30 --seed 1 --mishaps 0.1", "--kills 20 --ranks 2", CHANGING),
    ("train_dragon.py", "--kills 30", "--kills 10 --ranks 2", CHANGING),
    ("train_lora.py", "--kills 30", "--kills 10 --ranks 2", CHANGING),
    ("train_asr_finetune.py", "--kills 25", "--kills 10 --ranks 2", CHANGING),
    ("train_tpu_jax.py", "--kills 15 --steps 24 --mishaps 0.45", CHANGING),
]

if __name__ == "__main__":
    cut = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    launch(lambda: main(flags.parse(Config, __doc__, sys.argv[1:cut]), sys.argv[cut + 1 :]))
