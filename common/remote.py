"""A folder in any fsspec store. Each call is retried, and a file appears there whole or not at all."""

import os
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from common.console import Stop, UserError, reason
from common.files import replacing

T = TypeVar("T")
ADVICE = "check the space, the address and your access, then run the same command again"
OBJECT_STORES = {"s3", "gs", "abfs", "memory"}  # where a file needs no folder, and shows only once it is complete
PIECE_BYTES = 32 << 20
STALL_S, SLOWEST_BYTES_PER_S = 120.0, 100_000  # a call that takes longer than these allow has failed


class Unreachable(UserError):
    """The store failed or refused. That says nothing about what it holds."""


def check_url(url: str, flag: str) -> None:
    """Refuse a URL with a secret in it, without repeating it: commands are logged, and shown by `ps` and torchrun."""
    if re.search(r"://[^/]*:(?!\d+/).*@|://.*\?.*=", url):
        raise UserError(
            f"{flag} must not hold a password or a signature; give those in the environment, such as "
            "AWS_SECRET_ACCESS_KEY or FSSPEC_SFTP_PASSWORD"
        )
    if not url.rpartition("://")[2].strip("/ "):
        raise UserError(f"{flag} {url!r} names no folder; write it as s3://BUCKET/NAME or as a path")


def explain(error: BaseException) -> str:
    """A store's error in one line. A client may quote a header or a login, so the environment's secrets are masked."""
    text = str(error) if not getattr(error, "strerror", None) else reason(error)
    if full := re.search("No space left on device|Disk quota exceeded", text):  # TensorStore says so after many paths
        return full[0]
    for name, value in os.environ.items():
        if len(value.strip()) >= 6 and re.search("SECRET|TOKEN|PASSWORD|_KEY", name):
            text = text.replace(value.strip(), "***")
    return reason(Exception(text or type(error).__name__))


@contextmanager
def storing(place: object, advice: str = ADVICE) -> Iterator[None]:
    """Each store has its own kinds of error. Each becomes one line that names the place."""
    try:
        yield
    except Stop:
        raise
    except Exception as error:
        raise UserError(f"cannot write {place}: {explain(error)}; {advice}") from error


