"""From what a user types after `--data` to sorted lists of training and validation files."""

import glob
import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path, PurePosixPath

from common.console import UserError, reason, say, warn
from common.files import cache_dir, digest, read_json, write_json
from data import named
from data.files import File, is_http, is_url, reading, suffix
from data.records import CSV_SUFFIXES, JSON_SUFFIXES, PROSE_SUFFIXES

SHARD_SUFFIXES = (".bin", ".npy")
RECORD_SUFFIXES = (".parquet", *JSON_SUFFIXES, *CSV_SUFFIXES)
TEXT_SUFFIXES = (*RECORD_SUFFIXES, *PROSE_SUFFIXES, ".tar", ".tgz")
MANIFEST = "shards.json"
COMPANIONS = ("meta.pkl", MANIFEST, "tokenizer_info.json", "tokenizer.json", "tokenizer.model")  # of token shards
METADATA = re.compile(r"(dataset_(infos?|dict)|state|config|tokenizer_config|special_tokens_map)\.json")
NOTES = re.compile(r"(readme|licen[cs]e|source|notice|citation|copying|changelog)s?(\.\w+)?", re.IGNORECASE)
SPLITS = {"val": {"val", "valid", "validation"}, "train": {"train"}, "test": {"test"}}


@dataclass
class Source:
    train: list[File] = field(default_factory=list)
    val: list[File] = field(default_factory=list)
    corpus: named.Named | None = None


def hidden(relative: str) -> bool:
    """What systems and editors leave in a folder."""
    parts = PurePosixPath(relative).parts
    litter = relative.endswith((".tmp", "~")) or parts[-1].lower() in ("thumbs.db", "desktop.ini")
    return litter or any(part.startswith((".", "~$", "__MACOSX", "__pycache__")) for part in parts)


def _is_output(folder: Path) -> bool:
    """A run or prepared shards, which are read only when they are named themselves."""
    return any(os.path.exists(folder / name) for name in (MANIFEST, "source/common/run.py"))


def matching(pattern: Path) -> list[str]:
    """A glob's matches. The folders at its start that exist are taken as they are, even one named `texts [old]`."""
    root = next((parent for parent in pattern.parents if os.path.isdir(parent)), Path())
    return glob.glob(str(Path(glob.escape(str(root)), pattern.relative_to(root))), recursive=True)


def _list_local(name: str) -> list[File] | File:
    """One file that was named outright, or the files that a folder or glob holds."""
    path = Path(os.path.expanduser(name))
    if path.suffix == ".idx" or (not path.exists() and Path(f"{path}.bin").is_file()):  # Megatron's prefix
        path = path.with_suffix(".bin") if path.suffix == ".idx" else Path(f"{path}.bin")
    if path.exists() and not path.is_dir():
        if not path.is_file():
            raise UserError(f"{name} is a pipe or a device, and data is read more than once; save it to a file")
        return File.at(path)
    matches = [path] if path.exists() else [Path(match) for match in matching(path)]
    found, visited = [match for match in matches if not match.is_dir()], set()

    def refuse(error: OSError) -> None:
        raise UserError(f"cannot read {error.filename}: {reason(error)}")

    for root in (match for match in matches if match.is_dir()):
        for folder, subfolders, files in os.walk(root, onerror=refuse, followlinks=True):
            again = os.path.realpath(folder) in visited  # through a link
            visited.add(os.path.realpath(folder))
            subfolders[:] = (
                [] if again else sorted(s for s in subfolders if not (hidden(s) or _is_output(Path(folder, s))))
            )
            found += [] if again else [Path(folder, file) for file in files]
    if not matches:
        raise UserError(f"{name} is no file, folder or corpus name ({', '.join(named.CORPORA)}); check the path")
    return [File.at(file) for file in set(found) if not hidden(file.name) and (file.is_file() or not file.exists())]


def _list_remote(url: str) -> list[File] | File:
    """The listing is remembered, so that a run whose data is cached can start with the server out of reach."""
    import fsspec

    memo = cache_dir("listings") / f"{digest(url)}.json"
    try:
        filesystem, path = fsspec.url_to_fs(url)
        if is_http(url):
            single, files = True, [File.remote(url, filesystem.info(path))]
        elif single := not glob.has_magic(path) and (info := filesystem.info(path))["type"] == "file":
            files = [File.remote(url, info)]
        else:
            infos = (filesystem.glob if glob.has_magic(path) else filesystem.find)(path, detail=True)
            root = re.split(r"[*?[]", path)[0].rpartition("/")[0]
            files = [
                File.remote(filesystem.unstrip_protocol(name), info)
                for name, info in infos.items()
                if info["type"] == "file" and not hidden(name.removeprefix(root))
            ]
    except Exception as error:  # each store has its own kinds
        cause = reason(error.__cause__ or error)
        if not memo.exists():
            raise UserError(f"cannot read {url}: {cause}; check the address, the network and your login") from error
        warn(f"cannot reach {url} ({cause}); going by its last listing")
        stored = read_json(memo)
        single, files = stored["single"], [File(**entry | {"url": entry["url"] or url}) for entry in stored["files"]]
    else:  # a typed URL may hold a key
        entries = [asdict(file) | ({"url": ""} if single else {}) for file in files]
        write_json(memo, {"single": single, "files": entries})
    return files[0] if single else files


def listing(name: str) -> list[File] | File:
    """The one file that a path or URL names, or all that a folder or glob holds but the hidden ones, in no order."""
    with reading(name):
        return _list_remote(name) if is_url(name) else _list_local(name)


