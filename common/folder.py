"""Claiming a run folder: its lock, config.json and source/, and the rule that two runs never mix."""

import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import IO, Any

from common.console import UserError, redact, say, warn
from common.files import file_digest, json_bytes, lock, read_json, replacing, write_json, writing
from common.flags import RunFlags

FORMAT = 1
OURS = ("source", "checkpoints", "metrics.jsonl", "loss.png", "export", "tokenizer")
RECORD_FILES = ("config.json", "metrics.jsonl", "inspect.jsonl", "log.txt", "loss.png")
SOURCE_DRAFT = ".source.partial"
UNRECORDED = ".unrecorded"  # the step after which the rows and the log are of a launch that config.json lacks
EXPORTED = ".last_export"  # the step whose weights export/ holds
RESULTS = ("export", "tensorboard", "profile")  # worth a copy, but a resume does without them
# Flags that say how a launch is carried out, not what it computes. A change is recorded without a warning.
CASUAL = {"out_dir", "stop_at", "log_every", "val_every", "save_every", "keep_last", "keep_every", "tensorboard"}
CASUAL |= {"wandb", "wandb_project", "wandb_entity", "wandb_name", "peak_tflops", "save_minutes", "profile_steps"}
CASUAL |= {"remote", "remote_wait", "s3_bucket", "trackio", "workers", "data_timeout", "cache_dir", "keep_best"}
CASUAL |= {"hub_repo", "hub_path", "audio_previews", "master_ip", "gloo_port", "island_timeout", "join_timeout"}
CASUAL |= {"run_name"}
CASUAL |= {"log_memory_usage", "preprocessing_num_workers", "coordinator_address", "num_processes", "process_id"}


