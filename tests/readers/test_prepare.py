import itertools
import json
import signal
import subprocess
import time

import numpy as np
import pytest
from reading import all_ids, as_bytes, ids_of, load

from common.console import UserError
from data import prepare, writer
from support import command, launch, prose, refusal


def run(data, out, **flags):
    return prepare.main(prepare.Config(data=data, out_dir=str(out), **{"tokenizer": "bytes"} | flags))


def shard_bytes(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.bin")}


def test_shards_are_llmc_files_of_the_asked_size_with_the_texts_tokens(tmp_path, text_file):
    out = run(text_file, tmp_path, shard_tokens=25_000)
    assert np.fromfile(out / "train_000001.bin", "<i4", 4).tolist() == [20240520, 1, 25_000, 0]
    assert all_ids(out, default_tokenizer="gpt2") == as_bytes(text_file.read_text(encoding="utf-8"))


@pytest.mark.parametrize("stop", [1, 2, 5, 9])
def test_a_restart_at_any_shard_gives_the_same_files_without_redoing_them(tmp_path, monkeypatch, stop):
    monkeypatch.setattr(writer, "BATCH_SIZE", 700)
    (texts := tmp_path / "texts").mkdir()
    for i, name in enumerate(["a", "b", "val"]):
        (texts / f"{name}.jsonl").write_text(
            "".join(json.dumps({"text": prose(200, 99 * i + j)}) + "\n" for j in range(20))
        )
    whole, saves, write_json = run(texts, tmp_path / "whole", shard_tokens=1111), itertools.count(), writer.write_json
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(writer, "write_json", lambda *arguments: (write_json(*arguments), 1 / (next(saves) - stop)))
        run(texts, tmp_path / "out", shard_tokens=1111)
    with pytest.raises(UserError, match="only partly prepared"):
        load(tmp_path / "out")
    done = {path: path.stat().st_ino for path in (tmp_path / "out").glob("*.bin")}
    assert shard_bytes(run(texts, tmp_path / "out", shard_tokens=1111, workers=3)) == shard_bytes(whole)
    assert len(done) == stop and all(path.stat().st_ino == inode for path, inode in done.items())


def test_a_killed_process_is_picked_up(tmp_path):
    (tmp_path / "a.txt").write_text(text := prose(100_000) * 20, encoding="utf-8")
    flags = [
        "--data",
        tmp_path / "a.txt",
        "--out_dir",
        tmp_path / "out",
        "--tokenizer",
        "bytes",
        "--shard_tokens",
        9000,
    ]
    with subprocess.Popen(command("data/prepare.py", *flags)) as process:
        while process.poll() is None and not (tmp_path / "out/train_000003.bin").exists():
            time.sleep(0.002)
        process.send_signal(signal.SIGKILL)
    assert "done: train with" in launch("data/prepare.py", *flags).stdout
    assert all_ids(tmp_path / "out") == as_bytes(text) and not list(tmp_path.glob("out/.*.tmp"))


def test_a_trained_sentencepiece_model_is_lossless_and_travels_with_the_shards(tmp_path, text_file):
    loaded = load(run(text_file, tmp_path / "out", tokenizer=None, train_sentencepiece=400))
    text = text_file.read_text(encoding="utf-8")
    assert loaded.tokenizer.decode(ids_of(loaded.train) + ids_of(loaded.val)) == text
    assert loaded.vocab_size == 400 and loaded.exact_bytes and len(loaded.train) < len(text) / 2
    assert "does not suit" in refusal(
        "data/prepare.py", "--data", text_file, "--out_dir", tmp_path / "x", "--train_sentencepiece", 50
    )


def test_equal_sizes_do_not_make_tokenizers_equal(tmp_path, text_file):
    ours = run(text_file, tmp_path / "out", tokenizer=None, train_sentencepiece=261 + 60)
    (tmp_path / "other.txt").write_text(text_file.read_text(encoding="utf-8").upper(), encoding="utf-8")
    theirs = run(tmp_path / "other.txt", tmp_path / "other", tokenizer=None, train_sentencepiece=261 + 60)
    with pytest.raises(UserError, match="but --tokenizer has"):
        load(ours, tokenizer=str(theirs / "tokenizer.model"))


def test_nothing_is_overwritten_and_a_missing_shard_is_noticed(tmp_path, text_file):
    out = run(text_file, tmp_path / "out", shard_tokens=25_000)
    with pytest.raises(UserError, match="other files or settings"):
        run(text_file, out, shard_tokens=30_000)
    (out / "train_000001.bin").unlink()
    with pytest.raises(UserError, match=r"lacks train_000001\.bin"):
        load(out)
    (out / "shards.json").unlink()
    with pytest.raises(UserError, match="already holds"):
        run(text_file, out)


@pytest.mark.parametrize("dtype", ["<u2", "<i4"])
def test_converting_ids_keeps_them_and_their_vocabulary(tmp_path, dtype):
    np.arange(100, 5000, dtype=dtype).tofile(tmp_path / "a.bin")
    out = run(tmp_path / "a.bin", tmp_path / "out", tokenizer=None)
    assert all_ids(out) == list(range(100, 5000)) and load(out).vocab_size == 50257


def test_shards_of_earlier_readers_stand_unless_they_were_made_under_an_encoding(tmp_path, monkeypatch):
    (text := tmp_path / "a.txt").write_text("Глава первая " * 9, "utf-8")
    with monkeypatch.context() as patch:
        patch.setattr(writer.Input, "key", property(lambda e: [e.file.key, e.kind, e.column, e.encoding, e.dtype]))
        before = shard_bytes(run(text, tmp_path / "plain"))
        run(text, tmp_path / "paged", encoding="cp1251")
    assert shard_bytes(run(text, tmp_path / "plain")) == before
    with pytest.raises(UserError, match="earlier release"):
        run(text, tmp_path / "paged", encoding="cp1251")
