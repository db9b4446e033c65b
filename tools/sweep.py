"""Run a script over a grid of flags, side by side, and plot the final loss against the swept flag.

    python tools/sweep.py train_dragon.py --out_dir runs/lr --grid learning_rate=2^-6..2^0 d_model=64,256 seed=1..2 \\
        --preset cpu --use_uscaling --data my_texts/
    python tools/sweep.py train_dragon.py --out_dir runs/check --grid d_model=128,256,512 --coord_check --use_uscaling

Every flag that is not listed below goes to the script, and so does all that follows a bare `--`. The same command again
resumes the sweep, and a wider grid adds to it. With --coord_check, the exit status is 1 unless the check passes.
"""

import json
import math
import re
import shlex
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import IO, Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from common import coord_verdict, flags
from common.console import Stop, UserError, launch, say, warn
from common.files import code_files, digest, file_digest, lock, read_json, replacing, write_json, writing
from common.folder import CASUAL, public
from common.metrics import read_rows
from tools import _grid as grid
from tools import _pool as pool
from tools._commands import aliases_of, by_flag, find_script, is_coord_check, launcher, places, split_words
from tools._report import write_csv
from tools._sweep_plot import curves_of, draw_curves, print_curves

FORMAT = 1
Record = dict[str, Any]  # sweep.json


@dataclass(kw_only=True)
class Config(flags.Flags):
    # -- Sweep
    script: str = ""
    """The training script, or your copy of one. It may come first, without the flag."""
    grid: list[str] = field(default_factory=list)
    """NAME=VALUES for each swept flag. Values are a list (1e-3,3e-3), a count (1..3), or a series (1e-3..8e-3x2,
    2^-9..2^-6). A+B=1,2 sets two flags alike, and A+B=1:10,2:20 in pairs."""
    out_dir: str | None = None
    """The sweep's folder; the same command again resumes it. Default: a new dated folder under runs/."""
    jobs: int | None = None
    """Runs at a time. Default: one for each GPU, or else for each core."""
    ranks: int = 1
    """Processes for each run, started by torchrun; on GPUs, its number of cards."""
    x: str | None = None
    """The flag on the plot's x axis. Default: the first of the grid that is not a width, a depth or the seed."""
    metric: str = "val_loss"
    """The key of metrics.jsonl whose last value is plotted; lower is better."""
    dry_run: bool = False
    """Print the commands, and run none."""


def swept_flag(config: Config, names: list[str]) -> str:
    if config.x is not None:
        if not (named := [name for name in names if grid.is_one_of(name, [grid.flag_name(config.x)])]):
            raise UserError(f"--x {config.x} is not in the grid, which has {', '.join(names)}")
        return named[0]
    return min(names, key=lambda name: (name == "seed", grid.is_one_of(name, grid.WIDTHS + grid.DEPTHS)))


def open_record(folder: Path, script: Path, shared: dict[str, list[str]], names: list[str]) -> Record:
    """Refuse a folder whose runs would not belong on this sweep's plot."""
    setup = public({"script": script.name, "the grid's flags": sorted(names)})
    setup |= {f"--{name}": public(values) for name, values in shared.items() if name not in CASUAL - {"stop_at"}}
    if (folder / "config.json").exists():
        raise UserError(f"{folder} holds a run, not a sweep; choose another --out_dir")
    if not (folder / "sweep.json").exists():
        return {"format": FORMAT, "setup": setup, "runs": {}}
    record = read_json(folder / "sweep.json", FORMAT)
    if not all(isinstance(record.get(key), dict) for key in ("setup", "runs")):
        raise UserError(f"{folder / 'sweep.json'} is damaged; delete it, and the sweep will find its runs again")
    if not any(folder.glob("*/metrics.jsonl")):  # nothing has run, as after a mistyped flag
        return {"format": FORMAT, "setup": setup, "runs": {}}
    for key in record["setup"] | setup:
        if (was := record["setup"].get(key)) != (now := setup.get(key)):
            was, now = ("absent" if value is None else json.dumps(value) for value in (was, now))
            raise UserError(f"{folder} holds another sweep: {key} was {was} and is {now}; choose another --out_dir")
    return record