def _within(limit_s: float, call: Callable[[], T]) -> T:
    """A dead mount or link may never answer. The thread that waits for it is left behind."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    if not wait([outcome], limit_s).done:
        raise TimeoutError(f"no answer in {limit_s:.0f} s")
    return outcome.result()


class Store:
    """Names are relative to `url`. A call that still fails after `patience_s` raises `Unreachable`."""

    def __init__(self, url: str, patience_s: float = 60.0, flag: str = "--remote") -> None:
        import fsspec

        check_url(url, flag)
        self.url, self.patience_s = url.rstrip("/"), patience_s
        try:
            kind = fsspec.get_filesystem_class(fsspec.core.split_protocol(url)[0] or "file")
        except (ImportError, ValueError) as error:
            raise UserError(f"{flag} {url}: {reason(error)}") from error
        self.protocols = {kind.protocol} if isinstance(kind.protocol, str) else set(kind.protocol)
        self.flat = bool(self.protocols & OBJECT_STORES)
        self._client: Any = None

    def _connect(self) -> tuple[Any, str]:
        import fsspec

        options: dict[str, Any] = {"use_listings_cache": False, "skip_instance_cache": True}
        if "s3" in self.protocols:  # botocore's and s3fs's own retries would multiply, to minutes a call
            chosen = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            options["config_kwargs"] = {"retries": {"max_attempts": 1}} | chosen
        fs, root = fsspec.url_to_fs(self.url, **options)
        if "s3" in self.protocols:
            fs.retries = 2
        return fs, root.rstrip("/")

    def _attempt(self, verb: str, name: str, action: Callable[[Any, str], T], size: int = 0) -> T:
        def call() -> T:
            fs, root = self._client = self._client or self._connect()
            return action(fs, f"{root}/{name}".rstrip("/"))

        failing_since, pause = None, 0.25
        while True:
            try:
                return _within(STALL_S + size / SLOWEST_BYTES_PER_S, call)
            except Stop:
                raise
            except Exception as error:  # each store has its own kinds
                self._client = self._client if self.flat else None  # a broken session does not heal
                failing_since = failing_since or time.monotonic()
                refused = isinstance(error, PermissionError | FileNotFoundError)
                if refused or time.monotonic() + pause > failing_since + self.patience_s:
                    raise Unreachable(f"cannot {verb} {self.url}/{name}: {explain(error)}") from error
            time.sleep(pause)
            pause = min(2 * pause, 10)

    def _put(self, name: str, write: Callable[[Any, str], object], size: int) -> None:
        def put(fs: Any, path: str) -> None:
            if self.flat:
                write(fs, path)
                return
            folder, _, base = path.rpartition("/")
            fs.makedirs(folder, exist_ok=True)
            draft = f"{folder}/.{base}.{uuid.uuid4().hex[:8]}.tmp"
            try:
                write(fs, draft)
                fs.mv(draft, path)
            except Exception:
                with suppress(Exception):
                    fs.rm_file(draft)
                raise

        self._attempt("write", name, put, size)

    def write(self, name: str, content: bytes) -> None:
        self._put(name, lambda fs, path: fs.pipe_file(path, content), len(content))

    def upload(self, file: Path, name: str) -> None:
        if (size := file.stat().st_size) <= PIECE_BYTES:  # read in one go, as a log may be growing
            self.write(name, file.read_bytes())
        else:
            self._put(name, lambda fs, path: fs.put_file(str(file), path), size)

    def read(self, name: str) -> bytes | None:
        """None if the store says that there is no such file."""

        def read(fs: Any, path: str) -> bytes | None:
            with suppress(FileNotFoundError):
                return fs.cat_file(path)
            return None

        return self._attempt("read", name, read)

    def download(self, name: str, file: Path) -> bool:
        """False if the store says that there is no such file. After a failure it goes on from the piece that failed."""

        def size(fs: Any, path: str) -> int | None:
            with suppress(FileNotFoundError):
                return fs.size(path)
            return None

        def piece(start: int, end: int, fs: Any, path: str) -> bytes:
            return fs.cat_file(path, start=start, end=end)

        if (total := self._attempt("read", name, size)) is None:
            return False
        with replacing(file, parents=True) as copy:
            for start in range(0, total, PIECE_BYTES):
                end = min(start + PIECE_BYTES, total)
                copy.write(self._attempt("read", name, partial(piece, start, end), end - start))
        return True

    def list(self, folder: str = "", deep: bool = True) -> list[str]:
        """The names of all files below a folder. Without `deep`, those of the files and folders right in it."""

        def below(fs: Any, path: str) -> Iterator[str]:
            with suppress(FileNotFoundError, NotADirectoryError):
                if self.flat and deep:
                    yield from fs.find(path)
                    return
                for entry in fs.ls(path, detail=True):  # fsspec's own walk takes any error for an empty folder
                    if (found := entry["name"].rstrip("/")) != path:
                        yield from below(fs, found) if deep and entry["type"] == "directory" else [found]

        def names(fs: Any, path: str) -> list[str]:
            found = [name.removeprefix(f"{path}/") for name in below(fs, path) if name.startswith(f"{path}/")]
            inside = [name for name in found if not {"", ".."} & set(name.split("/"))]  # no way out of a local folder
            return sorted(f"{folder}/{name}".lstrip("/") for name in inside)

        return self._attempt("list", folder, names)

    def remove(self, names: Iterable[str]) -> None:
        """Files, in order, whether or not they exist."""

        def remove(fs: Any, path: str) -> None:
            with suppress(FileNotFoundError):
                fs.rm_file(path)

        for name in names:
            self._attempt("delete", name, remove)

    def remove_folder(self, folder: str) -> None:
        def remove(fs: Any, path: str) -> None:
            with suppress(FileNotFoundError):
                if not self.flat:
                    fs.rm(path, recursive=True)
                elif files := fs.find(path):  # in one request, where the store has one for many
                    fs.rm(files)

        self._attempt("delete", folder, remove)
