"""One input file, local or remote: its bytes, decompressed, and its text, decoded."""

import codecs
import io
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

from common.console import Stop, UserError, reason, say
from common.files import cache_dir, digest, lock, read_json, replacing, write_json

CHUNK = 1 << 18
COMPRESSIONS = {b"\x1f\x8b\x08": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
COMPRESSED_SUFFIXES = (".gz", ".zst", ".zstd")
MARKS = {  # UTF-32's little-endian mark starts with UTF-16's, so it goes first
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


def is_url(name: str) -> bool:
    return bool(re.match(r"[A-Za-z][\w+.-]*(://|::)", name))


def is_http(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def suffix(name: str) -> str:
    """In lower case, looking through compression: `.jsonl` for `a.JSONL.gz`."""
    path = PurePosixPath(name.lower())
    return PurePosixPath(path.stem).suffix if path.suffix in COMPRESSED_SUFFIXES else path.suffix


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Disks, servers and decompressors raise all kinds of errors. Each becomes one line that names the file."""
    try:
        yield
    except Stop:
        raise
    except Exception as error:
        cause = "not found" if isinstance(error, FileNotFoundError) else reason(error)
        raise UserError(f"cannot read {name}: {cause}; check that it is there and whole") from error


@dataclass(frozen=True)
class File:
    url: str  # or a local path
    size: int | None = None
    version: str = ""  # changes when the content does
    only: str = "*"  # of a tar archive, the members to read...
    without: str = ""  # ...and those to pass over

    @staticmethod
    def at(path: str | Path) -> "File":
        with reading(str(path)):
            status = Path(path).stat()
        return File(str(path), status.st_size, f"{status.st_mtime_ns} {status.st_ctime_ns}")

    @staticmethod
    def remote(url: str, info: dict[str, Any]) -> "File":
        keys = ("blob_id", "ETag", "etag", "md5Hash", "Last-Modified", "LastModified", "mtime", "updated", "created")
        return File(url, info.get("size"), str(next((info[key] for key in keys if info.get(key)), "")))

    @property
    def name(self) -> str:
        return PurePosixPath(self.url.partition("?")[0] if is_http(self.url) else self.url).name

    @property
    def key(self) -> list[Any]:
        """What a cache entry made from this file depends on."""
        place = self.url if is_url(self.url) else str(Path(self.url).resolve())
        return [place, self.size, self.version, self.only, self.without]

    def _open_remote(self, **options: Any) -> IO[bytes]:
        import fsspec

        filesystem, path = fsspec.url_to_fs(self.url)
        return filesystem.open(path, "rb", **options)

    def open(self) -> IO[bytes]:
        """The raw bytes, seekable. Object stores are streamed; a web server, which may not seek, is fetched once."""
        return self._open_remote() if is_url(self.url) and not is_http(self.url) else self.local().open("rb")

    def local(self) -> Path:
        """The file's path, after a download if it is remote. Neighbours stay neighbours."""
        if not is_url(self.url):
            return Path(self.url)
        folder = cache_dir("downloads", digest(self.url.partition("?")[0].rpartition("/")[0])[:16])
        query = self.url.partition("?")[2]
        path = folder / (f"{digest(query)[:8]}-" * bool(query) + (self.name or "index"))
        receipt, wanted = path.with_name(f".{path.name}.json"), {"size": self.size, "version": self.version}
        with lock(folder / ".lock", wait=True):  # type: ignore[union-attr]
            if not (path.exists() and receipt.exists() and read_json(receipt) == wanted):
                say(f"downloading {self.url}" + (f" ({self.size / 1e6:,.1f} MB)" if self.size else ""))
                for draft in folder.glob(".*.tmp"):
                    draft.unlink()
                with replacing(path) as copy, reading(self.url):
                    with self._open_remote(**({"block_size": 0} if is_http(self.url) else {})) as source:
                        shutil.copyfileobj(source, copy, 1 << 24)
                    if self.size not in (None, copy.tell()):
                        raise EOFError(f"{copy.tell():,} of {self.size:,} bytes arrived")
                write_json(receipt, wanted)
        return path

    def head(self) -> bytes:
        with reading(self.url), self.open() as raw:
            head = raw.read(4096)
        if head.startswith(b"version https://git-lfs"):
            raise UserError(f"{self.url} is a Git LFS pointer, and its data was never downloaded; run `git lfs pull`")
        return head


def compression(head: bytes) -> str | None:
    return next((codec for magic, codec in COMPRESSIONS.items() if head.startswith(magic)), None)


def decompressed(raw: IO[bytes]) -> IO[bytes]:
    """Through gzip or zstd, if the content is that. Arrow reads every frame and notices a cut-off end."""
    codec = compression(raw.read(4))
    raw.seek(0)
    if not codec:
        return raw
    import pyarrow

    return pyarrow.CompressedInputStream(pyarrow.PythonFile(raw, "r"), codec)


def decode(stream: IO[bytes], name: str, encoding: str | None, head: bytes = b"") -> Iterator[str]:
    """The text in chunks, with `\\n` for every kind of line end and no byte-order mark. `head` was read already."""
    data = head + stream.read(CHUNK)
    mark = next((mark for mark in MARKS if data.startswith(mark)), b"")
    encoding = MARKS.get(mark) or encoding or "utf-8"
    try:
        "".encode(encoding), b"a".decode(encoding, "ignore")
    except LookupError:
        raise UserError(f"--encoding {encoding} is unknown; try utf-8, utf-16-le, cp1252 or cp1251") from None
    decoder, newlines = codecs.getincrementaldecoder(encoding)(), io.IncrementalNewlineDecoder(None, translate=True)
    offset, data = len(mark), data[len(mark) :]
    while True:
        try:
            text = newlines.decode(decoder.decode(data, final=not data), final=not data)
        except UnicodeError as error:
            at = offset + len(data) - len(getattr(error, "object", data)) + getattr(error, "start", 0)
            raise UserError(
                f"{name} is not {encoding} text: the byte at offset {at} is invalid; name its --encoding (such as "
                "cp1252 or cp1251) or save it as UTF-8"
            ) from None
        if offset == len(mark) and text[:4096].count("\0") * 20 > len(text[:4096]):
            raise UserError(f"{name} is binary, or UTF-16 with no byte-order mark; for that, pass --encoding utf-16-le")
        if text:
            yield text
        if not data:
            return
        offset, data = offset + len(data), stream.read(CHUNK)
