"""The files that list recordings and their transcripts: which a path means, and their rows.

Parquet with embedded audio, NeMo manifests, Common Voice TSV, LibriSpeech trees, and metadata.csv or metadata.jsonl.
"""

import itertools
import math
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from common.console import UserError, say
from data import records, sources
from data.files import COMPRESSED_SUFFIXES, File, decode, is_url, reading, suffix
from data.records import PlainText, field, find_column, missing_column

AUDIO_COLUMNS = ("audio", "audio_filepath", "file_name", "path", "audio_path", "wav_filename", "filename", "file")
TEXT_COLUMNS = ("text", "sentence", "transcription", "transcript", "normalized_text")
SPEAKER_COLUMNS = ("speaker", "speaker_id", "client_id")
MAX_CELL_CHARS = 100_000  # of a transcript, a path or a speaker
LISTING_SUFFIXES = (".parquet", *records.JSON_SUFFIXES, *records.CSV_SUFFIXES)
CHAPTER = ".trans.txt"
ENDINGS = (CHAPTER, *LISTING_SUFFIXES, *COMPRESSED_SUFFIXES)
DURATIONS = "clip_durations.tsv"
NOT_LISTINGS = re.compile(rf"{DURATIONS}|reported\.tsv|(un)?validated_sentences\.tsv|{sources.METADATA.pattern}")
SPLITS = {"train": "train", "test": "test", "other": "other", "validated": "validated", "invalidated": "invalidated"}
SPLITS |= dict.fromkeys(("dev", "val", "valid", "validation"), "validation")
PIPED_ROW = re.compile(r'"?[\w./-]*\d[\w.]*"? *\|')
QUOTED_CELL = re.compile(r'"((?:[^"]|"")*+)"')


@dataclass(frozen=True)
class Columns:
    """What the user says about the listings; None for the usual names."""

    audio: str | None = None
    text: str | None = None
    speaker: str | None = None
    encoding: str | None = None
    needs_text: bool = True

    @property
    def wanted(self) -> tuple[Sequence[str], ...]:
        pairs = ((self.audio, AUDIO_COLUMNS), (self.text, TEXT_COLUMNS), (self.speaker, SPEAKER_COLUMNS))
        return tuple((typed,) if typed else usual for typed, usual in pairs)


class Row(NamedTuple):
    place: str  # in the listing
    path: str  # or a URL; for embedded audio only a name; empty if the cell is
    text: str = ""
    speaker: str = ""
    seconds: float | None = None
    offset: float | None = None
    content: bytes | None = None


def is_chapter(file: File) -> bool:
    return file.name.lower().endswith(CHAPTER)


def may_list(name: str) -> bool:
    name = name.lower()
    return (name.endswith(CHAPTER) or suffix(name) in LISTING_SUFFIXES) and not NOT_LISTINGS.fullmatch(name)


def _only_listings(files: list[File], columns: Columns, refused: list[UserError]) -> list[File]:
    """Without the tables that name no audio."""
    kept = []
    for file in files:
        try:
            if not is_chapter(file) and suffix(file.name) != ".parquet":
                next(rows(file, columns), None)
            kept.append(file)
        except UserError as error:
            if "--audio_column" not in str(error):
                raise
            refused.append(error)
    return kept


def _walk(root: Path, columns: Columns, refused: list[UserError]) -> list[File]:
    """Never below a folder that has a listing: its clips may be a million files."""
    found, seen = [], set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        real = os.path.realpath(folder)
        is_run = folder != str(root) and os.path.exists(f"{folder}/source/common/run.py")
        if real in seen or is_run:
            subfolders.clear()
            continue
        seen.add(real)
        names = [n for n in names if n.lower().endswith(ENDINGS)]  # quick, first
        files = [File.at(Path(folder, n)) for n in sorted(names) if may_list(n) and not sources.hidden(n)]
        found += (here := _only_listings(files, columns, refused))
        subfolders[:] = [] if here else sorted(name for name in subfolders if not sources.hidden(name))
    return found


def _check_one_split(name: str, files: list[File]) -> None:
    folders = zip(*(file.url.split("/")[:-1] for file in files), strict=False)
    shared = sum(1 for _ in itertools.takewhile(lambda names: len(set(names)) == 1, folders))
    splits: dict[str, str] = {}
    for file in files:
        parts = file.url.split("/")[shared:]
        for depth, part in enumerate(parts):
            if word := next((word for word in re.findall(r"[a-z]+", part.lower()) if word in SPLITS), None):
                splits.setdefault(SPLITS[word], "/".join(parts[: depth + 1]))
                break
    if len(splits) > 1:
        raise UserError(
            f"{name} holds several splits ({', '.join(sorted(splits.values()))}); name one for --data and one for "
            "--val_data, as files, folders or globs"
        )


