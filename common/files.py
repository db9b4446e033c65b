"""Files that survive a kill: atomic writes, checksums, locks, and the cache folder."""

import fcntl
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from common.console import UserError, reason

ROOT = Path(__file__).resolve().parent.parent
_as_launched: dict[Path, bytes] = {}


def cache_dir(*parts: str) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "trainsheet"
    folder = Path(os.environ.get("TRAINSHEET_CACHE") or home).expanduser().joinpath(*parts)
    with writing(folder, "set TRAINSHEET_CACHE to a folder that you can write to"):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def writing(path: Path, advice: str = "free some space or choose another folder, then run it again") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot write {path}: {reason(error)}; {advice}") from error


def digest(value: Any) -> str:
    """The sha256 of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sync(path: Path) -> None:
    """Make a file's content, or a folder's list of names, outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, parents: bool = False) -> Iterator[IO[bytes]]:
    """Write `path` whole or not at all."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with writing(path):
            if parents:
                path.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as file:
                yield file
            sync(draft)
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def json_bytes(value: Any) -> bytes:
    return json.dumps(value, indent=2, allow_nan=False).encode() + b"\n"


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as file:
        file.write(json_bytes(value))


def read_json(path: Path, version: int | None = None) -> dict[str, Any]:
    """A JSON object. With `version`, one of ours, whose "format" must not be newer."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"cannot read {path}: {reason(error)}") from error
    if not isinstance(value, dict) or (version and not isinstance(value.get("format"), int)):
        raise UserError(f"{path} is not the JSON object expected here; it is damaged or belongs to another program")
    if version and value["format"] > version:
        raise UserError(f"{path} has format {value['format']}, and this code reads up to {version}; upgrade Trainsheet")
    return value


def lock(path: Path, *, wait: bool) -> IO[bytes] | None:
    """Hold `path` until the result is closed or the process dies. None if another process holds it."""
    with writing(path):
        file = path.open("ab")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            file.close()
            return None
    return file


def code_files(script: Path) -> dict[str, Path]:
    """A script and the code that it stands on, by relative name."""
    return {script.name: script} | {path.relative_to(ROOT).as_posix(): path for path in shared_code()}


def shared_code() -> list[Path]:
    """Corpora kept in data/ are not code."""
    return [path for package in ("common", "data") for path in sorted((ROOT / package).glob("*.py"))]


def remember_code(*paths: Path) -> None:
    """Call as Python has just read them. By the time a run is recorded, the user may be editing for the next one."""
    with suppress(OSError):  # a script from a pipe, say
        _as_launched.update({path: path.read_bytes() for path in paths if path.is_file()})


def read_code(script: Path) -> dict[str, bytes]:
    return {name: _as_launched.get(path) or path.read_bytes() for name, path in code_files(script).items()}


def copy_code(script: Path, folder: Path) -> None:
    with writing(folder):
        for name, path in code_files(script).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / name)