def outcome(status: int, output: str) -> tuple[str, str]:
    """done, diverged or failed, and the run's own words for it. torchrun hides the status, but not those."""
    if not status:
        return "done", ""
    word, message = (re.findall(r"^(diverged|error): (.*)$", output, re.MULTILINE) or [("", "")])[-1]
    if status == 3 or word == "diverged":
        return "diverged", message
    return "failed", message or f"exit status {status}: {(output.strip().splitlines() or [''])[-1]}"


def final(run: Path, metric: str) -> float | None:
    values = [row.get(metric) for row in read_rows(run / "metrics.jsonl")]
    return next((value for value in reversed(values) if isinstance(value, int | float)), None)


def report_losses(config: Config, folder: Path, record: Record, names: list[str]) -> None:
    results, rows = [], []
    for name, run in record["runs"].items():
        figure = final(folder / name, config.metric) if run["status"] == "done" else None
        rows.append([name, *(run["point"][axis] for axis in names), run["status"], figure])
        if figure is not None or run["status"] == "diverged":
            results.append(({axis: run["point"][axis] for axis in names}, math.inf if figure is None else figure))
    write_csv(folder / "sweep.csv", ["run", *names, "status", config.metric], rows)
    if any(status == "done" for *_, status, _ in rows) and all(row[-1] is None for row in rows):
        raise UserError(f"no run has logged {config.metric}; choose another --metric, such as loss")
    if results:
        x = swept_flag(config, names)
        values, curves = curves_of(results, x)
        print_curves(values, curves, x, config.metric)
        draw_curves(values, curves, x, config.metric, folder.resolve().name, folder / "sweep.png")
        say(f"sweep: {folder / 'sweep.png'}, {folder / 'sweep.csv'}")


def report_coord_check(folder: Path, record: Record, target: Path, missing: list[str]) -> bool:
    """Gather the runs' records. Those that differ in more than their size and seed are judged apart."""
    with writing(target):
        target.mkdir(parents=True, exist_ok=True)
    sizes = (*grid.WIDTHS, *grid.DEPTHS, "seed", "optim", "optimizer")  # the records name the optimizer
    for name, run in record["runs"].items():
        variant = grid.label({axis: v for axis, v in run["point"].items() if not grid.is_one_of(axis, sizes)})
        for kind in ("delta_w", "activations"):
            paths = (folder / name / "coord_check").glob(f"{kind}_*.jsonl") if run["status"] == "done" else ()
            rows = [row | {"variant": variant} for path in paths for row in read_rows(path)]
            with replacing(target / f"{kind}_{name}_{digest(record['setup'])[:8]}.jsonl") as file:
                file.writelines(json.dumps(row).encode() + b"\n" for row in rows)
    return coord_verdict.report(target, missing)


def run_sweep(
    config: Config,
    folder: Path,
    record: Record,
    commands: dict[str, list[str]],
    device: str,
    held: IO[bytes],
    may_start: Callable[[], bool],
) -> None:
    free = pool.slots(config.jobs, config.ranks, len(commands), device)
    say(
        f"sweep folder: {folder}; {len(commands)} run(s) to do, {len(free)} at a time; output goes to {folder / 'logs'}"
    )
    for i, (name, status, output) in enumerate(pool.run_all(commands, free, folder / "logs", held, may_start), 1):
        run = record["runs"][name]
        run["status"], message = outcome(status, output)
        write_json(folder / "sweep.json", record)
        if not message and (figure := final(folder / name, config.metric)) is not None:
            message = f"{config.metric} {figure:.4f}"
        say(f"[{i}/{len(commands)}] {grid.label(run['point'])}: {run['status']}" + f", {message}" * bool(message))
        if run["status"] == "failed" and message.startswith("unknown flag"):  # as every other run would
            raise UserError(f"{config.script}: {message}")
        for line in re.findall(r"^warning: (.* has no effect .*)$", output, re.MULTILINE):
            if line not in run.setdefault("warnings", []):
                run["warnings"].append(line)
                if sum(line in other.get("warnings", ()) for other in record["runs"].values()) == 1:
                    warn(line)


def code_digest(script: Path) -> str:
    with suppress(OSError):  # it has been moved away
        return digest([file_digest(path) for path in code_files(script).values()])
    return ""