def mention(files: list[File]) -> str:
    return ", ".join(file.name for file in files[:3]) + (f" and {len(files) - 3:,} more" if len(files) > 3 else "")


def _without_strays(name: str, files: list[File], is_pattern: bool, prefer: Sequence[str]) -> list[File]:
    """The kinds in `prefer` win, as shards do over their text, and a README among other kinds of file is not data."""
    listed = [file for file in files if file.name not in COMPANIONS and suffix(file.name) != ".idx"]
    files = [file for file in listed if not METADATA.fullmatch(file.name)]
    kept = [file for file in files if suffix(file.name) in prefer]
    kept = kept or [file for file in files if suffix(file.name) in SHARD_SUFFIXES]
    if not kept:
        kinds = {suffix(file.name) for file in files if not NOTES.fullmatch(file.name)}
        kept = [file for file in files if suffix(file.name) in kinds or not kinds]
        if not is_pattern:  # a glob chooses the kinds itself
            kept = [file for file in kept if suffix(file.name) in TEXT_SUFFIXES] or [
                f for f in kept if not suffix(f.name)
            ]
    if strays := sorted(set(listed) - set(kept), key=lambda file: file.url):
        say(f"data: in {name}, passing over {mention(strays)} (name a file to have it read)")
    if not kept:
        raise UserError(f"{name} holds no data files; they end in {', '.join(SHARD_SUFFIXES + TEXT_SUFFIXES)}")
    return kept


def _split(name: str, files: list[File]) -> Source:
    """By the words in the files' names, or else in the names of the folders in which they differ."""
    folders = zip(*(file.url.split("/")[:-1] for file in files), strict=False)
    shared = sum(1 for _ in itertools.takewhile(lambda names: len(set(names)) == 1, folders))

    def role(file: File) -> str | None:
        for part in reversed(file.url.split("/")[shared:]):
            words = set(re.findall(r"[^\W\d_]+", part.lower()))
            if found := next((split for split, names in SPLITS.items() if words & names), None):
                return found
        return None

    roles = {file: role(file) for file in files}
    val, test = ([file for file in files if roles[file] == split] for split in ("val", "test"))
    if "train" not in roles.values():
        test = []  # the word is then part of a title
    elif val and test:
        say(f"data: in {name}, passing over the test split, {mention(test)}")
    if len(files) > 1 and all(re.fullmatch(r"shard_\d{5}\.parquet", file.name) for file in files):
        val = files[-1:]  # nanochat
    held_out = {*val, *test}
    train = [file for file in files if file not in held_out]
    return Source(train, val or test) if train else Source(files)


def find(name: str, prefer: Sequence[str] = ()) -> Source:
    """A file, a folder, a glob, a URL, a corpus name or a Hugging Face data set's. What is on disk comes first."""
    path, corpus = Path(os.path.expanduser(name)), None
    if not name:
        raise UserError("--data or --val_data has an empty name; is a shell variable unset?")
    if name.startswith("file://"):
        name = name.removeprefix("file://")
    elif not is_url(name) and not os.path.exists(path):
        if corpus := named.lookup(name):
            name = corpus.url
        elif re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not os.path.exists(path.parent):
            name = name if suffix(name) in SHARD_SUFFIXES + TEXT_SUFFIXES else named.HUB + name
    found = listing(name)
    if isinstance(found, File):
        if found.size == 0:
            raise UserError(f"{found.url} is empty; name a file that holds text or tokens")
        if corpus and (member := corpus.held_out_member):
            return Source([replace(found, without=member)], [replace(found, only=member)], corpus)
        return Source([found], [], corpus)
    is_pattern = glob.has_magic(name) and not os.path.exists(path)
    files = _without_strays(name, sorted(found, key=lambda file: file.url), is_pattern, prefer)
    return replace(_split(name, files), corpus=corpus)


def find_all(names: Sequence[str], prefer: Sequence[str] = ()) -> list[Source]:
    """Files that are named one by one, as a shell's glob does it, are split as that glob would be.

    Of a folder that has files with a suffix in `prefer`, only those are taken.
    """
    if any(suffix(name) in SHARD_SUFFIXES for name in names):
        names = [name for name in names if Path(name).name not in COMPANIONS]
    found: list[Source] = []
    seen: set[str] = set()
    for source in (find(name, prefer) for name in names):  # a file counts once, however often it is named
        source.train, source.val = (
            [f for f in files if str(f.key) not in seen] for files in (source.train, source.val)
        )
        seen.update(str(file.key) for file in source.train + source.val)
        found += [source] if source.train or source.val else []
    if len(found) > 1 and all(len(source.train) == 1 and not source.val and not source.corpus for source in found):
        return [_split("the files named", [source.train[0] for source in found])]
    return found


def local_shard(file: File) -> Path:
    """A shard on this disk, with the files beside it that describe it."""
    if is_url(file.url) and "?" not in file.url:
        import fsspec

        folder = file.url.rpartition("/")[0]
        filesystem = fsspec.url_to_fs(file.url)[0]
        for name in (PurePosixPath(file.name).with_suffix(".idx").name, *COMPANIONS):
            try:
                info = filesystem.info(fsspec.url_to_fs(f"{folder}/{name}")[1])
            except Exception:  # absent, or out of reach: any earlier download of it stands
                continue
            File.remote(f"{folder}/{name}", info).local()
    return file.local()
