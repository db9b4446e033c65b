"""Streams of text: what the lanes hold, their positions, and each host's share of a batch."""

import gzip
import hashlib
import io
import itertools
import json
import random
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import sentencepiece
from jax_support import SCRIPT, TINY, environment, words

from common.batches import Batches
from common.console import UserError
from common.jax_feed import Markers, Windows
from common.world import World
from data import corpus, stream
from data.flags import TextFlags
from support import curve, launch, prose


def write(folder, texts, files, kind):
    for i in range(files):
        part = texts[i::files]
        if kind == "parquet":
            pyarrow.parquet.write_table(pyarrow.table({"text": part}), folder / f"{i}.parquet", row_group_size=7)
        else:
            lines = "".join(json.dumps({"text": text}) + "\n" for text in part)
            (folder / f"{i}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))


def opened(path, **flags):
    return stream.load(TextFlags(data=path, **flags), "bytes", wanted=True, workers=2)


def decoded(ids):
    return [bytes(int(i) - 5 for i in part[1:-1]).decode() for part in np.split(ids, np.flatnonzero(ids == 1))[1:]]


def random_case(folder, seed):
    draw = random.Random(seed)
    texts = [f"{i} " + "é" * draw.randrange(30) for i in range(draw.randrange(100, 200))]
    write(folder, texts, draw.choice([1, 2, 3, 9]), ["parquet", "jsonl"][seed % 2])
    data, text = opened(folder)
    shape = dict(seq_len=draw.choice([1, 7, 90]), rows=draw.choice([1, 4, 8]), buffer=draw.choice([1, 20, 10_000]))
    return texts, data, stream.Lanes(text, seed=seed, workers=2, **shape)


@pytest.mark.parametrize("seed", range(12))
def test_each_epoch_holds_every_document_once_but_those_held_out(tmp_path, seed):
    texts, data, lanes = random_case(tmp_path, seed)
    held_out, epochs = decoded(data.val.read(0, len(data.val))), [[], []]
    for row in range(lanes.rows):
        for place, ids in itertools.takewhile(lambda block: block[0][0] < 2, lanes.blocks(row)):
            epochs[place[0]] += decoded(ids)
    assert held_out and all(Counter(epoch + held_out) == Counter(texts) for epoch in epochs)
    assert epochs[0] != epochs[1] or lanes.block_documents == 1


@pytest.mark.parametrize("seed", range(12))
def test_windows_cover_a_lane_and_any_host_continues_them_from_any_position(tmp_path, seed):
    _, _, lanes = random_case(tmp_path, seed)
    steps = list(itertools.islice(lanes.read(0, range(lanes.rows), {}), 60))
    for row in range(lanes.rows):
        joined = np.concatenate([steps[0][0][row, :1], *(ids[row, 1:] for ids, _ in steps)])
        tokens = itertools.chain.from_iterable(ids for _, ids in lanes.blocks(row))
        assert joined.tolist() == list(itertools.islice(tokens, len(joined)))
    draw = random.Random(seed)
    for done in draw.sample(range(1, 55), 8):
        rows = draw.sample(range(lanes.rows), draw.randint(1, lanes.rows))
        resumed = lanes.read(done, rows, json.loads(json.dumps(steps[done - 1][1])))
        for (ids, _), (wanted, _) in zip(resumed, steps[done : done + 5], strict=False):
            np.testing.assert_array_equal(ids, wanted[rows])


def test_a_huge_document_goes_on_as_several(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "MAX_PIECES", 2)
    (tmp_path / "book.txt").write_text(book := prose(400_000))
    entry = corpus.find_inputs(TextFlags(data=tmp_path))[0][0]
    found = [document for _, _, document in stream.read(entry)]
    assert len(found) > 2 and all(len(pieces) <= 2 and pieces[0].opens and pieces[-1].closes for pieces in found)
    assert "".join(piece.text for pieces in found for piece in pieces) == book


def test_what_cannot_be_streamed_is_refused_or_cached(tmp_path, text_file):
    with pytest.raises(UserError, match="too few documents"):
        opened(text_file)
    write(tmp_path, ["a", "b", "c"], 1, "parquet")
    with pytest.raises(UserError, match="8 sequences, and the data has 3"):
        stream.Lanes(opened(tmp_path, val_data=text_file)[1], 16, rows=8, seed=0, buffer=8, workers=1)
    with pytest.raises(UserError, match="has no column 'body'"):
        opened(tmp_path, text_column="body")
    assert stream.load(TextFlags(data=tmp_path), "bytes", wanted=None, workers=1) is None


def test_a_host_reads_its_rows_of_the_batch_that_every_script_has(text_file):
    tokens = corpus.load(TextFlags(data=text_file), "bytes").train
    shared = Batches(tokens, 500, 8, 3, World())
    ours = Windows(tokens, 500, 8, 3, World()).read(10, [1, 6], {})
    for step, (ids, _) in zip(range(10, 30), ours, strict=False):
        np.testing.assert_array_equal(ids, shared[step][[1, 6]])


@pytest.mark.parametrize(
    "markers, wanted",
    [(Markers(after=2), [0, 0, 1, 1, 1, 2]), (Markers(before=1), [0, 0, 1, 1, 1, 2]), (Markers(), [0] * 6)],
)
def test_a_segment_starts_with_its_document(markers, wanted):
    assert markers.segments(np.array([[7, 2, 1, 7, 2, 1]])).tolist() == [wanted]


@pytest.fixture
def hub():
    """Hugging Face's API for one data set of one parquet file, on loopback. Yields its address and the paths asked."""
    content, asked, commit = io.BytesIO(), [], "ab" * 20
    texts = [prose(100, seed) for seed in range(200)]
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), content, row_group_size=20)
    content = content.getvalue()
    entry = {"type": "file", "path": "train.parquet", "size": len(content), "oid": hashlib.sha1(content).hexdigest()}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if "/resolve/" in self.path:
                first, last = map(int, re.findall(r"\d+", self.headers.get("Range", f"0-{len(content)}")))
                body = content[first : last + 1]
            else:
                listing = "/tree/" in self.path or "/paths-info/" in self.path
                body = json.dumps([entry] if listing else {"id": "someone/prose", "sha": commit}).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked, commit
        server.shutdown()


def test_a_hugging_face_data_set_streams_at_one_commit_through_sentencepiece(hub, tmp_path):
    address, asked, commit = hub
    with (tmp_path / "pieces.model").open("wb") as model:
        lines = iter(prose(20_000).splitlines())
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines, model_writer=model, vocab_size=60, minloglevel=2
        )
    flags = words(**TINY, data="someone/prose", tokenizer=tmp_path / "pieces.model", out_dir=tmp_path / "run")
    env = environment(HF_ENDPOINT=address, HF_HOME=str(tmp_path / "home"), NO_PROXY="127.0.0.1")
    said = launch(SCRIPT, *flags, env=env, cwd=tmp_path).stdout
    assert "data: streaming train.parquet" in said and f"someone/prose@{commit}" in said
    assert f"/resolve/{commit}/" in [path for path in asked if "/resolve/" in path][-1]
    first, last = curve(tmp_path / "run", "val_loss")
    assert first == pytest.approx(np.log(60), abs=0.05) and last < first - 0.1


def test_held_out_documents_leave_the_shares_even(documents_file):
    text = opened(documents_file)[1]
    assert [len(list(text.read(0, part, 10))) for part in range(10)] == [27] * 10