def main(config: Config, script_words: list[str]) -> None:
    script, axes = find_script(config.script), grid.parse_grid(config.grid)
    shared = by_flag(script_words, aliases := aliases_of(script))
    config.require("jobs ranks", lambda n: n >= 1, "1 or more")
    if not (names := [axis.name for axis in axes]):
        raise UserError("there is nothing to sweep; add a grid, as in --grid learning_rate=1e-3,2e-3 seed=1..3")
    if both := [flag for name in names for flag in name.split("+") if aliases.get(flag, flag) in (*shared, "out_dir")]:
        raise UserError(f"--{both[0]} cannot be in the grid and be set for all runs too; keep one")
    if "out_dir" in shared:
        raise UserError("the sweep gives each run its folder; name the sweep's with --out_dir, before any bare --")
    if "s3_bucket" in shared:
        raise UserError("the runs would share one mirror in --s3_bucket; pass --remote s3://BUCKET/NAME instead")
    swept_flag(config, names)
    if checking := is_coord_check(shared):
        config.idle("x metric", "in a coord check")

    folder = Path(config.out_dir or time.strftime("runs/sweep-%Y%m%d-%H%M%S")).expanduser()
    wanted = {grid.folder_name(point): point for point in grid.points(axes)}
    commands = {
        name: launcher(config.ranks, script) + script_words + grid.arguments(point) + places(folder / name, shared)
        for name, point in wanted.items()
    }
    if config.dry_run:
        say("\n".join(map(shlex.join, commands.values())))
        return

    with writing(folder, "choose another --out_dir"):
        folder.mkdir(parents=True, exist_ok=True)
    if not (held := lock(folder / ".sweep_lock", wait=False)):
        raise UserError(f"{folder} is in use by another sweep or its runs; stop those or choose another --out_dir")
    with held:
        record = open_record(folder, script, shared, names)
        code = code_digest(script)
        for name, point in wanted.items():
            run = record["runs"].setdefault(name, {"point": public(point), "status": "waiting"})
            finished = run["status"] in ("done", "diverged") and (folder / name).exists()
            if finished and (run["code"] == code or not checking):  # a check of edited code is made again
                del commands[name]
            else:
                begun = "code" in run and any((folder / name).glob("checkpoints/step_*"))
                run.update(status="waiting", code=run["code"] if begun else code)
        stale = [run for run in record["runs"].values() if run["code"] != code]
        if checking:
            for run in stale:
                run["status"] = "outdated"
        elif stale:
            warn(f"{len(stale)} run(s) here were made or begun by earlier code; to redo them, choose another --out_dir")
        write_json(folder / "sweep.json", record)
        device = "".join(shared.get("device", ["auto"]))
        run_sweep(config, folder, record, commands, device, held, may_start=lambda: code_digest(script) == code)

        statuses = [record["runs"][name]["status"] for name in wanted]
        if left := statuses.count("waiting"):
            raise UserError(
                f"the code was edited during the sweep, so {left} run(s) were not started; undo the edit, or keep it "
                "and mix the two versions, and run the same command again"
            )
        if set(statuses) == {"failed"}:
            raise UserError(f"every run failed, as told above; their output is in {folder / 'logs'}")
        if not checking:
            report_losses(config, folder, record, names)
        elif "done" in statuses:
            target = Path(shared.get("coord_check_sweep_dir", [folder])[-1]).expanduser()
            missing = [grid.label(wanted[name]) for name in wanted if record["runs"][name]["status"] != "done"]
            if not report_coord_check(folder, record, target, missing) and "failed" not in statuses:
                raise Stop("the coord check does not pass")
        if failed := statuses.count("failed"):
            raise Stop(f"{failed} run(s) failed; see {folder / 'logs'}, and the same command tries them again")
        if checking and "diverged" in statuses:
            raise Stop("the coord check has no verdict, as every run diverged; lower the learning rate")


if __name__ == "__main__":
    own_words, other_words = split_words(sys.argv[1:], {f.name for f in fields(Config) if f.compare} | {"help"})
    launch(lambda: main(flags.parse(Config, __doc__, own_words), other_words))
