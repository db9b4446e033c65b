"""Branch-Train-Merge: train a model, branch it onto different texts, and score the branches and their merge on all.

    python bench/btm.py --base novels/ --domains plays/ encyclopedia/

Each domain holds out its last 10%. The joint loss is the mean over the domains.
"""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import io
import shlex
import statistics
import tempfile
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from typing import Any

from common import flags
from common.console import UserError, launch, say
from common.metrics import read_rows


@dataclass(kw_only=True)
class Config(flags.Flags):
    base: str | None = None
    """The text that the shared start is trained on. Required."""
    domains: tuple[str, ...] = ()
    """One text for each branch; two or more."""
    base_steps: int = 500
    """Of the shared start."""
    branch_steps: int = 200
    """Of each branch."""
    run_flags: str = "--preset cpu --ngram_order 2 --val_tokens 100000"
    """More flags for every run of train_gpt2_muon.py, as --run_flags="...", in quotes."""


def main(config: Config) -> None:
    if not config.base or len(config.domains) < 2:
        raise UserError("give --base a text, and --domains two or more")
    import train_gpt2_muon as script
    from tools import merge

    shared = flags.parse(script.Config, argv=shlex.split(config.run_flags))

    def train(name: str, data: str, **more: Any) -> str:
        out_dir = str(Path(folder, name))
        script.main(replace(shared, out_dir=out_dir, data=(data,), val_every=0, sample_tokens=0, **more))
        return out_dir

    def score(name: str, run: str, k: int) -> float:
        scored = train(f"{name} on {k}", config.domains[k], init_from=run, steps=0)
        return read_rows(Path(scored, "metrics.jsonl"))[-1]["val_loss"]

    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        runs = {"start": train("start", config.base, steps=config.base_steps)}
        node = dict(init_from=runs["start"], steps=config.branch_steps, btm=True, num_nodes=len(config.domains))
        for k, domain in enumerate(config.domains):
            runs[f"branch {k}"] = train(f"branch {k}", domain, node_rank=k, **node)
        runs["merge"] = str(merge.main(merge.Config(runs=tuple(runs.values())[1:], out_dir=f"{folder}/merge")))
        losses = {name: [score(name, run, k) for k in range(len(config.domains))] for name, run in runs.items()}
    for k, domain in enumerate(config.domains):
        say(f"domain {k}: {domain}")
    say(f"{'val_loss':10}" + "".join(f"  {f'domain {k}':>9}" for k in range(len(config.domains))) + "      joint")
    for name, row in losses.items():
        say(f"{name:10}" + "".join(f"  {loss:9.4f}" for loss in [*row, statistics.mean(row)]))


if __name__ == "__main__":
    launch(lambda: main(flags.parse(Config, __doc__)))
