"""Records, chat templates and the cache of examples."""

import csv
import gzip
import json
import math
import re

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lora_support import alpaca, write_records

import train_lora
from common.console import UserError
from data import examples, layouts, pairs
from data.chat import Chat, byte_tokenizer, load_tokenizer
from data.examples import Examples
from support import hub_model, prose

CHATML = (
    "{% for m in messages %}{{ '<bos>' + m.role + '\\n' + m.content | trim + '<eos>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<bos>assistant\\n' }}{% endif %}"
)
INST = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token + '[INST] ' + m.content + ' [/INST]' }}"
    "{% else %}{{ ' ' + m.content + ' ' + eos_token }}{% endif %}{% endfor %}"
)
ONE_TURN = "<bos>### User:\nAdd\n\n2, 2\n\n### Assistant:\n[4<eos>]"


def messages(*texts, keys=("role", "content"), roles=("user", "assistant")):
    return [dict(zip(keys, (roles[i % 2], text), strict=True)) for i, text in enumerate(texts)]


def chat_with(template=None):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    return Chat(tokenizer)


def read(path, chat=None, seq_len=512, vocab_size=258, **options):
    return Examples(examples.find([str(path)], [])[0], chat or chat_with(), seq_len, vocab_size, **options)


def shown(found, chat=None):
    """Each example's text, with its targets in brackets."""
    decode, texts = (chat or chat_with()).decode, []
    for ids, labels in (found[i] for i in range(len(found))):
        cuts = 1 + np.flatnonzero(np.diff(labels >= 0))
        parts = zip(np.split(ids, cuts), np.split(labels, cuts), strict=True)
        texts.append("".join(f"[{decode(marks)}]" if marks[0] >= 0 else decode(part) for part, marks in parts))
    return texts


@pytest.fixture
def show(tmp_path):
    def show(record, chat=None, vocab_size=258):
        return shown(read(write_records(tmp_path / "a.jsonl", [record]), chat, vocab_size=vocab_size), chat)[0]

    return show


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "Add", "input": "2, 2", "output": "4", "system": None, "id": [1]},
        {"instruction": "Add", "context": "2, 2", "response": "4", "category": "sums"},
        {"Instruction ": "Add\n\n2, 2", "Input": "", "OUTPUT": 4},
        {"question": "Add\n\n2, 2", "answer": "4"},
        {"input": "Add\n\n2, 2", "output": "4"},
        {"messages": messages("Add\n\n2, 2", "4", "Thanks"), "prompt": "Add", "response": "4"},
        {"messages": messages([{"type": "text", "text": "Add\n\n2, 2"}], "4")},
        {"messages": json.dumps(messages("Add\n\n2, 2", "4"))},
        {"messages": repr(messages("Add\n\n2, 2", "4"))},
        {"conversations": messages("Add\n\n2, 2", "4", keys=("from", "value"), roles=("human", "gpt"))},
        {"prompt": messages("Add\n\n2, 2"), "completion": [{"role": "assistant", "content": "4"}]},
        {"instruction": "Add\n\n2, 2", "input": math.nan, "output": "4", "system": math.nan, "messages": math.nan},
        {"instruction": "Add", "question": "2, 2", "answer": "4"},
        {"instruction": "Add", "input": "2, 2", "context": "2, 2", "output": "4", "response": "4"},
        {"input": "Add", "context": "2, 2", "output": "4"},
        {"messages": messages("Add\n\n2, 2"), "response": "4"},
        {"messages": messages("Add\n\n2, 2"), "completion": [{"role": "assistant", "content": "4"}]},
        {"data": [{"instruction": "Add\n\n2, 2", "output": "4"}]},
        {"instruction": {"0": "Add\n\n2, 2"}, "output": {"0": "4"}},
        {"messages": messages("Add\n\n2, 2", "4", keys=("Role", "Content"), roles=(" User", "MODEL"))},
    ],
)
def test_every_layout_gives_the_same_example(record, show, capsys):
    assert show(record) == ONE_TURN and not capsys.readouterr().err


