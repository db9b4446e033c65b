"""One input file, local or remote: its bytes, decompressed, and its text, decoded."""

import codecs
import io
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

from common.console import Stop, UserError, reason, say, say_once
from common.files import cache_dir, digest, lock, read_json, replacing, write_json

CHUNK = 1 << 18
COMPRESSIONS = {
    rb"\x1f\x8b\x08": "gzip",
    rb"\x28\xb5\x2f\xfd": "zstd",
    rb"BZh\d1AY&SY": "bzip2",
    rb"\xfd7zXZ\0": "xz",
}
COMPRESSED_SUFFIXES = (".gz", ".zst", ".zstd", ".bz2", ".xz")
CONTROLS = re.compile(r"[\x00-\x08\x0e-\x1a]")  # rare in text, common in binary files and in UTF-16 read byte by byte
MARKS = {  # UTF-32's little-endian mark starts with UTF-16's, so it goes first
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


def remark(text: str) -> None:
    """Say how a file is read; once, however often it is opened."""
    say_once(f"data: {text}")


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
    return next((codec for magic, codec in COMPRESSIONS.items() if re.match(magic, head)), None)


def decompressed(raw: IO[bytes]) -> IO[bytes]:
    """Unpacked, if the content is compressed. Each reader takes every frame and notices a cut-off end."""
    codec = compression(raw.read(10))
    raw.seek(0)
    if not codec:
        return raw
    if codec == "bzip2":
        import bz2

        return bz2.open(raw)
    if codec == "xz":
        import lzma

        return lzma.open(raw)
    import pyarrow

    return pyarrow.CompressedInputStream(pyarrow.PythonFile(raw, "r"), codec)


def _is_binary(start: str) -> bool:
    start = start[:4096]
    return start.count("\0") * 20 > len(start) or len(CONTROLS.findall(start)) > max(16, len(start) / 20)


def _unmarked_utf16(start: bytes) -> str | None:
    """The byte order in which bytes that are no text one by one are printable words and lines."""
    for encoding in ("utf-16-le", "utf-16-be") if _is_binary(start[:4096].decode("latin-1")) else ():
        with suppress(UnicodeError):
            text = codecs.getincrementaldecoder(encoding)().decode(start[:4096])
            if (" " in text or "\n" in text) and re.sub(r"[\s\xad\u200b-\u200f]", "", text).isprintable():
                return encoding
    return None


def _is_utf8(data: bytes) -> bool:
    """With letters outside ASCII, and at most a rare damaged one. Text in a code page all but never is."""
    whole, marked = (codecs.getincrementaldecoder("utf-8")(errors).decode(data) for errors in ("ignore", "replace"))
    return len(whole) - len(whole.encode("ascii", "ignore")) > 20 * (len(marked) - len(whole))


def _is_narrow(start: bytes) -> bool:
    """Words or lines in ASCII or UTF-8. In UTF-16 and UTF-32, a space or a line end comes with a zero byte."""
    is_plain = b"\0" not in start and not CONTROLS.search(start[:4096].decode("latin-1"))
    return is_plain and (b" " in start or b"\n" in start) and (start.isascii() or _is_utf8(start))


def _undecodable(name: str, encoding: str, offset: int, data: bytes, at: int, seen_letters: bool) -> UserError:
    """Most bytes are valid in most code pages, so none is guessed. The user is shown what the usual ones would give."""
    advice = "name its --encoding, or save it as UTF-8"
    if encoding == "utf-8" and (seen_letters or not data[:at].isascii()):
        advice = "it is UTF-8 up to there, so it is damaged, cut off or joined from two encodings: mend that place"
    elif encoding == "utf-8":
        near = data[max(0, at - 12) : at + 20]
        readings = (f"{page} reads {near.decode(page, 'replace')!r}" for page in ("cp1252", "cp1251"))
        advice = f"name its --encoding ({', '.join(readings)}), or save it as UTF-8"
    return UserError(f"{name} is not {encoding} text: the byte at offset {offset} is invalid; {advice}")


def decode(stream: IO[bytes], name: str, encoding: str | None, head: bytes = b"") -> Iterator[str]:
    """The text in chunks, with `\\n` for every kind of line end and no byte-order mark. `head` was read already.

    A file that is plainly Unicode is read as that whatever `encoding` says, as one folder may hold both kinds.
    """
    try:
        "".encode(encoding or "utf-8"), b"a".decode(encoding or "utf-8", "ignore")
    except (LookupError, ValueError):
        raise UserError(f"--encoding {encoding} is unknown; try utf-8, utf-16-le, cp1252 or cp1251") from None
    data, encoding = head + stream.read(CHUNK), codecs.lookup(encoding or "utf-8").name.removesuffix("-sig")
    if mark := next((mark for mark in MARKS if data.startswith(mark)), b""):
        encoding = MARKS[mark]
    elif (found := _unmarked_utf16(data)) and found != encoding:
        remark(f"reading {name} as {found}, which it is though it has no byte-order mark")
        encoding = found
    elif encoding.startswith(("utf-16", "utf-32")) and _is_narrow(data):
        remark(f"reading {name} as UTF-8, which it is, and not as --encoding {encoding}")
        encoding = "utf-8"
    decoder, newlines = codecs.getincrementaldecoder(encoding)(), io.IncrementalNewlineDecoder(None, translate=True)
    offset, data, all_ascii = len(mark), data[len(mark) :], True
    while True:
        if all_ascii and not data.isascii() and not encoding.startswith("utf"):
            data += stream.read(CHUNK)  # a letter at the very end of a chunk would be too little to go by
            if _is_utf8(data):
                remark(f"reading {name} as UTF-8, which it is, and not as --encoding {encoding}")
                encoding, decoder = "utf-8", codecs.getincrementaldecoder("utf-8")()
        try:
            text = newlines.decode(decoder.decode(data, final=not data), final=not data)
        except UnicodeError as error:
            held, at = getattr(error, "object", data), getattr(error, "start", 0)
            raise _undecodable(name, encoding, offset + len(data) - len(held) + at, held, at, not all_ascii) from None
        if offset == len(mark) and _is_binary(text):
            raise UserError(f"{name} is binary, or is not {encoding}; name a text file, or its --encoding")
        if text:
            yield text
        if not data:
            return
        offset, data, all_ascii = offset + len(data), stream.read(CHUNK), all_ascii and text.isascii()