def find(name: str, columns: Columns) -> list[File]:
    """The listings that a file, folder, glob or URL means, in order. Empty if it has none."""
    if not name:
        raise UserError("a source of recordings has an empty name; is a shell variable unset?")
    path, refused = Path(os.path.expanduser(name)), list[UserError]()
    if is_url(name) or os.path.isfile(path):
        if isinstance(listing := sources.listing(name), File):
            return [listing]
        files = _only_listings([file for file in listing if may_list(file.name)], columns, refused)
    else:
        matches = [path] if os.path.exists(path) else sorted(map(Path, sources.matching(path)))
        if not matches:
            raise UserError(f"{name} is no file or folder; check the path")
        named = [File.at(m) for m in matches if m.is_file() and may_list(m.name) and not sources.hidden(m.name)]
        files = _only_listings(named, columns, refused)
        files += [file for match in matches if match.is_dir() for file in _walk(match, columns, refused)]
    if refused and not files and columns.needs_text:
        raise refused[0]
    for error in refused:
        say(f"data: passing over a file, as {str(error).partition('; ')[0]}", stderr=True)
    files = sorted(set(files), key=lambda file: file.url)
    _check_one_split(name, files)
    return files


def folder_of(file: File) -> str:
    return file.url.partition("?")[0].rpartition("/")[0] if is_url(file.url) else os.path.dirname(file.url)


def _locate(cell: str, folders: Sequence[str], endings: Sequence[str] = ("",)) -> str:
    """The first spelling that exists: as typed, with Windows' separators turned, or in another Unicode form."""
    if not cell or is_url(cell):
        return cell
    if is_url(folders[0]):
        return f"{folders[0]}/{cell.removeprefix('./')}{endings[0]}"

    def spellings() -> Iterator[str]:
        yield cell
        turned = cell.replace("\\", "/")
        yield from (unicodedata.normalize(form, turned) for form in ("NFC", "NFD"))
        yield from [os.path.expanduser(cell)] if cell.startswith("~/") and "\0" not in cell else []

    paths = (os.path.join(folder, name + end) for name in spellings() for folder in folders for end in endings)
    return next(filter(os.path.exists, paths), os.path.join(folders[0], cell + endings[0]))


def _cell(value: Any, place: str, what: str) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if not isinstance(value, str | int | float):
        raise UserError(f"{place} has a {type(value).__name__} as its {what}; it must be text")
    if len(text := str(value).strip()) > MAX_CELL_CHARS:
        raise UserError(f"{place} has a {what} of over {MAX_CELL_CHARS:,} characters; close its quote or split it")
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise UserError(f"{place} has half a surrogate pair in its {what}; mend it")
    return text


