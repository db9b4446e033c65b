"""A run whose whole state is one number, so that hundreds of them take seconds."""

import json
from dataclasses import dataclass

from common.flags import RunFlags
from common.run import Run
from common.world import World


@dataclass(kw_only=True)
class Config(RunFlags):
    rate: float = 1.0


class Counter:
    """Each rank writes a file, and a resume reads them all."""

    def __init__(self, rank):
        self.total, self.name = 0.0, f"total{rank or ''}"

    def snapshot(self):
        text = json.dumps([self.total] * 20)
        return lambda folder: [folder / self.name] if (folder / self.name).write_text(text) else []

    def restore(self, folder):
        names = json.loads((folder / "checkpoint.json").read_text())["files"]
        (self.total,) = {json.loads((folder / name).read_text())[0] for name in names}


def train(folder, remote, during=lambda run: None, width=4, kind=Run, world=None, **flags):
    """Returns the run, with `began`, the step that it resumed from."""
    usual = dict(out_dir=str(folder), remote=remote and str(remote), steps=10, log_every=1, save_every=2)
    usual |= dict(remote_wait=60.0) if remote else {}
    config = Config(**usual | flags)
    config.check_run_flags()
    with kind(config, world or World(), __file__, {"--width": width}) as run:
        run.began = run.resume(state := Counter(run.world.rank))
        if not run.checkpoint and run.world.rank == 0:
            (run.dir / "tokenizer").mkdir(exist_ok=True)
            (run.dir / "tokenizer/vocabulary").write_text("abc")
        for _ in run.steps():
            state.total += config.rate
            during(run)
            run.log(tokens=10, loss=state.total)
    return run


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
