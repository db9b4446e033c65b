"""--tokenizer alphabet: bytes, and an id for each longer character that the training text uses."""

import json
import random

import pytest
from reading import all_ids, as_bytes, ids_of, llmc, load

from common.console import UserError
from data import alphabet, corpus, documents, prepare, tokenizer
from data.flags import TextFlags
from support import hanzi


def written(path, text):
    path.write_text(text, encoding="utf-8")
    return path


@pytest.mark.parametrize("seed", range(20))
def test_ids_are_those_of_a_plain_loop_and_give_the_text_back(seed):
    draw = random.Random(seed)
    pool = "\0a<\x7f\x80éЇ\u07ff\u0800日本\ufffd\uffff🙂\U0010ffff"
    known = "".join(draw.sample(pool[4:], draw.randrange(len(pool) - 4)))
    ours, text = tokenizer.Alphabet(known), "".join(draw.choices(pool, k=5 * seed))
    expected = [i for c in text for i in ([261 + known.index(c)] if c in known else [b + 5 for b in c.encode()])]
    assert ours.encode(text) == expected and ours.decode([1, *expected, 2]) == text
    assert ours.lossless and ours.token_bytes[expected].sum() == len(text.encode())


def test_only_the_frequent_characters_of_the_training_text_get_an_id(tmp_path):
    train, val = written(tmp_path / "a.txt", "日本é" * 4 + "Ї" * 3), written(tmp_path / "b.txt", "🙂" * 9 + "日")
    loaded = load(train, val_data=val, tokenizer="alphabet")
    assert loaded.tokenizer.pieces[261:] == ["é", "日", "本"] and loaded.exact_bytes
    assert ids_of(loaded.val) == [*as_bytes("🙂" * 9)[:-1], 262, 2]


def test_a_held_out_end_has_no_say(tmp_path):
    loaded = load(written(tmp_path / "a.txt", "é" * 900 + "日" * 100), tokenizer="alphabet")
    assert loaded.tokenizer.characters == "é"


def test_the_sample_and_the_alphabet_are_bounded(tmp_path, monkeypatch):
    text = written(tmp_path / "a.txt", "é" * 20 + "本" * 40 + "日" * 30 + "Ї" * 99)
    assert load(text, tokenizer="alphabet", max_data_tokens=55).tokenizer.characters == "本é"
    monkeypatch.setattr(alphabet, "SAMPLE_CHARS", 90)
    monkeypatch.setattr(alphabet, "MAX_CHARACTERS", 2)
    assert load(text, tokenizer="alphabet").tokenizer.characters == "本日"


def test_cached_text_is_not_read_again_and_edited_text_is(tmp_path, monkeypatch):
    ids = all_ids(text := written(tmp_path / "a.txt", "日本" * 50), tokenizer="alphabet")
    with monkeypatch.context() as patch:
        patch.delattr(documents, "pieces")
        assert all_ids(text, tokenizer="alphabet") == ids == [1, *[261, 262] * 50, 2]
    assert load(written(text, "é" * 50), tokenizer="alphabet").tokenizer.characters == "é"


@pytest.mark.parametrize(("letters", "kind"), [(251, "bytes"), (252, "alphabet")])
def test_as_a_default_it_is_taken_only_when_large(tmp_path, letters, kind):
    text = written(tmp_path / "a.txt", hanzi(letters, 6))
    assert load(text, corpus.ALPHABET_IF_LARGE).tokenizer.kind == kind
    assert load(text, corpus.ALPHABET_IF_LARGE, tokenizer="bytes").tokenizer.kind == "bytes"


def test_shards_and_a_starting_model_keep_their_own_alphabet(tmp_path):
    first, second = written(tmp_path / "a.txt", "日本" * 50), written(tmp_path / "b.txt", "é日" * 50)
    shards = prepare.main(prepare.Config(data=first, tokenizer="alphabet", out_dir=str(tmp_path / "shards")))
    assert all_ids(shards) == all_ids(shards, tokenizer="alphabet") == all_ids(first, tokenizer="alphabet")
    continued = corpus.load(TextFlags(data=second, tokenizer="alphabet"), "bytes", str(shards))
    assert continued.tokenizer.characters == "日本"
    with pytest.raises(UserError, match="the starting model has the tokenizer bytes"):
        corpus.load(TextFlags(data=second, tokenizer="alphabet"), "bytes", "bytes")


def test_it_is_refused_where_there_is_no_text(tmp_path):
    with pytest.raises(UserError, match=r"needs text, and .*a\.bin holds token ids"):
        load(llmc(tmp_path / "a.bin", range(99)), tokenizer="alphabet")
    with pytest.raises(UserError, match="made from a run's text"):
        tokenizer.load("alphabet")


@pytest.mark.parametrize("characters", ["日日", "日a", "\ud800", ["日"], None])
def test_a_damaged_alphabet_is_refused(tmp_path, characters):
    (tmp_path / tokenizer.INFO).write_text(json.dumps({"format": 1, "kind": "alphabet", "characters": characters}))
    with pytest.raises(UserError, match="is damaged"):
        tokenizer.load(str(tmp_path))
