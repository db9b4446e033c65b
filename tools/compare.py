"""Compare runs: their losses in one figure, and a table of what differs and how they ended.

    python tools/compare.py runs/baseline* runs/my_idea*
    python tools/compare.py runs/my_sweep --target 1.9

Runs that differ only in their seed form a group, with a mean and a spread. Each group is tested against the best one.
"""

import math
import os
import statistics
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from common import flags, folder
from common.console import UserError, launch, say, warn
from common.files import digest, read_json, writing
from common.metrics import Row, duration, read_rows
from tools._noise import p_value
from tools._report import as_text, literal, print_table, save_figure, write_csv

NAMING = {"out_dir", "run_name", "log_dir", "wandb_name", "remote", "coord_check_sweep_dir"}  # where a run is kept
FIGURES = ("val_loss", "val_bpb", "val_wer", "val_cer")
AXES = {"step": "step", "tokens": "tokens", "train_time_s": "training time (s)"}
SIGNIFICANT = 0.05


@dataclass(kw_only=True)
class Config(flags.Flags):
    # -- Compare
    runs: list[str] = field(default_factory=list)
    """Run folders, or folders of them such as a sweep's. They need no flag."""
    metric: str | None = None
    """The key of metrics.jsonl to judge by; lower is better. Default: val_loss, or val_bpb if the tokenizers differ."""
    target: float | None = None
    """Give the training time until the metric is first at or below this. Default: the worst run's final figure."""
    out_dir: str = "."
    """Where compare.png and compare.csv go."""


@dataclass
class Run:
    path: Path
    record: dict[str, Any]  # its config.json
    rows: list[Row]
    name: str = ""
    settings: dict[str, str] = field(default_factory=dict)  # those in which the compared runs differ

    def series(self, key: str) -> list[Row]:
        return [row for row in self.rows if isinstance(row.get(key), int | float)]

    def final(self, key: str) -> Any:
        return rows[-1][key] if (rows := self.series(key)) else None

    def time_to(self, metric: str, target: float | None) -> float | None:
        reached = (row for row in self.series(metric) if target is not None and row[metric] <= target)
        return next((row.get("train_time_s") for row in reached), None)

    @cached_property
    def status(self) -> str:
        """A run is done at its last step's validation, or when it has stopped at its own target."""
        log, flags = self.path / "log.txt", self.record["flags"]
        is_ours = log.is_file() and folder.marked(self.path, folder.UNRECORDED) is None
        if is_ours and any(line.startswith(b"diverged:") for line in log.read_bytes().splitlines()[-1:]):
            return "diverged"
        last = (self.series("val_loss") or self.rows or [{"step": -1}])[-1]
        reached = last.get("val_loss", math.inf) <= (flags.get("target_loss") or -math.inf)
        return "done" if reached or last["step"] >= flags.get("steps", 0) else "unfinished"

    def identity(self, prefix: str) -> list[Any]:
        """The record of its tokenizer, training data or validation data, which each script words in its own way."""
        return [value for key, value in self.record["identity"].items() if key.startswith(prefix)]


def load(path: Path) -> Run:
    record = read_json(path / "config.json", folder.FORMAT)
    if not all(isinstance(record.get(key), dict) for key in ("flags", "identity", "source")):
        raise UserError(f"{path / 'config.json'} is not a run's; name a run folder")
    with_tokens, tokens, last = [], 0, folder.marked(path, folder.UNRECORDED)
    for row in read_rows(path / "metrics.jsonl"):  # a validation row takes the count of the training row before it
        tokens = row.get("tokens", tokens)
        if last is None or row["step"] <= last:
            with_tokens.append(row | {"tokens": tokens})
    return Run(path, record, with_tokens)


def find_runs(names: list[str]) -> list[Run]:
    paths: dict[Path, None] = {}
    for path in (Path(name).expanduser() for name in names):
        inside = sorted(file.parent for file in path.glob("*/metrics.jsonl"))
        if (path / "metrics.jsonl").is_file():
            inside = [path]
        elif not inside:
            cause = "holds no run with a metrics.jsonl" if path.is_dir() else "is no folder"
            raise UserError(f"{path} {cause}; name run folders, or a folder of them")
        paths |= dict.fromkeys(run.resolve() for run in inside)
    runs = [load(path) for path in paths]
    root = os.path.commonpath([run.path.parent for run in runs])
    for run in runs:
        run.name = str(run.path.relative_to(root))
    return runs


