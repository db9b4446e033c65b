"""The parts of sample, evaluate and export that need no run, and the agreement with lm-eval on GPT-2."""

import csv
import io
import json
import subprocess
import sys

import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from models_support import compare_with_lm_eval

from common.console import UserError
from data import tokenizer as tokenizers
from data.files import File
from support import ROOT, hub_model, prose
from tools import _hf_tokenizer, evaluate, sample
from tools._choices import questions
from tools._torch_model import TorchModel
from tools._trained import Trained

TEXTS = [
    "Їжак їсть ґрушу — «м’яко» 🙂",
    "👩‍👩‍👧 🇺🇦",
    "   a  b \n\n\t",
    "<s></s><unk><0x41><|endoftext|><eos>",
    "a<sep>b",
    "",
]
TEXTS += [prose(200, seed=5)]
LOSSLESS = dict(byte_fallback=True, normalization_rule_name="identity", remove_extra_whitespaces=False)
SENTENCEPIECES = {
    "as prepare.py makes it": dict(
        model_type="bpe", add_dummy_prefix=False, allow_whitespace_only_pieces=True, **LOSSLESS
    ),
    "as Llama's": dict(model_type="bpe", **LOSSLESS),
    "with symbols": dict(model_type="bpe", user_defined_symbols=["<sep>", "the"], **LOSSLESS),
    "unigram with bytes": dict(model_type="unigram", **LOSSLESS),
    "the defaults": dict(),
}


def tokenizer_of(kind):
    if kind in SENTENCEPIECES:
        model, options = io.BytesIO(), SENTENCEPIECES[kind]
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([*prose(9000).split("\n"), *["a    b  ґрушу"] * 9]), model_writer=model,
            minloglevel=2, vocab_size=400 if options else 90, hard_vocab_limit=False, num_threads=1, **options,
        )  # fmt: skip
        return tokenizers.SentencePiece(kind, model.getvalue())
    if kind == "alphabet":
        return tokenizers.Alphabet("Їжак👩日\u200d")
    if kind == "characters":
        return tokenizers.Characters(sorted(set("".join(TEXTS))))
    return tokenizers.load(kind if kind == "bytes" else str(hub_model(kind, ["tokenizer*.json"])))


@pytest.mark.parametrize("kind", ["bytes", "alphabet", "characters", *SENTENCEPIECES, "FacebookAI/roberta-base"])
def test_the_exported_tokenizer_gives_the_training_ids(tmp_path, kind):
    ours = tokenizer_of(kind)
    _hf_tokenizer.write(ours, tmp_path, 1024)
    transformers.LlamaConfig().save_pretrained(tmp_path)  # whose own tokenizer class must not take over
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert len(theirs) == ours.vocab_size and tokenizers.load(str(tmp_path)).identity == ours.identity
    for text in TEXTS:
        assert theirs(text)["input_ids"] == ours.encode(text), text
        assert theirs.decode(ours.encode(text)) == text or not ours.lossless
    assert _hf_tokenizer.disagreement(ours, theirs) is None
    assert _hf_tokenizer.disagreement(ours, lambda text: {"input_ids": [0, *ours.encode(text)]}) is not None


@pytest.mark.parametrize("kind", ["bytes", "alphabet", "as Llama's"])
def test_streamed_text_never_shows_half_a_character(kind):
    tokenizer, text = tokenizer_of(kind), "Їжак 🙂🙂🙂🙂🙂 counts ґ 日本"
    for cut in range(len(text)):
        prompt, ids = tokenizer.encode(text[:cut]), tokenizer.encode(text)
        if ids[: len(prompt)] == prompt:
            assert "".join(sample.spell(tokenizer, prompt, ids[len(prompt) :])) == text[cut:]
    assert "".join(sample.spell(tokenizer, [], tokenizer.encode("a🙂")[:-3])) == "a\ufffd"


def test_sampling_matches_transformers_warpers():
    draw = np.random.default_rng(0)
    for _ in range(100):
        logits, heat, k, p = 3 * draw.normal(size=30), draw.uniform(0.2, 2), int(draw.integers(1, 40)), draw.uniform()
        scores = torch.tensor(logits)[None] / heat
        for warper in (transformers.TopKLogitsWarper(k), transformers.TopPLogitsWarper(p)):
            scores = warper(None, scores)
        np.testing.assert_allclose(sample.probabilities(logits, heat, k, p), scores.softmax(-1)[0], atol=1e-12)
        for cold in (0, 1e-320):
            assert sample.probabilities(logits, cold, 0, 1)[logits.argmax()] == 1
        assert sample.probabilities(logits, 1, 0, 1).all()


def test_each_token_is_shown_before_the_next_is_drawn_and_a_marker_ends_the_text(monkeypatch, capsys):
    shown = []

    class Speller(Trained):
        context, tokenizer = 8, tokenizers.Bytes()

        def next_logits(self, ids):
            shown.append(capsys.readouterr().out)
            return 99 * np.eye(261)[[*self.tokenizer.encode("abc"), 2, 104][len(ids) - 1]]

    monkeypatch.setattr(sample, "load", lambda config: Speller())
    sample.main(sample.Config(tokens=5))
    assert shown == ["", "a", "b", "c"] and capsys.readouterr().out == "\n"