@pytest.mark.parametrize(
    "record, keys",
    [
        ({"system": "SYS", "context": "CTX", "prompt": "p", "completion": "c"}, ["context", "system"]),
        ({"messages": messages("q", "a"), "prompt": messages("r")}, ["prompt"]),
        ({"instruction": "q", "prompt": "Say q", "output": "a", "answer": "b"}, ["prompt", "answer"]),
        (
            {"messages": messages("q", "a"), "conversations": messages("r", "b"), "input": [1]},
            ["conversations", "input"],
        ),
        ({"messages": messages("S", "a", roles=("system", "assistant")), "system": "T"}, ["system"]),
        ({"instruction": "q", "output": "a", "history": [["p", "b"]], "tools": []}, ["history"]),
    ],
)
def test_a_key_that_finds_no_place_is_counted_and_named(record, keys, tmp_path, capsys):
    path = write_records(tmp_path / "a.jsonl", [*alpaca(1), record, record])
    for _ in ("tokenized", "cached"):
        read(path)
        pattern = rf"in 2 of 3 records \(first: {re.escape(path)}, line 2\), the key (\w+) is left out"
        assert re.findall(pattern, capsys.readouterr().err) == keys


def test_nan_is_no_answer(tmp_path, capsys):
    records = [{"instruction": "q", "output": math.nan}, {"prompt": "q", "completion": math.nan}]
    records += [{"messages": messages("q", text)} for text in (math.nan, [{"type": "text", "text": math.nan}])]
    assert len(read(write_records(tmp_path / "a.jsonl", records + alpaca(1)))) == 1
    assert "leaving out 4 with no answer" in capsys.readouterr().err


def test_text_that_a_template_drops_is_counted_and_named(show, capsys):
    template = CHATML.replace("in messages", "in messages if m.role != 'system'")
    chat = chat_with(template.replace("m.content", "m.content.split('</think>')[-1]"))
    assert show({"system": "SYS", "instruction": "q", "output": "<think>long</think>4"}, chat).endswith("[4<eos>]")
    said = capsys.readouterr().err
    assert re.findall(r"line 1\), the chat template drops or rewrites (\w+) text", said) == ["assistant", "system"]
    show({"instruction": " q\n", "output": "4 "}, chat)  # trimming loses nothing
    assert not capsys.readouterr().err


def test_a_completion_needs_no_prompt(show):
    assert show({"prompt": None, "completion": "cc"}) == "<bos>[cc<eos>]"


def test_padding_is_neither_a_target_nor_attended_to(tmp_path):
    ids, masks = [[5, 6, 1, 1, 1], [1, 1, 5, 6, 1]], [[1, 1, 1, 0, 0], [0, 0, 1, 1, 1]]
    table = pyarrow.table({"input_ids": ids, "labels": ids, "attention_mask": masks})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    for path in (tmp_path / "a.parquet", write_records(tmp_path / "a.jsonl", table.to_pylist())):
        assert [[x.tolist() for x in read(path)[i]] for i in (0, 1)] == [[[5, 6, 1]] * 2] * 2


def test_system_prompts_and_which_turns_are_targets(show):
    assert show({"system": "S", "instruction": "q", "output": "a"}).startswith("<bos>### System:\nS\n\n### User:\nq")
    both = "<bos>### User:\nq\n\n### Assistant:\n[a<eos>]### User:\nr\n\n### Assistant:\n[b<eos>]"
    last = both.replace("[a<eos>]", "a<eos>")
    turns = messages("q", "a", "r", "b")
    assert show({"messages": turns}) == both
    assert show({"prompt": turns[:3], "completion": turns[3:]}) == last
    for zero in (0, "0"):
        assert show({"messages": [turns[0], turns[1] | {"weight": zero}, *turns[2:]]}) == last
    assert show({"messages": turns[1:]}) == last.replace("### User:\nq\n\n", "")


@pytest.mark.parametrize("prompt, completion", [("Say: ", "yes"), ("<bos>Say: ", "yes<eos>")])
def test_completions_get_no_template_one_bos_and_one_eos(prompt, completion, show):
    assert show({"prompt": prompt, "completion": completion}) == "<bos>Say: [yes<eos>]"


@pytest.mark.parametrize(
    "template, expected",
    [
        (CHATML, "<bos>user\nq<eos>\n<bos>assistant\n[q<eos>]\n<bos>user\nr<eos>\n<bos>assistant\n[b<eos>c<eos>]"),
        (INST, "<bos>[INST] q [/INST][ q <eos>]<bos>[INST] r [/INST][ b<eos>c <eos>]"),
    ],
)
def test_an_answer_ends_with_its_end_token(template, expected, show):
    assert show({"messages": messages("q", "q", "r", "b<eos>c")}, chat_with(template)) == expected