def public(value: Any) -> Any:
    """As JSON would give it back, without secrets."""
    if isinstance(value, dict):
        return {key: public(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [public(item) for item in value]
    return redact(str(value)) if isinstance(value, str | Path) else value


def in_record(name: str) -> bool:
    """Does a resume read or add to this file or folder of a run? A user's own files there are never sent anywhere."""
    return name in RECORD_FILES or bool(re.fullmatch(r"tokenizer|source(\.\d+)?", name))


def record_files(folder: Path, results: bool = False) -> list[str]:
    """Relative names, with config.json first: a folder that lacks it is taken for another program's."""
    tops = [path for path in folder.iterdir() if in_record(path.name) or (results and path.name in RESULTS)]
    found = [Path(root, name) for top in tops for root, _, names in os.walk(top) for name in names]
    names = [path.relative_to(folder).as_posix() for path in [*filter(Path.is_file, tops), *found]]
    names = [name for name in names if "/." not in name and "__pycache__" not in name]
    return sorted(names, key=lambda name: (name != "config.json", name))


def _git_commit(folder: Path) -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "-C", str(folder), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.run(command, capture_output=True, text=True, timeout=5, check=True).stdout.strip()
    return None


def _differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, list[Any]]:
    """Entries that only one side has belong to another release of the script, and are no difference."""
    return {key: [old[key], value] for key, value in new.items() if key in old and old[key] != value}


def _listing(changes: dict[str, list[Any]], prefix: str = "") -> str:
    return ", ".join(f"{prefix}{key} was {json.dumps(a)} and is {json.dumps(b)}" for key, (a, b) in changes.items())


def claim(flags: RunFlags, script: Path) -> tuple[Path, IO[bytes]]:
    """Make the folder and lock it."""
    dated = f"runs/{script.stem.removeprefix('train_')}-{time.strftime('%Y%m%d-%H%M%S')}"
    folder = Path(flags.out_dir or dated).expanduser()
    with writing(folder, "choose another --out_dir"):
        while True:
            try:
                folder.mkdir(parents=True, exist_ok=bool(flags.out_dir))
                break
            except FileExistsError:
                if flags.out_dir:
                    raise
                folder = Path(f"{dated}-{uuid.uuid4().hex[:4]}")
    return folder, hold(folder)


def hold(folder: Path) -> IO[bytes]:
    """Lock a run folder, and clear away what a killed holder left half-written."""
    if not (held := lock(folder / ".lock", wait=False)):
        raise UserError(f"{folder} is in use by another process; stop that one or choose another --out_dir")
    for leftover in (*folder.glob(".step_*"), folder / SOURCE_DRAFT):
        shutil.rmtree(leftover, ignore_errors=True)
    drafts = "tokenizer/.*.tmp", "source/**/.*.py.*.tmp", *(f".{name}.*.tmp" for name in RECORD_FILES)
    for pattern in (".seen-*", ".mirror", *drafts):
        for leftover in folder.glob(pattern):
            leftover.unlink(missing_ok=True)
    return held


def parse_config(text: bytes, place: str) -> dict[str, Any]:
    try:
        config = json.loads(text)
        if config["format"] > FORMAT:
            raise UserError(f"{place} has format {config['format']}, and this code reads up to {FORMAT}; upgrade it")
        kinds = dict(script=str, run_id=str, flags=dict, identity=dict, source=dict, resumes=list)
        if all(isinstance(config[key], kind) for key, kind in kinds.items()):
            return config
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise UserError(f"{place} is damaged or belongs to another program; restore it or choose another folder")


def check_identity(old: dict[str, Any], script: Path, identity: dict[str, Any], place: object, flag: str) -> None:
    was, now = old["identity"].keys(), identity.keys()
    if old["script"] != script.name and not (was <= now or now <= was):  # a renamed copy of a script may resume
        raise UserError(f"{place} holds a run of {old['script']}; choose another {flag}")
    if different := _differences(old["identity"], public(identity)):
        raise UserError(f"{place} holds another run: {_listing(different)}; undo that or choose another {flag}")


def check_same_run(folder: Path, script: Path, identity: dict[str, Any]) -> dict[str, Any] | None:
    """Refuse a folder that holds anything but this run. Returns its config.json, if it has one."""
    if not (folder / "config.json").exists():
        if foreign := [name for name in OURS if (folder / name).exists()]:
            raise UserError(
                f"{folder} has {foreign[0]} but no config.json, so it is not a run; choose another --out_dir"
            )
        return None
    old = parse_config(json.dumps(read_json(folder / "config.json", FORMAT)).encode(), str(folder / "config.json"))
    check_identity(old, script, identity, folder, "--out_dir")
    return old


def register(
    folder: Path, flags: RunFlags, script: Path, code: dict[str, bytes], identity: dict[str, Any], ranks: int
) -> tuple[dict[str, Any], Callable[[dict[str, Any]], None]]:
    """The content of config.json, and a function that writes such a record, with `code` as source/.

    In a folder that has them, refuse another `identity` and record other changes.
    """
    libraries = ("torch", "jax", "flax", "optax", "numpy", "transformers", "tokenizers", "sentencepiece", "fla")
    launch = {
        "started": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "command": public(sys.argv),
        "ranks": ranks,
        "git_commit": _git_commit(script.parent),
        "versions": {"python": platform.python_version()}
        | {name: str(sys.modules[name].__version__) for name in libraries if name in sys.modules},
    }
    record = {
        "format": FORMAT,
        "script": script.name,
        "run_id": uuid.uuid4().hex[:16],
        **launch,
        "flags": public(flags.values()),
        "typed": [name for name in flags.values() if flags.typed(name)],
        "identity": public(identity),
        "source": {name: hashlib.sha256(text).hexdigest() for name, text in code.items()},
        "resumes": [],
    }
    if old := check_same_run(folder, script, identity):
        changed = _differences(old["flags"], record["flags"])
        if serious := {name: pair for name, pair in changed.items() if name not in CASUAL}:
            warn(f"resuming with other flags: {_listing(serious, '--')}")
        edited = [name for name, checksum in record["source"].items() if old["source"].get(name) != checksum]
        if edited:
            warn(f"resuming with edited code: {', '.join(edited)}")
        hashes = {name: [old["source"].get(name), record["source"][name]] for name in edited}
        resume = launch | {"changed": changed, "edited": edited, "hashes": hashes}
        record = old | {key: record[key] for key in ("script", "flags", "typed", "source")}
        record["resumes"] = [*old["resumes"], resume]
    if (folder / "source").resolve() == script.parent:  # resumed from its own source/, which a mirror may have replaced
        code = _unlike(folder / "source", code)
    return record, partial(_write_record, folder, code=code)


def departs(resume: dict[str, Any]) -> bool:
    """Had this launch other code than the one before, or flags that change what it computes?"""
    return bool(resume["edited"] or resume["changed"].keys() - CASUAL)


def changed_since(record: dict[str, Any], step: int, unstated: int = -1) -> set[str]:
    """The files and serious flags in which the record differs from the launch that took this step.

    A resume that lacks its own `step` counts as one from step `unstated`.
    """
    then: dict[str, Any] = {}
    now: dict[str, Any] = {}
    for resume in takewhile(lambda resume: resume.get("step", unstated) >= step, reversed(record["resumes"])):
        pairs = dict.fromkeys(resume["edited"], (0, 1)) | resume.get("hashes", {}) | resume.get("changed", {})
        for name, (old, new) in pairs.items():
            then[name] = old
            now.setdefault(name, new)
    return {name for name in now if now[name] != then[name]} - CASUAL


def mark(folder: Path, name: str, step: int | None) -> None:
    """Set or remove one of the marks UNRECORDED and EXPORTED."""
    with writing(folder / name):
        (folder / name).unlink(missing_ok=True) if step is None else (folder / name).write_text(str(step))


def marked(folder: Path, name: str) -> int | None:
    with suppress(OSError, ValueError):
        return int((folder / name).read_text())
    return None


def _unlike(source: Path, code: dict[str, bytes]) -> dict[str, bytes]:
    return {
        name: text
        for name, text in code.items()
        if not (source / name).exists() or (source / name).read_bytes() != text
    }


def _keep_source(folder: Path, kind: str, first: int) -> str:
    """Copy source/ under the first free name, which is returned."""
    name = next(name for n in count(first) if not (folder / (name := f"{kind}.{n}")).exists())
    try:
        shutil.copytree(folder / "source", folder / SOURCE_DRAFT).rename(folder / name)
    finally:
        shutil.rmtree(folder / SOURCE_DRAFT, ignore_errors=True)
    return name


def edited_in_source(folder: Path, record: dict[str, Any]) -> list[Path]:
    """The files in source/ that someone has changed since they were recorded."""
    recorded = {folder / "source" / name: sha for name, sha in record["source"].items()}
    return [path for path, sha in recorded.items() if path.is_file() and file_digest(path) != sha]


def rescue_edits(folder: Path) -> None:
    """Before a mirror's record replaces this one: keep what someone has changed in source/."""
    if not (folder / "config.json").exists():
        return
    with writing(folder / "source"):
        if edited_in_source(folder, read_json(folder / "config.json")):
            warn(f"the mirror's source/ replaces an edited one, which is kept as {_keep_source(folder, 'edited', 0)}/")


def _write_record(folder: Path, record: dict[str, Any], code: dict[str, bytes]) -> None:
    """What source/ held before is kept, be it the code of the last launch or someone's edit of that."""
    source = folder / "source"
    with writing(source), ExitStack() as drafts:
        if not source.exists():
            write_json(folder / "config.json", record)  # first, or the folder would be taken for another program's
            for name, text in code.items():
                (source / name).parent.mkdir(parents=True, exist_ok=True)
                (source / name).write_bytes(text)
            return
        files = {source / name: text for name, text in _unlike(source, code).items()}
        # Nothing is replaced until all is written, and config.json goes last.
        for path, text in {folder / "config.json": json_bytes(record), **files}.items():
            file = drafts.enter_context(replacing(path, parents=True))
            file.write(text)
            file.flush()
        if files:
            say(f"the run's earlier code is kept in its {_keep_source(folder, 'source', len(record['resumes']) - 1)}/")
