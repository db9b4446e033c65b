import csv
import gzip
import io
import json
import random
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading import all_ids, as_bytes, load

from common.console import UserError
from data import documents, files, records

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
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_give_the_same_tokens(tmp_path, name):
    (path := tmp_path / "мої дані [1]" / name).parent.mkdir()
    path.write_bytes(SAVED[name])
    assert all_ids(path) == all_ids(path.parent) == as_bytes(*DOCS)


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
        ("a.json", json.dumps(records_with_numbers), docs),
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
    "no_mark.txt": ("plain words".encode("utf-16-le"), "--encoding utf-16-le"),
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
    "commas.csv": (b"text\nfine\nnot, quoted\n", "line 3 has 2 cells"),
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


def test_a_record_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_CHARS", 300_000)
    (tmp_path / "a.jsonl").write_text(jsonl(["x" * 2_000_000]))
    with pytest.raises(UserError, match="over 300,000 characters"):
        load(tmp_path)


def test_another_column_and_the_count_of_blank_records(tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text(jsonl([DOCS[0], None, ""], key="body"))
    assert all_ids(tmp_path, text_column="body") == as_bytes(DOCS[0])
    assert "passed over 2 record(s) or file(s) without text, the first at" in capsys.readouterr().out


def test_text_is_tokenized_once_and_again_when_it_changes(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("first " * 9)
    first = all_ids(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(documents, "pieces", None)
        assert all_ids(tmp_path) == first
    (tmp_path / "a.txt").write_text("other " * 9)
    assert all_ids(tmp_path) == as_bytes("other " * 9)