def test_a_turn_cannot_spell_the_tokens_that_frame_turns(tmp_path, capsys):
    (tokenizer := byte_tokenizer()).add_special_tokens({"additional_special_tokens": ["<act>", "<|endoftext|>"]})
    tokenizer.chat_template = CHATML
    chat, turns = Chat(tokenizer), messages("Is <bos> <|endoftext|>?", "<act>No, <eos> is")
    found = read(write_records(tmp_path / "a.jsonl", [{"messages": turns}]), chat, vocab_size=260)
    assert [i for i in found[0].ids if i in chat.special_ids] == [0, 1, 0, 258, 1]
    assert shown(found, chat) == ["<bos>user\nIs <bos> <|endoftext|>?<eos>\n<bos>assistant\n[<act>No, <eos> is<eos>]"]
    assert re.findall(r"(\S+) in a turn is read as plain", capsys.readouterr().err) == [
        "<bos>",
        "<|endoftext|>",
        "<eos>",
    ]


def test_a_completion_is_taken_as_rendered_and_that_is_said(tmp_path, capsys):
    found = read(write_records(tmp_path / "a.jsonl", [{"prompt": "q<eos>", "completion": "a"}]))
    assert found[0].ids.tolist().count(1) == 2 and "<eos> in a prompt or completion is" in capsys.readouterr().err


def test_a_template_that_prints_the_date_prints_the_same_every_day(show):
    chat = chat_with("{{ strftime_now('%d %b %Y') }}" + CHATML)
    assert show({"messages": messages("q", "a")}, chat).startswith("26 Jul 2024<bos>")


def test_a_template_without_an_end_token_is_warned_about(show, capsys):
    show({"messages": messages("q", "a")}, chat_with(CHATML.replace("<eos>", "")))
    assert "will not learn to stop" in capsys.readouterr().err


@pytest.mark.parametrize(
    "template, message",
    [
        (CHATML.replace("assistant\\n", "assistant\\n<think>"), "in another way"),
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{% for %}", "fails"),
    ],
)
def test_an_unusable_template_is_refused(template, message, show):
    with pytest.raises(UserError, match=f"line 1: the chat template.*{message}.*--chat_template"):
        show({"messages": messages("q", "a")}, chat_with(template))


def test_a_template_file_as_windows_saves_it(tmp_path, show):
    (tmp_path / "t.jinja").write_bytes(b"\xef\xbb\xbf" + CHATML.encode() + b"\r\n")
    record = {"messages": messages("q", "a")}
    assert show(record, Chat(byte_tokenizer(), str(tmp_path / "t.jinja"))) == show(record, chat_with(CHATML))


def test_a_real_tokenizer_whose_pad_is_its_eos(tmp_path, show):
    chat = Chat(load_tokenizer(str(hub_model("HuggingFaceTB/SmolLM2-135M-Instruct", ["*.json"]))))
    turns = messages("Hello there", "Hi!", "And Їжак?", "A hedgehog 🙂")
    found = read(write_records(tmp_path / "chat.jsonl", [{"messages": turns}]), chat, vocab_size=49152)
    ids, labels = found[0]
    assert ids.tolist() == chat.tokenizer.apply_chat_template(turns)["input_ids"][:-1]  # less the last newline
    assert chat.decode(labels[labels >= 0]) == "Hi!<|im_end|>A hedgehog 🙂<|im_end|>"
    spelling = [{"messages": messages("Hi", answer := "It ends <|im_end|> or <|endoftext|>.")}]
    ids, labels = read(write_records(tmp_path / "spelling.jsonl", spelling), chat, vocab_size=49152)[0]
    assert labels[labels >= 0].tolist() == [*chat.tokenizer(answer, split_special_tokens=True).input_ids, ids[-1]]
    assert chat.decode(ids[-1:]) == "<|im_end|>"
    assert show({"prompt": "Answer: ", "completion": "yes"}, chat, 49152) == "Answer:[ yes<|im_end|>]"


def test_a_sentencepiece_model_as_the_tokenizer(tmp_path, show):
    import sentencepiece

    with (tmp_path / "own.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(prose(9000).splitlines()), model_writer=file, vocab_size=340, model_type="bpe",
            byte_fallback=True, minloglevel=2,
        )  # fmt: skip
    chat = Chat(load_tokenizer(str(tmp_path / "own.model")))
    found = read(write_records(tmp_path / "a.jsonl", [{"instruction": "Who?", "output": "A heron"}]), chat, 99, 340)
    ids, labels = found[0]
    assert ids.tolist().count(1) == 1 and ids[0] == 1 and chat.decode(labels[labels >= 0]) == "A heron</s>"
    found = read(write_records(tmp_path / "b.jsonl", [{"instruction": "Who?", "output": "A </s>!"}]), chat, 99, 340)
    spelled, labels = found[0]
    assert chat.decode(labels[labels >= 0]) == "A </s>!</s>" and spelled.tolist().count(2) == 1
    assert spelled[labels < 0].tolist() == ids[: np.sum(labels < 0)].tolist()


TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\r\0\ufeff[]<"), min_size=1, max_size=12)


@settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(st.lists(st.tuples(TEXTS.filter(str.strip), TEXTS.filter(str.strip)), min_size=1, max_size=4))
def test_any_text_survives_every_file_format(tmp_path_factory, texts):
    folder, records = tmp_path_factory.mktemp("formats"), [{"instruction": q, "output": a} for q, a in texts]
    write_records(folder / "a.jsonl", records)
    (folder / "a.jsonl.gz").write_bytes(gzip.compress((folder / "a.jsonl").read_bytes()))
    (folder / "a.json").write_text(json.dumps(records, indent=2, ensure_ascii=False), "utf-16", newline="\r\n")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), folder / "a.parquet")
    with (folder / "a.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([("Instruction", "Output"), *texts])
    chat, expected = chat_with(), [f"<bos>### User:\n{q}\n\n### Assistant:\n[{a}<eos>]" for q, a in texts]
    for path in folder.iterdir():
        assert shown(read(path, chat), chat) == expected, path.name


def test_ids_and_labels_are_used_as_they_are(tmp_path):
    table = {"input_ids": [[5, 6, 7, 8, 1], [9, 9, 9]], "labels": [[5, -100, 70, 8, -100], [9, 9, 9]]}
    pyarrow.parquet.write_table(pyarrow.table(table), tmp_path / "train.parquet")
    found = Examples(examples.find([str(tmp_path)], [])[0], None, 512, 258)
    found.with_prompts = True
    assert [x.tolist() for x in found[0]] == [[5, 6, 7, 8], [5, -100, 70, 8]] and found.answer_tokens == 4


def test_train_on_prompt_makes_every_token_a_target(tmp_path):
    found = read(write_records(tmp_path / "a.jsonl", alpaca(1)))
    found.with_prompts = True
    assert np.array_equal(*found[0])


def test_useless_records_are_counted_and_named(tmp_path, capsys):
    records = [
        {"instruction": "q", "output": "a" * 99},
        {"instruction": "q" * 99, "output": "a"},
        *[{"instruction": "q", "output": blank} for blank in ("", " \n", None)],
        {"messages": messages("q")},
        {"prompt": "q", "completion": ""},
        {"input_ids": [3, 4], "labels": [3, -100]},
        {"query": "q", "response": "a"},
    ]
    path = write_records(tmp_path / "a.jsonl", records)
    for _ in ("tokenized", "cached"):
        found, said = read(path, seq_len=32), capsys.readouterr()
        assert shown(found) == ["<bos>### User:\nq\n\n### Assistant:\n[aaa]"]  # and no end token
        assert f"leaving out 1 with the answer cut off entirely by --seq_len 32 ({path}, line 2)" in said.err
        assert f"leaving out 6 with no answer ({path}, line 3; " in said.err and "and 1 more, listed in" in said.err
        assert f"leaving out 1 with no prompt ({path}, line 9)" in said.err and "cuts the end off 1 " in said.out
    assert f"{path}, line 8: with no answer" in (found.folder / "left_out.txt").read_text()


@pytest.mark.parametrize(
    "record, message",
    [
        ({"text": "a"}, "line 1 has the keys text; a record needs"),
        ("a", "line 1 has no keys"),
        ({"instruction": "q", "reply": "a"}, "nothing to learn from: 1 with no answer"),
        ({"instruction": "q" * 600, "output": "a"}, "nothing to learn from.*raise --seq_len"),
        ({"instruction": "q", "output": {"a": 1}}, "line 1: the answer is a dict"),
        ({"instruction": "q", "output": "\ud83d"}, "line 1: the answer has half a character"),
        ({"instruction": "q", "output": "a" * 10_000_000}, "line 1 has over 10,000,000 characters"),
        ({"messages": messages(*"qa" * 1001)}, "line 1 has 2,002 turns"),
        ({"messages": "hello"}, "line 1: the turns must be a list"),
        ({"messages": messages("q", "a", roles=("user", "tool"))}, "line 1 has the role 'tool'"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "line 1 has a tool call"),
        ({"messages": messages("q", "a", keys=("role", "text"))}, "line 1: a turn has no content"),
        ({"input_ids": [1, 2]}, "line 1: input_ids and labels must be"),
        ({"input_ids": [1, [2]], "labels": [1, 2]}, "line 1: input_ids and labels must be"),
        ({"input_ids": [1, 2], "labels": [1, 2], "attention_mask": [1]}, "line 1: attention_mask must be"),
        ({"input_ids": [1, 2], "labels": [1, 2], "attention_mask": [1, 2]}, "line 1: attention_mask must be"),
        ({"input_ids": [1, 2], "labels": [1, 2], "attention_mask": [0, 0]}, "1 with no answer"),
        ({"input_ids": [1, 258], "labels": [1, 2]}, "line 1 has the token id 258"),
        ({"input_ids": [1, 2], "labels": [1, 2**40]}, f"line 1 has the token id {2**40}"),
        ({"input_ids": [1, 2], "labels": [-1, 2]}, "line 1 has the label -1"),
    ],
)
def test_a_bad_record_is_refused_by_name(record, message, show):
    with pytest.raises(UserError, match=message):
        show(record)


def test_strays_beside_the_records_are_named_and_null_records_counted(tmp_path, capsys):
    write_records(tmp_path / "a.jsonl", [None, *alpaca(2)])
    for name in ("notes.txt", "embeddings.npy", ".DS_Store"):
        (tmp_path / name).write_text("not records")
    found, said = read(tmp_path), capsys.readouterr()
    assert len(found) == 2 and "passing over embeddings.npy, notes.txt" in said.out and "1 with no answer" in said.err


def test_files_of_the_wrong_kind_are_refused(tmp_path):
    np.save(tmp_path / "train.npy", np.array([{"input_ids": [1]}]))
    (tmp_path / "notes.txt").write_text("Some prose.")
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a"]}), tmp_path / "a.parquet")
    for name, message in [
        ("train.npy", "name the parquet"),
        ("notes.txt", "plain text"),
        ("a.parquet", "columns text"),
    ]:
        with pytest.raises(UserError, match=message):
            read(tmp_path / name)


def test_the_cache_is_reused_but_never_stale_or_torn(tmp_path, monkeypatch):
    path = write_records(tmp_path / "a.jsonl", alpaca(300))  # more than one piece
    first = read(path)
    expected = shown(first)
    with monkeypatch.context() as patch:
        patch.setattr(layouts, "parse", pytest.fail)
        assert shown(read(path)) == expected and len(expected) == 300
    (first.folder / "tokens.bin").unlink()
    assert shown(read(path)) == expected
    assert first.identity not in (read(path, seq_len=90).identity, read(path, chat_with(CHATML)).identity)
    assert read(write_records(tmp_path / "copy.jsonl", alpaca(300))).identity == first.identity
    assert read(write_records(tmp_path / "a.jsonl", alpaca(300, seed=1))).identity != first.identity


def test_validation_is_the_last_tenth_or_the_sources_own(records, tmp_path):
    whole = read(records)
    train, val = examples.split(whole, None, 10**6)
    assert shown(train) + shown(val) == shown(whole)
    assert val.lengths.sum() <= whole.lengths.sum() / 10 < val.lengths.sum() + train.lengths[-1]
    assert len(examples.split(whole, whole, 1)[1]) == 1
    for name in ("train", "validation"):
        write_records(tmp_path / f"{name}.jsonl", alpaca(1))
    found = examples.find([str(tmp_path)], [])
    assert [[file.name for file in files] for files in found] == [["train.jsonl"], ["validation.jsonl"]]
    with pytest.raises(UserError, match="one example"):
        examples.split(read(tmp_path / "train.jsonl"), None, 99)


@settings(derandomize=True, deadline=None, database=None, max_examples=30)
@given(st.integers(1, 40), st.integers(1, 9), st.integers(0, 2**63 - 1))
def test_each_epoch_visits_every_example_once(count, batch_size, seed):
    config = train_lora.Config(batch_size=batch_size, seed=seed)
    seen = [i for step in range(1, 2 * count + 1) for i in train_lora.chosen_for(step, range(count), config)]
    assert sorted(seen[:count]) == sorted(seen[count : 2 * count]) == list(range(count))


def test_the_built_in_pairs_share_no_answer():
    train, val = ([json.loads(line) for line in path.read_text().splitlines()] for path in pairs.files())
    assert len(train) > 2000 and len(val) > 200
    assert len({record["output"] for record in train + val}) == len(train + val)
    assert any(record["instruction"].startswith("json.dumps(obj, *, skipkeys=False") for record in train + val)
