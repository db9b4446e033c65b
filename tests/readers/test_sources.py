"""Folders, splits, URLs, and Hugging Face data sets from a stand-in server on loopback."""

import hashlib
import io
import json
import re
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading import all_ids, as_bytes, ids_of, llmc, load, megatron

from common.console import UserError
from data import named, sources
from support import hub_model, launch, prose, refusal


def tree(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"this is {name}")


def names_in(source):
    return [file.name for file in source.train], [file.name for file in source.val]


@pytest.mark.parametrize(
    ("present", "train", "val"),
    [
        ("b.txt a.md sub/c.TXT .DS_Store .git/x.txt __MACOSX/._a.txt a.txt~ photo.jpg", "a.md b.txt c.TXT", ""),
        ("a.txt README.md LICENSE", "a.txt", ""),
        ("guide.md README.md", "README.md guide.md", ""),
        ("x_train_1.bin x_val_0.bin x_train_2.bin input.txt", "x_train_1.bin x_train_2.bin", "x_val_0.bin"),
        ("train-0.parquet validation-0.parquet test-0.parquet", "train-0.parquet", "validation-0.parquet"),
        ("train.csv test.csv", "train.csv", "test.csv"),
        ("train/a.txt val/b.txt", "a.txt", "b.txt"),
        ("valley.txt the_test.txt", "the_test.txt valley.txt", ""),
        (
            "shard_00000.parquet shard_00001.parquet shard_00002.parquet.tmp",
            "shard_00000.parquet",
            "shard_00001.parquet",
        ),
    ],
)
def test_what_a_folder_holds(tmp_path, present, train, val):
    tree(tmp_path / "val", *present.split())  # the name of a folder that all files share says nothing
    assert names_in(sources.find(str(tmp_path / "val"))) == (train.split(), val.split())


def test_strays_are_named_and_link_loops_end(tmp_path, capsys):
    tree(tmp_path, "a.txt", "notes.docx", "state.json")
    (tmp_path / "again").symlink_to(tmp_path)
    assert (
        names_in(sources.find(str(tmp_path))) == (["a.txt"], []) and "notes.docx, state.json" in capsys.readouterr().out
    )


def test_validation_does_not_leak_through_a_glob_ours_or_the_shells(tmp_path):
    paths = [llmc(tmp_path / "web_train_1.bin", [1] * 50), llmc(tmp_path / "web_val_0.bin", [2] * 50)]
    for loaded in (load(tmp_path / "*.bin"), load(paths), load(tmp_path, val_data=paths[1])):
        assert (ids_of(loaded.train), ids_of(loaded.val)) == ([1] * 50, [2] * 50)


def test_val_data_inside_the_training_folder_is_held_out(tmp_path):
    tree(tmp_path, "a.txt", "b.txt")
    assert ids_of(load(tmp_path, val_data=tmp_path / "b.txt").train) == as_bytes("this is a.txt")


def test_the_last_tenth_is_held_out_up_to_a_cap(tmp_path):
    path = llmc(tmp_path / "a.bin", range(1000))
    assert ids_of(load(path).val) == list(range(900, 1000))
    assert (
        ids_of(load(path, val_tokens=30).val) == list(range(900, 931)) and len(load(path, val_tokens=30).train) == 900
    )
    assert ids_of(load(path, max_data_tokens=500).val) == list(range(450, 500))
    assert ids_of(load(path, val_data=llmc(tmp_path / "b.bin", range(99)), val_tokens=30).val) == list(range(31))


@pytest.mark.parametrize(("name", "cause"), [("absent.txt", "is no file"), ("*.jsonl", "is no file"), (".", "no data")])
def test_nothing_to_read(tmp_path, name, cause):
    with pytest.raises(UserError, match=cause):
        load(tmp_path / name)


@pytest.mark.parametrize("name", ["Once upon a time " * 30, "~$report.txt", "~nobody-of-that-name/a.txt"])
def test_a_name_that_cannot_be_a_path_is_refused(name):
    with pytest.raises(UserError, match=r"is no file|name too long"):
        load(name)


