"""A stand-in for a training script, quick because it has no model: its loss is a bowl in log(lr x width)."""

import math
import sys
import time
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from common import flags
from common.console import UserError, launch
from common.run import Run
from common.world import World


@dataclass(kw_only=True)
class Config(flags.RunFlags):
    lr: float = 1.0
    d_model: int = 1
    note: str = ""
    gate: str = ""  # step 2 leaves a mark in this folder and waits for a file named open there


class Nothing:
    def snapshot(self):
        return lambda folder: []

    def restore(self, folder):
        pass


def main(config):
    config.fill(steps=4, log_every=1, val_every=2)
    config.idle("deterministic", "here")
    if config.lr < 0:
        raise UserError("--lr must be above 0")
    with Run(config, World(), __file__, {"--d_model": config.d_model}) as run:
        run.resume(Nothing())
        for step in run.steps():
            if config.gate and step == 2:
                Path(config.gate, run.dir.name).touch()
                while not (Path(config.gate, "open").exists() or run.signalled):
                    time.sleep(0.01)
            loss = math.log2(config.lr * config.d_model) ** 2 + config.seed / 100 + 4 / step
            run.log(100, loss=loss)
            if run.validation_due():
                run.log_validation(loss if config.lr * config.d_model < 8 else math.nan)


if __name__ == "__main__":
    launch(lambda: main(flags.parse(Config)))
