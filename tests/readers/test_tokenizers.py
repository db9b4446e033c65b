import io

import numpy as np
import pytest
import sentencepiece
from reading import all_ids, ids_of, llmc, load
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from common.console import UserError
from data import documents, tokenizer
from data.chat import byte_tokenizer
from support import hub_model, prose

AWKWARD = "It's  Їжак's\n\n 12345 🙂 <|endoftext|> </s> 日本語\nnext\tline. " * 20


@pytest.fixture(scope="module")
def gpt2():
    return hub_model("openai-community/gpt2", ["tokenizer*.json", "config.json", "vocab.json", "merges.txt"])


def trained_sentencepiece(path, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(prose(9000).split("\n")), model_writer=model, model_type="bpe", minloglevel=2, **options
    )
    path.write_bytes(model.getvalue())
    return str(path)


@pytest.fixture(params=["bytes", "gpt2", "llama-like"])
def lossless(request, tmp_path_factory):
    if request.param == "llama-like":  # it puts a space before each text
        options = dict(byte_fallback=True, normalization_rule_name="identity", remove_extra_whitespaces=False)
        return trained_sentencepiece(tmp_path_factory.mktemp("sp") / "a.model", vocab_size=400, **options)
    if request.param == "gpt2":
        request.getfixturevalue("gpt2")
    return request.param


def test_gpt2_gives_the_ids_of_transformers_and_markers_in_text_stay_text(gpt2, tmp_path):
    (tmp_path / "a.txt").write_text(AWKWARD, encoding="utf-8")
    expected = AutoTokenizer.from_pretrained(gpt2)(AWKWARD, split_special_tokens=True).input_ids
    assert all_ids(tmp_path, tokenizer="gpt2") == [50256, *expected] and 50256 not in expected
    assert tokenizer.load(str(gpt2 / "tokenizer.json")).identity == tokenizer.load("gpt2").identity


def test_cutting_a_document_changes_no_token_and_bytes_are_exact(lossless, tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "PIECE_CHARS", 90)
    text = prose(3000) + AWKWARD.replace("next", "the next")
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(text, encoding="utf-8")
    loaded = load(tmp_path, val_data=tmp_path, tokenizer=lossless)
    used, ids = loaded.tokenizer, np.array(ids_of(loaded.train))
    whole = [i for i in (used.before, *used.encode(text), used.after) if i is not None]
    assert ids.tolist() == whole * 2 and used.decode(whole) == text and loaded.exact_bytes
    ids = np.append(used.separator, ids)
    assert used.byte_counts(ids[:-1], ids[1:]).clip(0).sum() == 2 * len(text.encode())


def test_a_saved_tokenizer_comes_back(lossless, tmp_path):
    (original := tokenizer.load(lossless)).save(tmp_path)
    assert tokenizer.load(str(tmp_path)).identity == original.identity


def test_a_lossy_tokenizer_gets_no_bits_per_byte(tmp_path):
    (tmp_path / "a.txt").write_text(AWKWARD, encoding="utf-8")
    loaded = load(tmp_path / "a.txt", tokenizer=trained_sentencepiece(tmp_path / "a.model", vocab_size=100))
    assert loaded.validation_row(np.ones(4)) == {"val_loss": 1.0}


def test_ids_of_an_unknown_tokenizer_get_no_bits_per_byte_and_mix_with_no_text(tmp_path, text_file):
    path = llmc(tmp_path / "a.bin", range(200))
    assert not load(path).exact_bytes and load(path, tokenizer="bytes").exact_bytes
    with pytest.raises(UserError, match="tokenizer is unknown"):
        load([path, text_file])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_a_tokenizer_file_as_windows_saves_it(tmp_path, encoding):
    definition = byte_tokenizer().backend_tokenizer.to_str(pretty=True)
    (tmp_path / "clean.json").write_text(definition, "utf-8")
    (path := tmp_path / "мій токенізатор.json").write_text(definition, encoding, newline="\r\n")
    tokenizer.load(str(path)).save(tmp_path / "saved")
    assert tokenizer.load(str(tmp_path / "saved")).identity == tokenizer.load(str(tmp_path / "clean.json")).identity
    assert Tokenizer.from_file(str(tmp_path / "saved/tokenizer.json")).get_vocab_size() == 258


def test_a_tokenizer_that_was_never_downloaded(tmp_path):
    (tmp_path / "tokenizer.model").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(UserError, match="git lfs pull"):
        tokenizer.load(str(tmp_path))


@pytest.mark.parametrize("content", [None, b"", b"{}", b"not a model"])
def test_a_bad_tokenizer_file_is_named(tmp_path, content):
    if content is not None:
        (tmp_path / "a.model").write_bytes(content)
    with pytest.raises(UserError, match=r"cannot load --tokenizer .*a\.model"):
        tokenizer.load(str(tmp_path / "a.model"))