def test_rolling_windows_score_each_token_once_however_the_text_arrives():
    draw = np.random.default_rng(0)
    for _ in range(300):
        length, context = int(draw.integers(1, 40)), int(draw.integers(1, 12))
        windows = list(evaluate.rolling(np.split(np.arange(length), np.sort(draw.integers(0, length, 3))), context))
        assert [i for ids, scored in windows for i in ids[-scored:]] == list(range(1, length))
        assert all(np.array_equal(ids, ids[0] + np.arange(min(length, context + 1))) for ids, _ in windows)


def read(path):
    return [question[1:] for question in questions(File.at(path), None)]


def test_questions_are_read_from_json_and_from_tables(tmp_path):
    expected = [("Їжак, he", ["runs; fast", "12", "sleeps"], 2), ("", ["a", "b"], 0)]
    rows = [{"CTX": context, "Endings": endings, "label": str(label)} for context, endings, label in expected]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=1, ensure_ascii=False), encoding="utf-16")
    tables = {
        "b.csv": [["ctx", "endings", "label"], *([c, json.dumps(e), f"{n}.0E+00"] for c, e, n in expected)],
        "c.csv": [["label", "ctx", "ending0", "ending1", "ending2"], *([n, c, *e] for c, e, n in expected)],
    }
    for name, table in tables.items():
        with (tmp_path / name).open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file, delimiter=";").writerows(table)
    assert [read(path) for path in tmp_path.iterdir()] == [expected] * 3


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"label": ""}, "no label"),
        ({"label": 2}, "from 0 to 1"),
        ({"label": -1}, "from 0 to 1"),
        ({"label": True}, "the label 'True'"),
        ({"endings": ["a"]}, "two or more"),
        ({"endings": "a, b"}, "no JSON list"),
        ({"endings": ["a", None]}, "empty or no text"),
        ({"ctx": None}, "no context"),
        ({"question": "Who?"}, "a question besides its context"),
        ({"ctx": "\ud800"}, "surrogate"),
    ],
)
def test_a_bad_question_is_named_by_its_line(tmp_path, change, why):
    good = {"ctx": "x", "endings": ["a", "b"], "label": 1}
    (path := tmp_path / "q.jsonl").write_text(f"{json.dumps(good)}\n{json.dumps(good | change)}\n")
    with pytest.raises(UserError, match=f"line 2 .*{why}"):
        read(path)


def test_a_last_ending_of_zero_is_an_ending(tmp_path):
    (path := tmp_path / "q.jsonl").write_text('{"ctx": "1-1=", "ending0": 2, "ending1": 1, "ending2": 0, "label": 0}')
    assert read(path) == [("1-1=", ["2", "1", "0"], 0)]


def test_the_scores_replace_only_earlier_scores(tmp_path, monkeypatch, capsys):
    class Even(Trained):
        context, vocab_size, tokenizer = 8, 261, tokenizers.Bytes()

        def logits(self, ids):
            return np.zeros((*ids.shape, 261))

    monkeypatch.setattr(evaluate, "load", lambda config: Even())
    (data := tmp_path / "a.json").write_text(content := '{"text": "some words"}')
    for limit in (3, 4):
        flags = dict(data=(str(data),), max_tokens=limit, token_dtype="int32")
        evaluate.main(evaluate.Config(**flags, json=str(tmp_path / "scores.json")))
        assert json.loads((tmp_path / "scores.json").read_text())["text"]["tokens"] == limit
    assert "--token_dtype has no effect" in capsys.readouterr().err
    for taken in (data, tmp_path):
        with pytest.raises(UserError, match="holds no earlier scores"):
            evaluate.main(evaluate.Config(**flags, json=str(taken)))
    assert data.read_text() == content


def test_scores_at_full_speed_stay_in_fp32_and_leave_torch_as_it_was():
    torch.manual_seed(0)
    model, table, head = TorchModel(), torch.randn(261, 256), torch.randn(256, 261)
    model.device, model.module = torch.device("cpu"), lambda ids: table[ids] @ head
    ids, before = np.random.default_rng(0).integers(261, size=(4, 64)), torch.backends.mkldnn.matmul.fp32_precision
    with model.at_full_speed():
        logits = model.logits(ids)
    assert np.abs(logits - table.double().numpy()[ids] @ head.double().numpy()).max() < 1e-3  # bf16 would be 0.1 off
    assert torch.backends.mkldnn.matmul.fp32_precision == before


def test_the_exported_tokenizer_does_not_tell_where_it_was_kept(tmp_path):
    ours = tokenizer_of("the defaults")
    ours.name = "/home/someone/mine.model"
    _hf_tokenizer.write(ours, tmp_path, 8)
    assert not any(b"someone" in path.read_bytes() for path in tmp_path.iterdir()) and "someone" in ours.name


@pytest.mark.parametrize("tool", ["sample", "evaluate", "export"])
def test_help_needs_no_slow_import(tool):
    command = [sys.executable, "-X", "importtime", ROOT / f"tools/{tool}.py", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--device" in done.stdout and "numpy" not in done.stderr


def test_gpt2_scores_as_in_lm_eval(tmp_path):
    folder = hub_model("openai-community/gpt2")
    texts = ["Їжак 🙂", prose(250)]
    compare_with_lm_eval(folder, tmp_path, texts, 3, pretrained=str(folder), max_length=32)