def mark_differences(runs: list[Run]) -> list[str]:
    """Fill in each run's `settings`. Returns their names. An edit to the code, or other data, counts as one."""
    known = [
        {name: as_text(value) for name, value in run.record["flags"].items() if name not in NAMING} for run in runs
    ]
    typed = {name for run in runs for name in run.record.get("typed", ())}
    every = dict.fromkeys(name for values in known for name in values)
    names = [name for name in every if name in typed or all(name in values for values in known)]
    extras = {"script": [as_text(run.record.get("script")) for run in runs]}
    if len(set(codes := [digest(run.record["source"])[:7] for run in runs])) > len(set(extras["script"])):
        extras["code"] = codes
    if all(len({values.get(name) for values in known}) == 1 for name in ("data", "val_data")):
        extras["data content"] = [as_text(run.identity("training data")) for run in runs]
    columns = extras | {name: [values.get(name, "") for values in known] for name in names}
    columns = {name: column for name, column in columns.items() if len(set(column)) > 1}
    for i, run in enumerate(runs):
        run.settings = {name: column[i] for name, column in columns.items()}
    return list(columns)


def choose_metric(config: Config, runs: list[Run]) -> str:
    def differs(word: str) -> bool:
        return len({digest(run.identity(word)) for run in runs}) > 1

    by_bytes = differs("tokenizer") and all(run.series("val_bpb") for run in runs)
    validated = any(run.series("val_loss") for run in runs)
    metric = config.metric or ("val_bpb" if by_bytes else "val_loss" if validated else "loss")
    if not any(run.series(metric) for run in runs):
        logged = sorted({key for run in runs for row in run.rows for key in row} - set(AXES))
        raise UserError(f"no run has logged {metric}; --metric can be {', '.join(logged) or 'nothing yet'}")
    named = list({tuple(run.record["flags"].get("val_data") or ()) for run in runs})
    if differs("tokenizer") and metric in ("loss", "val_loss"):
        warn(f"the runs' tokenizers differ, so their {metric} is not in the same unit; see --metric")
    elif differs("tokenizer") and metric.startswith("val_") and (len(named) > 1 or not named[0]):
        warn(
            f"the runs' tokenizers differ, and so may the text that each held out; for a fair {metric}, give them one "
            "--val_data, or score them with tools/evaluate.py --data"
        )
    elif differs("validation data") and not differs("tokenizer") and metric.startswith("val_"):
        warn(f"the runs were validated on different data, so their {metric} may differ for that alone")
    return metric


def group_by_seed(runs: list[Run]) -> dict[str, list[Run]]:
    """Each group is named by its typed flags, if those tell all the groups apart."""
    groups = defaultdict(list)
    for run in runs:
        groups[tuple((k, v) for k, v in run.settings.items() if k != "seed" and k not in folder.CASUAL)].append(run)
    typed = {name for run in runs for name in run.record.get("typed", ())} | {"script", "code", "data content"}
    names = [" ".join(f"{k}={v}" for k, v in key if k in typed and v) for key in groups]
    if len(set(names)) < len(names) or not all(0 < len(name) <= 60 for name in names):
        names = [members[0].name + f" and {len(members) - 1} more" * (len(members) > 1) for members in groups.values()]
    return dict(zip(names, groups.values(), strict=True))


def summarise(groups: dict[str, list[Run]], metric: str, target: float | None) -> dict[str, dict[str, Any]]:
    """Over each group's finished runs, one for each seed. A group in which a run diverged comes last."""
    seeds = {
        name: list(
            {run.settings.get("seed"): run for run in runs if run.status == "done" and run.series(metric)}.values()
        )
        for name, runs in groups.items()
    }
    finals = {name: [run.final(metric) for run in runs] for name, runs in seeds.items() if runs}
    diverged = {name: sum(run.status == "diverged" for run in runs) for name, runs in groups.items()}
    finals = dict(sorted(finals.items(), key=lambda item: (diverged[item[0]] > 0, statistics.fmean(item[1]))))
    summary = {}
    for i, (name, figures) in enumerate(finals.items()):
        best = next(iter(finals.values()))
        p, times = p_value(figures, best) if i else None, [run.time_to(metric, target) for run in seeds[name]]
        verdict = "noise unknown" if p is None else "worse" if p < SIGNIFICANT else "within the seeds' noise"
        summary[name] = {
            "seeds": len(figures),
            "mean": statistics.fmean(figures),
            "std": statistics.stdev(figures) if len(figures) > 1 else None,
            "mean_time_to_target_s": None if None in times else statistics.fmean(t or 0.0 for t in times),
            "above_best": statistics.fmean(figures) - statistics.fmean(best),
            "p": p,
            "verdict": f"{diverged[name]} diverged" if diverged[name] else verdict if i else "best",
        }
    return summary