def test_shards_in_an_object_store_bring_their_neighbours(tmp_path):
    megatron(tmp_path / "a.bin", [1, 0] * 100)  # only its index tells it from int32
    fsspec.filesystem("memory").put(f"{tmp_path}/", f"/{tmp_path.name}", recursive=True)
    assert all_ids(f"memory://{tmp_path.name}") == [1, 0] * 100


def test_the_builtin_corpus_is_english_and_split():
    loaded = load((), default_tokenizer="gpt2")
    assert loaded.tokenizer.name == "bytes" and len(loaded.train) > 5 * len(loaded.val) > 500_000
    counts = np.bincount(ids_of(loaded.train), minlength=261) + 1
    assert -np.log(counts / counts.sum())[ids_of(loaded.val)].mean() == pytest.approx(3.26, abs=0.05)


class Hub(BaseHTTPRequestHandler):
    """Files by path, and the parts of the hub's API that list and serve a data set."""

    def log_message(self, *arguments):
        pass

    def content(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        if not (api := re.fullmatch(r"/api/datasets/([^/]+/[^/]+)(?:/tree/main/?(.*)|/.*)?", path)):
            return files.get(path.replace("/resolve/main", "").removeprefix("/datasets")[1:])
        inside = {name.removeprefix(f"{api[1]}/"): body for name, body in files.items() if name.startswith(api[1])}
        if api[2] is None:
            return json.dumps({"id": api[1], "sha": "0" * 40}).encode() if inside else None
        entries, folder = {}, api[2] and f"{api[2]}/"
        for name, body in ((name, body) for name, body in inside.items() if name.startswith(folder)):
            entries[name] = {"type": "file", "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
            entries |= {name[: at.start()]: {"type": "directory", "oid": "0"} for at in re.finditer("/", name)}
        deep = "recursive=true" in self.path.lower()
        shown = [name for name in entries if name.startswith(folder) and (deep or "/" not in name[len(folder) :])]
        return json.dumps([{"path": name} | entries[name] for name in shown]).encode() if shown else None

    def do_GET(self):
        body, status = self.content(), 200
        if body is not None and (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            body, status = body[int(span[1]) : int(span[2]) + 1], 206
        self.send_response(404 if body is None else status)
        if body is None:
            self.send_header("X-Error-Code", "EntryNotFound" if "/tree/" in self.path else "RepoNotFound")
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        if self.command == "GET":
            self.server.fetched.append(self.path)
            self.wfile.write((body or b"")[: self.server.cut])

    do_HEAD = do_GET


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as made:
        made.files, made.fetched, made.cut, made.url = {}, [], None, f"http://127.0.0.1:{made.server_port}"
        threading.Thread(target=made.serve_forever, args=[0.01], daemon=True).start()
        yield made
        made.shutdown()


def parquet(*texts):
    out = io.BytesIO()
    pq.write_table(pa.table({"text": texts}), out)
    return out.getvalue()


def test_a_url_is_fetched_once_and_serves_with_the_server_gone(server, capsys):
    server.files["a.parquet"] = parquet(prose(500))
    url = f"{server.url}/a.parquet?signature=hunter2"
    assert all_ids(url) == all_ids(url) == as_bytes(prose(500)) and len(server.fetched) == 1
    server.shutdown(), server.server_close()
    assert all_ids(url) == as_bytes(prose(500))
    said = "".join(capsys.readouterr())
    assert "cannot reach" in said and "hunter2" not in said


def test_a_cut_off_download_is_not_kept(server):
    server.files["a.txt"], server.cut = prose(500).encode(), 100
    with pytest.raises(UserError, match=r"cannot read .*a\.txt"):
        load(f"{server.url}/a.txt")
    server.cut = None
    assert all_ids(f"{server.url}/a.txt") == as_bytes(prose(500))
    with pytest.raises(UserError, match="404"):
        load(f"{server.url}/b.txt")


def test_tiny_shakespeare_by_name(server, monkeypatch):
    server.files["input.txt"] = prose(500).encode()
    monkeypatch.setitem(named.CORPORA, "tinyshakespeare", named.Named(f"{server.url}/input.txt"))
    assert all_ids("Tiny_Shakespeare") == as_bytes(prose(500))


def from_hub(server, out, *names_and_flags):
    env = {"HF_ENDPOINT": server.url, "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "TRAINSHEET_CACHE": f"{out}.cache"}
    launch("data/prepare.py", "--out_dir", out, "--data", *names_and_flags, env=env)
    loaded = load(out)
    return ids_of(loaded.train), ids_of(loaded.val)


def test_a_data_set_is_streamed_and_only_as_far_as_asked(server, tmp_path):
    texts = [prose(300_000, seed) for seed in range(9)]
    server.files |= {f"me/set/data/train-{i}.parquet": parquet(text) for i, text in enumerate(texts)}
    server.files |= {"me/set/data/validation-0.parquet": parquet("held out"), "me/set/README.md": b"card"}
    found = from_hub(
        server, tmp_path / "out", "me/set", "--tokenizer", "bytes", "--max_data_tokens", 1000, "--workers", 1
    )
    assert found == (as_bytes(texts[0])[:1000], as_bytes("held out"))
    assert not any("train-8" in path for path in server.fetched) and not (tmp_path / "out.cache/downloads").exists()
    assert "me/typo" in refusal(
        "data/prepare.py", "--data", "me/typo", "--out_dir", tmp_path, env={"HF_ENDPOINT": server.url}
    )


def test_fineweb_by_name_brings_its_split_and_tokenizer(server, tmp_path):
    hub_model("openai-community/gpt2", ["tokenizer*.json"])
    for name, ids in {"val_000000": [7] * 9, "train_000001": [50256, 5] * 9, "train_000002": [6] * 9}.items():
        server.files[f"kjj0/fineweb10B-gpt2/fineweb_{name}.bin"] = llmc(tmp_path / "shard", ids).read_bytes()
    assert from_hub(server, tmp_path / "out", "fineweb10B") == ([50256, 5] * 9 + [6] * 9, [7] * 9)
    assert load(tmp_path / "out").tokenizer.name == "gpt2"


def test_tinystories_holds_out_its_first_member(server, tmp_path):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w:gz") as archive:
        for i in (1, 0, 2):
            (tmp_path / "member").write_text(json.dumps([{"story": f"story {i}", "summary": "no"}]))
            archive.add(tmp_path / "member", f"./data0{i}.json")
    server.files["roneneldan/TinyStories/TinyStories_all_data.tar.gz"] = out.getvalue()
    found = from_hub(server, tmp_path / "out", "tinystories", "--tokenizer", "bytes")
    assert found == (as_bytes("story 1", "story 2"), as_bytes("story 0"))


def test_named_text_corpora(server, tmp_path):
    paths = {
        "fineweb-edu-10B-text": "HuggingFaceFW/fineweb-edu/sample/10BT/000_00000.parquet",
        "openwebtext": "Skylion007/openwebtext/plain_text/train-00000-of-00080.parquet",
        "wikitext103": "Salesforce/wikitext/wikitext-103-raw-v1/train-00000-of-00002.parquet",
    }
    server.files |= {path: parquet(name) for name, path in paths.items()}
    train, val = from_hub(server, tmp_path / "out", *paths, "--tokenizer", "bytes")
    assert train + val == as_bytes(*paths)


def test_cached_data_of_an_object_store_needs_no_network(tmp_path, monkeypatch):
    store = fsspec.filesystem("memory")
    store.pipe(f"/{tmp_path.name}/text/a.txt", prose(300).encode())
    store.pipe(f"/{tmp_path.name}/ids/a.bin", llmc(tmp_path / "a.bin", range(99)).read_bytes())
    urls = [f"memory://{tmp_path.name}/{name}" for name in ("text", "ids")]
    first = [all_ids(url) for url in urls]
    for method in ("info", "find", "_open"):
        monkeypatch.setattr(type(store), method, None)
    assert [all_ids(url) for url in urls] == first


def test_runs_and_shards_inside_a_data_folder_are_not_data(tmp_path):
    tree(tmp_path, "a.txt", "runs/x/log.txt", "runs/x/source/common/run.py", "out/shards.json", "out/train_0.bin")
    assert names_in(sources.find(str(tmp_path))) == (["a.txt"], [])
