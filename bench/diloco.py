"""Two DiLoCo islands against two DDP ranks at equal tokens: validation loss, and bytes counted on the interface.

    python bench/diloco.py --data my_texts/
    python bench/diloco.py --data my_texts/ --outer 0.7/0.9 0.8/0.5 --run_flags="--preset cpu --arch gpt2"

Each side of a pair runs in a network namespace of its own, and a virtual cable joins the two. It needs Linux, iproute2
and util-linux, and either root or unprivileged user namespaces. The machine's own network is left as it is.
"""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import json
import os
import shlex
import shutil
import subprocess
import tempfile
import time
from dataclasses import dataclass

from common import flags
from common.console import UserError, launch, say
from common.metrics import read_rows

INSIDE = "TRAINSHEET_BENCH_UNSHARED"
ADDRESSES = ("10.0.0.1", "10.0.0.2")
PATH = os.environ.get("PATH", "") + ":/usr/sbin:/sbin"


@dataclass(kw_only=True)
class Config(flags.Flags):
    data: tuple[str, ...] = ()
    """Local files or folders, as for training. Required."""
    steps: int = 1000
    """Of every run."""
    island_batch: int = 512
    """Tokens a step on each island and on each DDP rank."""
    inner_steps: int = 50
    """Steps between DiLoCo's syncs."""
    outer: tuple[str, ...] = ("0.8/0.5",)
    """Outer rates and momenta, as RATE/MOMENTUM. Each is a run."""
    run_flags: str = "--preset smoke --n_layer 2 --val_tokens 131072 --log_every 50"
    """More flags for every run of train_gpt2_muon.py, as --run_flags=", in quotes...", in quotes."""


def shell(command: str) -> str:
    done = subprocess.run(command.split(), capture_output=True, text=True, env=os.environ | {"PATH": PATH})
    if done.returncode:
        raise UserError(f"`{command}` failed: {done.stderr.strip()}")
    return done.stdout


def enter(side: int) -> str:
    return f"nsenter --net=/run/netns/side{side}"


def lay_cable() -> None:
    shell("mount -t tmpfs none /run")  # in our own mount namespace, so the names vanish with this process
    for side in (0, 1):
        shell(f"ip netns add side{side}")
    shell("ip link add cable netns side0 type veth peer name cable netns side1")
    for side, address in enumerate(ADDRESSES):
        for setting in (f"address add {address}/24 dev cable", "link set cable up", "link set lo up"):
            shell(f"{enter(side)} ip {setting}")


def cable_bytes() -> int:
    """In both directions, headers included."""
    counts = json.loads(shell(f"{enter(0)} ip -json -statistics link show cable"))[0]["stats64"]
    return counts["rx"]["bytes"] + counts["tx"]["bytes"]


def run_pair(config: Config, folder: Path, outer: str | None) -> tuple[float, int]:
    """The last validation loss and the bytes sent, of DiLoCo, or without `outer` of DDP."""
    before, sides = cable_bytes(), []
    same = [*shlex.split(config.run_flags), "--data", *config.data, "--steps", config.steps, "--device", "cpu"]
    same += ["--val_every", 0, "--sample_tokens", 0]
    folder.mkdir()
    for side in (0, 1):
        env = {"GLOO_SOCKET_IFNAME": "cable", "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // 2))}
        if outer:
            rate, _, momentum = outer.partition("/")
            own = ["--master_ip", ADDRESSES[0], "--num_nodes", 2, "--node_rank", side, "--out_dir", folder / str(side)]
            own += ["--inner_steps", config.inner_steps, "--outer_lr", rate, "--outer_momentum", momentum]
        else:  # what torchrun would set
            env |= dict(MASTER_ADDR=ADDRESSES[0], MASTER_PORT="29500", RANK=str(side), WORLD_SIZE="2")
            env |= dict(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
            own = ["--out_dir", folder / "0"]
        own += ["--total_batch", config.island_batch * (1 if outer else 2)]
        command = [*enter(side).split(), sys.executable, ROOT / "train_gpt2_muon.py", *same, *own]
        with (folder / f"{side}.txt").open("w") as log:
            sides.append(subprocess.Popen(map(str, command), env=os.environ | env, stdout=log, stderr=log))  # type: ignore[call-overload]
    try:
        while (statuses := [process.poll() for process in sides]) != [0, 0]:
            if failed := [side for side, status in enumerate(statuses) if status]:
                raise UserError(f"a run failed: {(folder / f'{failed[0]}.txt').read_text().strip().splitlines()[-1:]}")
            time.sleep(0.2)
    finally:
        for process in sides:
            process.kill()
    return read_rows(folder / "0/metrics.jsonl")[-1]["val_loss"], cable_bytes() - before


def main(config: Config) -> None:
    if not config.data:
        raise UserError("--data is required: local text or token files, since the runs have no network")
    if missing := [name for name in ("ip", "unshare", "nsenter", "mount") if not shutil.which(name, path=PATH)]:
        raise UserError(f"there is no {missing[0]}; install iproute2 and util-linux")
    if not os.environ.get(INSIDE):
        unshare = "unshare --net --mount" + (" --map-root-user" if os.geteuid() else "")
        shell(f"{unshare} true")
        os.execvpe("unshare", [*unshare.split(), sys.executable, __file__, *sys.argv[1:]], os.environ | {INSIDE: "1"})
    lay_cable()
    say(f"{config.steps} steps of 2 x {config.island_batch:,} tokens; DiLoCo syncs every {config.inner_steps}")
    say(f"{'':16}  val_loss  above DDP  MB on the cable  fewer bytes")
    with tempfile.TemporaryDirectory() as folder:
        ddp_loss, ddp_bytes = run_pair(config, Path(folder, "ddp"), None)
        say(f"{'DDP':16}  {ddp_loss:8.4f}  {'':9}  {ddp_bytes / 1e6:15,.1f}")
        for i, outer in enumerate(config.outer):
            loss, sent = run_pair(config, Path(folder, str(i)), outer)
            name, gap = f"DiLoCo {outer}", loss / ddp_loss - 1
            say(f"{name:16}  {loss:8.4f}  {gap:9.1%}  {sent / 1e6:15,.1f}  {ddp_bytes / sent:10.1f}x")


if __name__ == "__main__":
    launch(lambda: main(flags.parse(Config, __doc__)))