def _seconds(value: Any) -> float | None:
    """Also with a decimal comma. None for anything else."""
    try:
        number = float(value.replace(",", ".") if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if 0 <= number < 1e9 else None


def _lines(file: File, encoding: str | None) -> Iterator[tuple[str, str]]:
    with reading(file.url), file.open() as raw:
        for number, line in enumerate(records.lines(decode(raw, file.url, encoding), file.url), 1):
            if line.strip():
                yield f"{file.url}, line {number}", line.strip()


def _chapter_rows(file: File, columns: Columns) -> Iterator[Row]:
    for place, line in _lines(file, columns.encoding):
        name, *text = (_cell(cell, place, "line") for cell in line.split(maxsplit=1))
        yield Row(place, _locate(name, [folder_of(file)], (".flac", ".wav")), "".join(text), name.partition("-")[0])


def _unquoted(cell: str, all_are: bool = False) -> str:
    """In a table without quoting, a spreadsheet quotes the cells that hold quotes all the same."""
    match = QUOTED_CELL.fullmatch(cell) if all_are or '""' in cell else None
    return match[1].replace('""', '"') if match else cell


def _piped_rows(file: File, columns: Columns) -> Iterator[Row]:
    """LJSpeech's own metadata.csv: `id|text|text with numbers spelt out`, with no header and no quoting."""
    folders = [os.path.join(folder_of(file), "wavs"), folder_of(file)]
    for place, line in _lines(file, columns.encoding):
        name, *texts = (_cell(cell, place, "cell") for cell in line.rstrip("| ").split("|"))
        if len(texts) > 2:
            raise UserError(f"{place} has {len(texts) + 1} cells, not `id|text|spelt-out text`; add a header line")
        if "|" not in line or line.startswith(("#", "sep=")):
            say(f"data: passing over {place}, which is no row", stderr=True)
        elif name or texts:
            text = _unquoted(texts[-1], name.startswith('"')) if texts else ""
            yield Row(place, _locate(name.strip('"'), folders, (".wav", ".flac", "")), text)


def _is_piped(file: File, columns: Columns) -> bool:
    if not file.name.lower().endswith(".csv"):
        return False
    top = [line for _, line in itertools.islice(_lines(file, columns.encoding), records.MAX_TITLE_ROWS)]
    has_header = any(find_column(re.split(r'["|,;\t]', line[:4096]), columns.wanted[0]) for line in top)
    return not has_header and 2 * sum(bool(PIPED_ROW.match(line[:300])) for line in top) >= max(1, len(top))


def durations_file(file: File) -> File | None:
    """Common Voice keeps them apart."""
    path = os.path.join(folder_of(file), DURATIONS)
    return File.at(path) if suffix(file.name) == ".tsv" and os.path.isfile(path) else None


def _choose(names: Sequence[str], place: str, columns: Columns) -> list[str | None]:
    """The audio, text and speaker columns among `names`."""
    chosen = [find_column(names, wanted) for wanted in columns.wanted]
    needed = (True, columns.needs_text, bool(columns.speaker))
    for column, wanted, must, what in zip(chosen, columns.wanted, needed, ("audio", "text", "speaker"), strict=True):
        if must and column is None:
            raise missing_column(place, wanted, names, f"--{what}_column")
    return chosen


def _table_rows(file: File, columns: Columns) -> Iterator[Row]:
    wanted, folder, is_tsv = columns.wanted, folder_of(file), suffix(file.name) == ".tsv"
    folders = [os.path.join(folder, "clips"), folder] if is_tsv else [folder]
    durations = {}
    if table := durations_file(file):
        for _, record in records.read(table, ["clip"], columns.encoding):
            if isinstance(record, dict) and (ms := _seconds(field(record, "duration[ms]", "duration"))):
                durations[str(field(record, "clip"))] = ms / 1000
    read = list(wanted[0])
    if file.head().startswith(records.PARQUET_MAGIC):
        read = [*filter(None, _choose(records.parquet_schema(file).names, file.url, columns)), "duration", "offset"]
    layouts: dict[tuple[str, ...], list[str | None]] = {}
    # Common Voice's sentences hold unpaired quotes, which would swallow the rows after them.
    found = records.read(file, read, columns.encoding, "--audio_column", quoting=not is_tsv)
    top = list(itertools.islice(found, 100))  # a JSON record may leave out what is null
    if keys := [key for _, record in top if isinstance(record, dict) for key in record]:
        _choose(list(dict.fromkeys(keys)), top[0][0], columns)
    for place, record in itertools.chain(top, found):
        if not isinstance(record, dict):
            what = "plain text" if isinstance(record, PlainText) else "no JSON object"
            raise UserError(f'{place} is {what}; a row looks like {{"audio_filepath": "a.wav", "text": "hello"}}')
        if (names := tuple(record)) not in layouts:
            layouts[names] = [find_column(names, choices) for choices in (*wanted, ["duration"], ["offset"])]
        audio, text, speaker, seconds, offset = (record.get(name) for name in layouts[names])
        content = audio if isinstance(audio, bytes) else None
        if isinstance(audio, dict) and audio.keys() & {"bytes", "path"}:
            content, audio = audio.get("bytes"), audio.get("path")
            if not isinstance(content, bytes | None):
                raise UserError(f"{place} has audio bytes that are not binary; give the audio's path")
        path = "" if isinstance(audio, bytes) else _cell(audio, place, "audio")
        text, start = _cell(text, place, "transcript"), _seconds(offset)
        if is_tsv:
            path, text = path.strip('"'), _unquoted(text)
        if _cell(offset, place, "offset") and (
            start is None or (_seconds(seconds) is None and _cell(seconds, place, "duration"))
        ):
            raise UserError(f"{place} has the offset {offset!r:.40} and duration {seconds!r:.40}; give them in seconds")
        length = _seconds(seconds) or durations.get(path)
        path = _locate(path, folders) if content is None else f"{place} ({path})" if path else place
        yield Row(place, path, text, _cell(speaker, place, "speaker"), length, start, content)


def rows(file: File, columns: Columns) -> Iterator[Row]:
    if is_chapter(file):
        return _chapter_rows(file, columns)
    return _piped_rows(file, columns) if _is_piped(file, columns) else _table_rows(file, columns)
