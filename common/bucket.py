"""A run folder in a bucket. The run works in a local copy, which is filled from the bucket and sent back to it."""

import shutil
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from common.console import Stop, UserError, reason, say
from common.files import cache_dir, digest

HEARTBEAT_S = 10.0
MISSED_BEATS = 3
FETCHED = ("config.json", "log.txt", "metrics.jsonl", "loss.png", "source")  # what a resume reads or adds to
ADVICE = "check the space, the address and your access, then run the same command again"


class TakenOver(UserError):
    pass


@contextmanager
def storing(place: object, advice: str = ADVICE) -> Iterator[None]:
    """Each store has its own kinds of error. Each becomes one line that names the place."""
    try:
        yield
    except Stop:
        raise
    except Exception as error:
        raise UserError(f"cannot write {place}: {reason(error)}; {advice}") from error


class Bucket:
    """Use as a context, which holds the folder's lock.

    A bucket has no lock that dies with its holder. So the holder keeps rewriting `.lease`, and one that has stopped
    changing is taken over. No clocks are compared.
    """

    def __init__(self, url: str) -> None:
        import fsspec

        self.url, self.local = url, cache_dir("runs", digest(url)[:12], url.rpartition("/")[2])
        with storing(url):
            self.store, self.root = fsspec.url_to_fs(url, use_listings_cache=False)
        self._name, self._sent = uuid.uuid4().hex, dict[Path, tuple[int, int]]()
        self._leaving = threading.Event()
        self._heart = threading.Thread(target=self._keep_beating, daemon=True)

    def _lease(self) -> bytes:
        with suppress(FileNotFoundError):
            return self.store.cat_file(f"{self.root}/.lease")
        return b""

    def _held(self) -> bool:
        return self._lease().startswith(self._name.encode())

    def _write(self, name: str, content: bytes) -> None:
        path = f"{self.root}/{name}"
        if "file" in self.store.protocol:  # an object appears whole, and needs no folder; a file does neither
            self.store.makedirs(path.rpartition("/")[0], exist_ok=True)
            self.store.pipe_file(f"{path}.tmp", content)
            self.store.mv(f"{path}.tmp", path)
        else:
            self.store.pipe_file(path, content)

    def _beat(self) -> None:
        self._write(".lease", f"{self._name} {uuid.uuid4().hex}".encode())

    def _keep_beating(self) -> None:
        while not self._leaving.wait(HEARTBEAT_S):
            with suppress(Exception):  # `send` reports a store that stays out of reach
                if self._held():
                    self._beat()

    def __enter__(self) -> "Bucket":
        with storing(self.url):
            if seen := self._lease():
                say(f"{self.url} is locked; waiting up to {MISSED_BEATS * HEARTBEAT_S:g} s for a sign of its holder")
                for _ in range(MISSED_BEATS):
                    time.sleep(HEARTBEAT_S)
                    if self._lease() not in (seen, b""):
                        raise UserError(f"{self.url} is in use by another run; stop it or choose another --out_dir")
            self._beat()
            self._heart.start()
            shutil.rmtree(self.local)
            self.local.mkdir()
            if self.store.exists(f"{self.root}/checkpoints"):  # so that another program's folder is refused
                (self.local / "checkpoints").mkdir()
            for name in FETCHED:
                for path in self.store.find(f"{self.root}/{name}"):
                    copy = self.local / path.removeprefix(f"{self.root}/")
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    self.store.get_file(path, str(copy))
        return self

    def send(self) -> None:
        """Upload the files that have changed, and remove those that have gone."""
        with storing(self.url):
            if not self._held():
                raise TakenOver(f"another run has taken over {self.url}, so this one stops and writes nothing more")
            names = (path.relative_to(self.local) for path in self.local.rglob("*") if path.is_file())
            ours = [name for name in names if name.parts[0] != "wandb" and not name.name.startswith(".")]
            for name in ours:
                status = (self.local / name).stat()
                if self._sent.get(name) != (version := (status.st_mtime_ns, status.st_size)):
                    self._write(name.as_posix(), (self.local / name).read_bytes())
                    self._sent[name] = version
            for name in self._sent.keys() - ours:
                self.store.rm_file(f"{self.root}/{name.as_posix()}")
                del self._sent[name]

    def __exit__(self, *_: object) -> None:
        self._leaving.set()
        self._heart.join()
        with suppress(Exception):  # a lease that stays only delays the next start
            if self._held():
                self.store.rm_file(f"{self.root}/.lease")
