"""Where a run's figures go: metrics.jsonl, the console, loss.png and the trackers."""

import json
import math
import os
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common.console import reason, record, say, warn
from common.files import replacing, sync, writing
from common.flags import RunFlags
from common.loss_plot import draw_losses

Row = dict[str, Any]
SHOWN = {  # what a console line has of a row, in order
    "loss": "loss {:.4f}",
    "lr": "lr {:.1e}",
    "grad_norm": "norm {:.2f}",
    "epoch": "epoch {:.2f}",
    "tokens_per_s": "{:,.0f} tok/s",
    "mfu": "mfu {:.1%}",
    "audio_s_per_s": "{:,.1f} audio s/s",
    "padding": "padding {:.0%}",
    "data_wait_s": "wait {:.2f}s",
    "skipped_clips": "skipped {}",
    "val_loss": "val_loss {:.4f}",
    "val_bpb": "val_bpb {:.4f}",
    "val_wer": "val_wer {:.4f}",
    "val_cer": "val_cer {:.4f}",
    "val_blank_share": "blank {:.0%}",
}


def read_rows(path: Path) -> list[Row]:
    """The rows of a metrics.jsonl, less any that a kill tore."""
    rows = []
    for line in path.read_bytes().split(b"\n") if path.exists() else []:
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            rows.append(row)
    return rows


def duration(seconds: float) -> str:
    minutes, whole = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02d}m"
    return f"{minutes}m{whole:02d}s" if minutes else f"{seconds:.1f}s"


def describe(row: Row) -> list[str]:
    return [form.format(row[key]) for key, form in SHOWN.items() if row.get(key) is not None]


class Trackers:
    """Weights & Biases, TensorBoard and trackio (a script's own flag). One that fails is dropped with a warning."""

    def __init__(self, flags: RunFlags, folder: Path, record: dict[str, Any], step: int) -> None:
        self.live: dict[str, tuple[Callable[[Row], object], Callable[[], object]]] = {}

        def start_wandb() -> None:
            import wandb

            # The machine's metadata holds the raw command line, which may hold a key. Nobody is there for a prompt.
            settings = wandb.Settings(x_disable_meta=True, console="off", init_timeout=30, login_timeout=1, quiet=True)
            run = wandb.init(
                project=flags.wandb_project, entity=flags.wandb_entity, name=flags.wandb_name or folder.name,
                id=record["run_id"], resume="allow", dir=folder, config=record["flags"], settings=settings,
            )  # fmt: skip
            run.define_metric("*", step_metric="step")  # its own counter cannot go back, as a resume does
            self.live["wandb"] = run.log, run.finish

        def start_tensorboard() -> None:
            from tensorboardX import SummaryWriter

            launch = (
                f".{len(record['resumes']):04d}"  # files are named by the second, so a quick restart would overwrite
            )
            writer = SummaryWriter(
                str(folder / "tensorboard"), purge_step=step + 1 if step else 0, filename_suffix=launch
            )

            def log(row: Row) -> None:
                for key, value in row.items():
                    if key != "step" and isinstance(value, int | float):
                        writer.add_scalar(key, value, row["step"])

            self.live["tensorboard"] = log, writer.close

        def start_trackio() -> None:
            project, place = vars(flags)["trackio"], str(folder.resolve() / "trackio")
            os.environ["TRACKIO_DIR"] = place  # read at import
            import trackio

            def log(row: Row) -> None:
                trackio.log({k: v for k, v in row.items() if k != "step" and isinstance(v, int | float)}, row["step"])

            trackio.init(project=project, name=folder.name, resume="allow", config=record["flags"])
            self.live["trackio"] = log, trackio.finish
            say(f"dashboard: TRACKIO_DIR={shlex.quote(place)} trackio show --project {shlex.quote(project)}")

        for name, start in (("wandb", start_wandb), ("tensorboard", start_tensorboard), ("trackio", start_trackio)):
            if getattr(flags, name, None):
                self._attempt(name, start)

    def _attempt(self, name: str, action: Callable[..., object], *arguments: Row) -> None:
        try:
            action(*arguments)
        except Exception as error:
            self.live.pop(name, None)
            warn(f"--{name} failed, and the run goes on without it: {reason(error)}")

    def log(self, row: Row) -> None:
        for name, (log, _) in list(self.live.items()):
            self._attempt(name, log, row)

    def close(self) -> None:
        for name, (_, close) in list(self.live.items()):
            self._attempt(name, close)


class Metrics:
    """Rank 0's record of a run that has `step` steps behind it. Rows of later steps, which a kill lost, are dropped."""

    def __init__(self, flags: RunFlags, folder: Path, record: dict[str, Any], step: int, resumed: bool) -> None:
        self.folder, self.path, self.steps = folder, folder / "metrics.jsonl", flags.steps
        kept = [row for row in read_rows(self.path) if resumed and row["step"] <= step]
        with replacing(self.path) as file:
            file.writelines(json.dumps(row).encode() + b"\n" for row in kept)
        self.trackers = Trackers(flags, folder, record, step)
        self.last_validation: Row = next((row for row in reversed(kept) if "val_loss" in row), {})
        self.bar: Any = None

    def advance(self, step: int) -> None:
        """Move the progress bar, which a terminal alone gets."""
        if self.bar is None and sys.stdout.isatty():
            from tqdm import tqdm

            form = "step {n}/{total} {bar} eta {remaining}{postfix}"
            self.bar = tqdm(
                total=self.steps, initial=step, file=sys.stdout, dynamic_ncols=True, bar_format=form, leave=False
            )
        if self.bar is not None:
            self.bar.update(step - self.bar.n)

    def add(self, row: Row, remark: str) -> None:
        row = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in row.items()}
        with writing(self.path), self.path.open("a") as file:
            file.write(json.dumps(row, allow_nan=False) + "\n")
        self.trackers.log(row)
        line = " | ".join([f"step {row['step']:>{len(str(self.steps))}}/{self.steps}", *describe(row), remark])
        if "val_loss" in row:
            say(line)
            self.last_validation = row
            draw_losses(read_rows(self.path), self.folder.name, self.folder / "loss.png")
        elif self.bar is not None:
            record(line)
            self.bar.set_postfix_str(" | ".join(describe(row | {"lr": None, "grad_norm": None})), refresh=False)
        else:
            say(line)

    def sync(self) -> None:
        with writing(self.path):
            sync(self.path)

    def end_bar(self) -> None:
        if self.bar is not None:
            self.bar.close()
            self.bar = None

    def close(self) -> None:
        self.end_bar()
        self.trackers.close()
