import bz2
import csv
import gzip
import io
import json
import lzma
import random
import tarfile
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading import all_ids, as_bytes, ids_of, llmc, load

from common.console import UserError
from data import corpus, documents, files, records, stream, writer
from data.flags import TextFlags

DOCS = ['Їжак said, "hi"; then\nleft.', "one\u2028line, with <|endoftext|> and 🙂", "a third, longer document\t!"]


def jsonl(docs=DOCS, key="text", **options):
    return "".join(json.dumps({"id": i, key: text}, **options) + "\n" for i, text in enumerate(docs))


def table(docs=DOCS, header=("id", "text"), **options):
    out = io.StringIO()
    csv.writer(out, lineterminator="\n", **options).writerows([header, *enumerate(docs)])
    return out.getvalue()


def parquet(column):
    out = io.BytesIO()
    pq.write_table(pa.table({"id": range(len(column)), "Text": column}), out, row_group_size=2)
    return out.getvalue()


def tar(content):
    out, member = io.BytesIO(), tarfile.TarInfo("inner/data.jsonl")
    member.size = len(content)
    with tarfile.open(fileobj=out, mode="w:gz") as archive:
        archive.addfile(member, io.BytesIO(content))
    return out.getvalue()


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


SAVED = {
    "a.jsonl": jsonl().encode(),
    "raw.jsonl": jsonl(ensure_ascii=False).encode(),
    "lines_named_as_text.txt": jsonl().encode(),
    "no_suffix": jsonl().encode(),
    "windows.jsonl": jsonl(ensure_ascii=False).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "utf16.jsonl": jsonl(ensure_ascii=False).encode("utf-16"),
    "case.JSONL": jsonl(key=" TEXT").encode(),
    "nulls.jsonl": jsonl([None, *DOCS, " "]).encode(),
    "indented.json": jsonl(indent=2).encode(),
    "array.json": json.dumps([{"text": text} for text in DOCS], indent=1).encode(),
    "strings.json": json.dumps(DOCS).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": [{"text": text} for text in DOCS]}).encode(),
    "members.jsonl.gz": gzip.compress(jsonl(DOCS[:1]).encode()) + gzip.compress(jsonl(DOCS[1:]).encode()),
    "frames.jsonl.zst": zstd(jsonl(DOCS[:1]).encode()) + zstd(jsonl(DOCS[1:]).encode()),
    "a.tar.gz": tar(jsonl().encode()),
    "a.csv": table().encode(),
    "table_named_as_text.txt": table().encode(),
    "excel.csv": ("sep=;\n" + table(delimiter=";") + ";\n;\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "title.csv": ("My texts, 2024\n\n" + table(header=("ID", "Text "))).encode(),
    "spaced.csv": table(delimiter="@", quoting=csv.QUOTE_ALL).replace("@", ", ").encode(),
    "unicode.tsv": table(delimiter="\t").encode("utf-16"),
    "a.csv.gz": gzip.compress(table().encode()),
    "a.parquet": parquet([*DOCS, None]),
    "binary.parquet": parquet([text.encode() for text in DOCS]),
    "parquet_named_as.json": parquet(DOCS),
    "parts.jsonl.bz2": bz2.compress(jsonl(DOCS[:1]).encode()) + bz2.compress(jsonl(DOCS[1:]).encode()),
    "a.csv.xz": lzma.compress(table().encode()),
    "no_mark.jsonl": jsonl(ensure_ascii=False).encode("utf-16-le"),
    "no_mark.csv": table().encode("utf-16-be"),
    "nan.jsonl": jsonl([float("nan"), *DOCS]).encode(),
    "nulls_left_out.jsonl": ('{"id": 9}\n{}\nnull\n' + jsonl()).encode(),
    "wrapped_with_nulls.json": json.dumps({"data": [{"id": 9}, None, *({"text": text} for text in DOCS)]}).encode(),
    "pandas.json": json.dumps({"id": dict.fromkeys("012"), "text": dict(zip("012", DOCS, strict=True))}).encode(),
    "fenced.jsonl": f"```json\n{jsonl()}```".encode(),
    "comments.json": ('// "mine\n# too\n' + jsonl(indent=1).replace('"\n}', '", // last\n},')).encode(),
    "fenced.csv": f"```csv\n{table(header=('id', 'text'))}```\n".encode(),
    "details.csv": ("# Exported,2024,by me\n" + table()).encode(),
    "title_with_comma.csv": ("My texts, 2024\n" + table()).encode(),
    "title_is_the_name.csv": ("Text\n" + table()).encode(),
    "joined.csv": table(DOCS[:1]).encode("utf-8-sig") + table(DOCS[1:]).encode("utf-8-sig"),
    "index_and_tabs.csv": table(header=("", "text"), delimiter="\t").encode(),
    "excel_unicode.txt": table(header=("Review ID", "Text"), delimiter="\t").encode("utf-16"),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_give_the_same_tokens(tmp_path, name):
    (path := tmp_path / "мої дані [1]" / name).parent.mkdir()
    path.write_bytes(SAVED[name])
    assert all_ids(path) == all_ids(path.parent) == all_ids(path.parent / "*") == as_bytes(*DOCS)
    (entry,) = corpus.find_inputs(TextFlags(data=path))[0]
    assert [piece.text for *_, document in stream.read(entry) for piece in document] == DOCS


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", '# by me\ntext\nfine\nnot, quoted\n"quoted, ""too"""\n', ["fine", "not, quoted", 'quoted, "too"']),
        ("a.tsv", 'id\ttext\n1\t"Stop," he said\n2\t"Why?"\n3\t"Oh\n', ['"Stop," he said', '"Why?"', '"Oh']),
        ("a.tsv", 'id\ttext\n1\t"Stop, he said"\n2\t"two\nlines"\n', ["Stop, he said", "two\nlines"]),
        ("a.jsonl", '// a\n{"text": "http://a // b,}\n# c\n```",}\n', ["http://a // b,}\n# c\n```"]),
        ("a.txt", "\tText\nof a book", ["\tText\nof a book"]),
    ],
)
def test_punctuation_in_the_text_stays_text(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    assert ids_of(load(tmp_path, val_data=tmp_path).train) == as_bytes(*expected)


def test_a_tsv_is_judged_by_its_start_even_if_that_ends_within_a_cell(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "TSV_SAMPLE_CHARS", 5)
    (tmp_path / "a.tsv").write_text(table(docs := ["a\tb" + "\nmore" * 40], delimiter="\t"))
    assert all_ids(tmp_path) == as_bytes(*docs)


def test_a_caller_may_say_that_a_tsv_has_no_quoting(tmp_path):
    (path := tmp_path / "a.tsv").write_bytes(BAD["raw.tsv"][0])
    found = [record["text"] for _, record in records.read(files.File.at(path), ["text"], quoting=False)]
    assert found == ['"Stop, he said.', "Second", 'Third."']


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("no_mark.csv", "as utf-16-be"),
        ("comments.json", "passing over the comments"),
        ("joined.csv", "repeats of the header"),
        ("details.csv", "is on line 2"),
        ("nulls_left_out.jsonl", "records without text"),
        ("a.parquet", "records without text"),
    ],
)
def test_what_is_assumed_or_passed_over_is_said_once_by_a_stream_too(tmp_path, capsys, name, said):
    (tmp_path / name).write_bytes(SAVED[name])
    (entry,) = corpus.find_inputs(TextFlags(data=tmp_path))[0]
    assert list(stream.read(entry)) == list(stream.read(entry)) and capsys.readouterr().out.count(said) == 1


@pytest.mark.parametrize("page", ["cp1251", "koi8-u", "gbk", "shift-jis"])
def test_a_code_page_does_not_garble_the_unicode_files_beside_its_own(tmp_path, capsys, page):
    late, early = "a" * 300_000 + " Глава", "Глава первая"  # past the first chunk, and in it
    for name, text, encoding in [("a", late, page), ("b", late, "utf-8"), ("c", early, page), ("d", early, "utf-16")]:
        (tmp_path / f"{name}.txt").write_text(text, encoding)
    assert all_ids(tmp_path, encoding=page) == as_bytes(late, late, early, early)
    assert "b.txt as UTF-8" in capsys.readouterr().out


@pytest.mark.parametrize("wide", ["utf-16-le", "utf-16-be", "utf-32-le"])
def test_utf16_does_not_garble_the_utf8_files_beside_its_own(tmp_path, wide):
    texts = {"日本語の文章です。上海": wide, "plain words\n": "ascii", "Глава первая!\n": "utf-8"}
    for i, (text, encoding) in enumerate(texts.items()):
        (tmp_path / f"{i}.txt").write_text(text, encoding)
    assert all_ids(tmp_path, encoding=wide) == as_bytes(*texts)


def test_one_bad_byte_does_not_turn_a_utf8_file_into_the_code_page(tmp_path):
    (tmp_path / "a.txt").write_bytes("Глава первая ".encode() * 9 + b"\xff" + "вторая".encode())
    with pytest.raises(UserError, match=r"offset 216 .* damaged"):
        all_ids(tmp_path, encoding="cp1251")


def test_utf16_without_a_mark_or_many_spaces_is_not_read_byte_by_byte(tmp_path):
    (tmp_path / "a.txt").write_text(text := "достопримечательности высокопревосходительства\n" * 9, "utf-16-le")
    assert all_ids(tmp_path) == as_bytes(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1251"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_plain_text_in_any_encoding(tmp_path, encoding, line_end):
    text = "[Глава 1]\n\ntext, and more; {so}\n" * 3
    (tmp_path / "a.txt").write_bytes(text.replace("\n", line_end).encode(encoding))
    assert all_ids(tmp_path, encoding="cp1251" if encoding == "cp1251" else None) == as_bytes(text)


@pytest.mark.parametrize("seed", range(30))
def test_random_documents_survive_any_chunking(tmp_path, monkeypatch, seed):
    draw = random.Random(seed)
    for module in (files, records):
        monkeypatch.setattr(module, "CHUNK", draw.randint(1, 40))
    monkeypatch.setattr(documents, "PIECE_CHARS", draw.randint(3, 30))
    docs = ["x" + "".join(draw.choices('ab ,;"\n\\{}[]é🙂', k=draw.randint(20, 300))) for _ in range(8)]
    records_with_numbers = [{"score": -1.5e-7, "ok": False, "text": text} for text in docs]
    name, content, expected = [
        ("a.jsonl", jsonl(docs, ensure_ascii=draw.random() < 0.5), docs),
        ("a.json", json.dumps(records_with_numbers).replace('"ok"', '// is it "fine\n"ok"'), docs),
        ("a.csv", table(docs), docs),
        ("a.txt", "".join(docs), ["".join(docs)]),
    ][seed % 4]
    (tmp_path / name).write_bytes(content.replace("\n", "\r\n").encode(draw.choice(["utf-8", "utf-16"])))
    assert all_ids(tmp_path) == as_bytes(*expected)


BAD = {
    "empty.txt": (b"", "is empty"),
    "blank.txt": (b" \n\n", "is empty"),
    "header.csv": (b"id,text\n", "is empty"),
    "latin1.txt": (b"a" * 300_000 + b"caf\xe9 ", "offset 300003 is invalid; name its --encoding"),
    "cyrillic.txt": ("1. Їжак".encode("cp1251"), "offset 3 .*cp1252 reads '1. ¯æàê', cp1251 reads '1. Їжак'"),
    "cut_letter.txt": ("Їжак".encode()[:-1], "offset 6 is invalid; it is UTF-8 up to there"),
    "binary.txt": (bytes(range(128)), "is binary"),
    "ids.txt": (b"\1\0\2\0 \0" * 50, "is binary"),
    "column.jsonl": (jsonl(key="body").encode(), "line 1 has no column 'text' .it has 'id', 'body'.*--text_column"),
    "column.csv": (table(header=("id", "body")).encode(), "no column 'text' .it has 'id', 'body'"),
    "value.csv": (b"type,content\nimage,a\ntext,b\ntext,c\n", "no column 'text' .it has 'type', 'content'"),
    "value_after_gap.csv": (b"id,type\n\n1,text\n2,text\n", "no column 'text'"),
    "raw.tsv": (b'id\ttext\n1\t"Stop, he said.\n2\tSecond\n3\tThird."\n', 'line 2 has a "'),
    "number.jsonl": (jsonl([*DOCS, 4]).encode(), "line 4: 'text' is int"),
    "broken.jsonl": ((jsonl() + "{oops}\n" + jsonl()).encode(), "line 4 starts invalid"),
    "unclosed.jsonl": ((jsonl() + '{"text": "oops\n' + jsonl()).encode(), "line 4 starts invalid"),
    "cut.jsonl": (jsonl().encode()[:-9], "line 3 starts invalid or cut-off"),
    "cut.json": (json.dumps(DOCS).encode()[:-1], "never closes"),
    "deep.json": (b"[" * 100_000, "nests too deeply"),
    "surrogate.jsonl": (b'{"text": "\\ud83d"}', "surrogate"),
    "commas.csv": (b"id,text\n1,fine\n2,not, quoted\n", "line 3 has 3 cells"),
    "title.csv": (b"Exported,today\nid,text\n1,a\n", "if line 2 is the header, remove the lines above it"),
    "far_down.json": (b'{"data": [\n{"text": "a"},\n{"text": oops}]}', r"line 1 starts invalid.*on line 3"),
    "stray_quote.json": (b'{\n"text": "We are "#1" now"\n}', "line 1 starts invalid"),
    "twice_but_for_case.csv": (b"Text,TEXT\na,b\n", "two columns"),
    "cut.jsonl.bz2": (bz2.compress(jsonl().encode())[:-5], "ended before"),
    "cut.jsonl.xz": (lzma.compress(jsonl().encode())[:-5], "ended before"),
    "quote.csv": (b'id,text\n1,"never closed\n2,next\n', "line 2 is not valid CSV"),
    "twice.csv": (b"text,text\na,b\n", "two columns"),
    "cut.jsonl.gz": (gzip.compress(jsonl().encode())[:-12], "[Tt]runcated"),
    "cut.jsonl.zst": (zstd(jsonl().encode())[:-5], "[Tt]runcated"),
    "cut.parquet": (parquet(DOCS)[:-20], "truncated"),
    "book.txt": (b"PK\x03\x04 and so on", "zip archive"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_files_are_named_with_the_cause_and_nothing_else_is_said(tmp_path, capsys, name):
    (tmp_path / name).write_bytes(BAD[name][0])
    with pytest.raises(UserError, match=f"{name}.*{BAD[name][1]}"):
        load(tmp_path / name)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("start", "filler"), [('{"text": "', "x"), ("id,text\n1,", "x"), ('id,text\n1,"', "x" * 99 + "\n")]
)
def test_a_record_past_the_limit_is_refused_without_reading_on(monkeypatch, start, filler):
    monkeypatch.setattr(records, "MAX_RECORD_CHARS", 300_000)
    endless = SimpleNamespace(read=lambda size: next(chunks))
    chunks = iter([(filler * (files.CHUNK // len(filler))).encode()] * 5)
    with pytest.raises(UserError, match="over 300,000 characters"):
        list(records._stream(endless, "a", start.encode(), ["text"], None, "", True))


def test_deep_nesting_within_the_limit_is_read(tmp_path):
    (tmp_path / "a.json").write_text(f'{{"tree": {"[" * 500}{"]" * 500}, "text": "{DOCS[2]}"}}')
    assert all_ids(tmp_path) == as_bytes(DOCS[2])


def test_a_misnamed_column_is_refused_without_reading_the_whole_file(tmp_path):
    (tmp_path / "a.jsonl").write_text(jsonl(["a"] * documents.MAX_WITHOUT_COLUMN, key="body") + "{oops")
    with pytest.raises(UserError, match="line 1 has no column 'text'"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv", "a.json.gz"])
@pytest.mark.parametrize("text", [jsonl(), jsonl(key="body"), jsonl()[:-9], table()])
def test_plain_text_keeps_the_characters_of_json_and_tables(tmp_path, name, text):
    (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    assert all_ids(tmp_path, plain_text=True) == as_bytes(text)


def test_plain_text_shares_no_cache_or_stream_with_the_records(tmp_path):
    for name in ("a.jsonl", "b.jsonl"):
        (tmp_path / name).write_text(jsonl())
    assert all_ids(tmp_path / "a.jsonl") == as_bytes(*DOCS)
    assert all_ids(tmp_path / "a.jsonl", plain_text=True) == as_bytes(jsonl())
    flags = dict(data=tmp_path / "a.jsonl", val_data=tmp_path / "b.jsonl")
    first, _ = stream.load(TextFlags(**flags), "bytes", True, 1)
    second, text = stream.load(TextFlags(**flags, plain_text=True), "bytes", True, 1)
    assert first.identity["training data (content hash)"] != second.identity["training data (content hash)"]
    assert ["".join(piece.text for piece in document) for _, _, document in text.read(0)] == [jsonl()]


@pytest.mark.parametrize("text", [jsonl(key="body"), jsonl()[:-9], '[{"text": "a"}'])
def test_json_without_usable_records_points_to_plain_text(tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(UserError, match=r"a\.txt.*--plain_text"):
        load(tmp_path)


def test_plain_text_says_where_it_cannot_act(tmp_path, capsys):
    (tmp_path / "a.parquet").write_bytes(parquet(DOCS))
    with pytest.raises(UserError, match=r"is parquet.*leave out --plain_text"):
        load(tmp_path, plain_text=True)
    with pytest.raises(UserError, match=r"--plain_text.*--text_column.*keep one"):
        load(tmp_path, plain_text=True, text_column="text")
    load(llmc(tmp_path / "a.bin", list(range(99))), plain_text=True)
    assert "--plain_text has no effect" in capsys.readouterr().err


def test_another_column_and_the_count_of_blank_records(tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text(jsonl([DOCS[0], None, ""], key="Review Body"))
    assert all_ids(tmp_path, text_column="review_body") == as_bytes(DOCS[0])
    assert "passed over 2 record(s) or file(s) without text, the first at" in capsys.readouterr().out


def test_text_is_tokenized_once_and_again_when_it_changes(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("first " * 9)
    first = all_ids(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(documents, "pieces", None)
        assert all_ids(tmp_path) == first
    (tmp_path / "a.txt").write_text("other " * 9)
    assert all_ids(tmp_path) == as_bytes("other " * 9)


@pytest.mark.parametrize("encoding", [None, "cp1251"])
def test_tokens_that_earlier_readers_cached_are_not_used(tmp_path, monkeypatch, encoding):
    (tmp_path / "a.txt").write_text(text := "Глава первая " * 9, "utf-8")
    with monkeypatch.context() as patch:
        patch.setattr(writer, "READERS", writer.READERS - 1)
        patch.setattr(records, "decode", lambda *_: iter([text.encode().decode("cp1251")]))
        assert all_ids(tmp_path, encoding=encoding) != as_bytes(text)
    assert all_ids(tmp_path, encoding=encoding) == as_bytes(text)