def shown(key: str, value: Any) -> Any:
    if not isinstance(value, int | float):
        return value
    if key.endswith("_s"):
        return duration(value)
    return f"{value:,}" if isinstance(value, int) else f"{value:.2g}" if key == "p" else f"{value:.4f}"


def draw(groups: dict[str, list[Run]], metric: str, target: float | None, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(13, 4.2))
    panels: Any = figure.subplots(1, 3, sharey=True, gridspec_kw={"wspace": 0.05})
    styles: list[Row] = [{"color": f"C{i % 10}", "ls": ["-", "--", ":"][i // 10 % 3]} for i in range(len(groups))]
    for axes, (x, name) in zip(panels, AXES.items(), strict=True):
        for runs, style in zip(groups.values(), styles, strict=True):
            for run in runs:
                faint: list[tuple[str, Row]] = [("loss", {"lw": 0.8, "alpha": 0.3})] * (metric == "val_loss")
                for key, look in [*faint, (metric, {"marker": "o" if metric != "loss" else "", "ms": 3})]:
                    rows = [row for row in run.series(key) if x in row]
                    axes.plot([row[x] for row in rows], [row[key] for row in rows], **style, **look)
        if target is not None:
            axes.axhline(target, color="gray", lw=0.8, ls=":")
        axes.set_xlabel(name)
        if axes.get_xlim()[1] >= 10_000:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
    panels[0].set_ylabel(literal(metric) + " (faint: training loss)" * (metric == "val_loss"))
    handles, names = [Line2D([], [], **style) for style in styles], [literal(name) for name in groups]
    figure.legend(handles, names, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=min(3, len(names)), frameon=False)
    save_figure(figure, path)


def main(config: Config) -> None:
    if not config.runs:
        raise UserError("name the runs to compare, as in: compare.py runs/baseline runs/my_idea")
    runs = find_runs(config.runs)
    settings, metric = mark_differences(runs), choose_metric(config, runs)
    finals = [run.final(metric) for run in runs if run.status == "done" and run.series(metric)]
    target = max(finals, default=None) if config.target is None else config.target
    groups = group_by_seed(runs)
    summary = summarise(groups, metric, target)

    keys = [key for key in dict.fromkeys([*AXES, metric, *FIGURES]) if any(run.series(key) for run in runs)]
    results = {
        run.name: {"status": run.status}
        | {key: run.final(key) for key in keys}
        | {"time_to_target_s": run.time_to(metric, target)}
        for run in runs
    }
    header = ["run", *settings, *results[runs[0].name]]
    print_table(
        header,
        ([run.name, *run.settings.values(), *(shown(*item) for item in results[run.name].items())] for run in runs),
    )
    if target is not None:
        say(f"target: {metric} {target:.4f}" + ", the worst final figure (see --target)" * (config.target is None))
    columns = list(next(iter(summary.values()), {}))
    if summary and len(runs) > 1:
        say(f"\nfinal {metric} over the seeds of finished runs; p is that of Welch's t-test against the best:")
        print_table(
            ["group", *columns], ([name, *(shown(*item) for item in row.items())] for name, row in summary.items())
        )
        if any(row["verdict"] == "noise unknown" for row in summary.values()):
            say("one seed each cannot tell a difference from noise; run each again with another --seed")

    out = Path(config.out_dir).expanduser()
    with writing(out, "choose another --out_dir"):
        out.mkdir(parents=True, exist_ok=True)
    rows = [
        [
            run.name,
            *run.settings.values(),
            *results[run.name].values(),
            name,
            *(summary.get(name, {}).get(c) for c in columns),
        ]
        for name, members in groups.items()
        for run in members
    ]
    write_csv(out / "compare.csv", [*header, "group", *columns], rows)
    draw(groups, metric, target, out / "compare.png")
    say(f"comparison: {out / 'compare.png'}, {out / 'compare.csv'}")


def with_runs_flag(words: list[str]) -> list[str]:
    """Every other flag takes one value, so the folders may stand anywhere."""
    marked: list[str] = []
    for word in words:
        is_value = bool(marked) and marked[-1].startswith("--") and "=" not in marked[-1]
        marked.append(word if is_value or word.startswith("-") else f"--runs={word}")
    return marked


if __name__ == "__main__":
    launch(lambda: main(flags.parse(Config, __doc__, with_runs_flag(sys.argv[1:]))))
