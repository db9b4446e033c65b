"""The sprint fits itself to the text's alphabet and length."""

import json
import shutil

import numpy as np
import pytest
from gpt2_support import SCRIPT, train

import train_gpt2_muon as script
from common.console import UserError
from support import curve, hanzi, launch, prose, rows


def settled(folder, text, **flags):
    (path := folder / "text.txt").write_text(text, encoding="utf-8")
    config = script.Config(preset="sprint", data=path, device="cpu", **flags)
    data = script.fit_sprint(config, script.starting_weights(config))
    return script.resolve(config), data


def test_it_looks_four_letters_back_when_each_is_two_bytes(tmp_path):
    """A loop of 500 random letters, in which four nearly fix the next. Without context they take 1.5 bits a byte."""
    loop = "".join(np.random.default_rng(0).choice([chr(0x430 + i) for i in range(8)], 500))
    (text := tmp_path / "cyrillic.txt").write_text(100 * loop, encoding="utf-8")
    assert curve(train(tmp_path / "run", str(text), preset="sprint", steps=None), "val_bpb")[-1] < 0.5


def test_it_does_not_learn_a_short_text_by_heart(tmp_path):
    """Eight equally likely letters take 3 bits each. A model that recites its training text does far worse."""
    (text := tmp_path / "noise.txt").write_text("".join(np.random.default_rng(0).choice([*"abcdefgh"], 20_000)))
    assert curve(train(tmp_path / "run", str(text), preset="sprint", steps=None), "val_bpb")[-1] < 3.15


@pytest.mark.parametrize("size", [1000, 30_000, 100_000, 370_000, 700_000, 800_000])
@pytest.mark.parametrize("nodes", [{}, dict(num_nodes=2, master_ip="127.0.0.1")])
def test_it_makes_at_most_one_pass_and_leaves_little_of_a_short_text_unread(tmp_path, size, nodes):
    config, data = settled(tmp_path, "x" * size, **nodes)
    step = config.total_batch * config.num_nodes
    assert config.steps == 1 or config.steps * step < len(data.train)
    assert (config.steps, config.total_batch) == (56, 8192) or (config.steps + 1) * step >= len(data.train)
    assert config.steps >= 28 or config.total_batch == 512
    assert config.total_batch % (8 * config.seq_len) == 0  # whatever the ranks, so that a run resumes on others


def test_typed_flags_win_and_a_longer_run_keeps_the_batch(tmp_path):
    def sizes(**flags):
        config, _ = settled(tmp_path, "x" * 100_000, **flags)
        return config.steps, config.total_batch, config.seq_len

    assert sizes() == (43, 2048, 256) and sizes(steps=500) == sizes(tokens=500 * 2048) == (500, 2048, 256)
    assert sizes(total_batch=4096) == (21, 4096, 512) and sizes(seq_len=128) == (43, 2048, 128)
    assert sizes(total_batch=1536) == (56, 1536, 128) and sizes(total_batch=128) == (56, 128, 64)
    assert [sizes(total_batch=n)[2] for n in (6144, 8192, 9216, 12288, 66560)] == [512, 1024, 1024, 1024, 1024]
    assert sizes(seq_len=100) == (37, 2400, 100) and sizes(seq_len=1024) == (10, 8192, 1024)


def test_a_large_alphabet_widens_it(tmp_path):
    config, data = settled(tmp_path, hanzi(600, 800))
    assert data.vocab_size == 861 and config.preset == "sprint-wide"
    assert all(getattr(config, name) == value for name, value in script.PRESETS["sprint-wide"].items())
    assert settled(tmp_path, hanzi(600, 5), n_embd=48)[0].n_embd == 48
    assert settled(tmp_path, hanzi(600, 5), mlp_width=0, own_data=True)[0].mlp_width == 64
    assert settled(tmp_path, hanzi(600, 5), tokenizer="bytes", vocab_size=1024)[0].preset == "sprint"


def test_a_large_alphabet_that_is_little_used_only_splits_its_softmax(tmp_path):
    config, data = settled(tmp_path, text := hanzi(600, 5) + "x" * 30_000)
    assert (data.vocab_size, config.preset, config.common_ids) == (861, "sprint", 512)
    assert settled(tmp_path, text, common_ids=0)[0].common_ids == 0


@pytest.mark.parametrize("flag", [dict(softcap=2.0), dict(attention=True), dict(common_ids=100)])
def test_what_the_starting_model_has_turned_off_cannot_be_typed_on(tmp_path, text_file, flag):
    start = train(tmp_path / "start", str(text_file), preset="sprint", steps=1)
    with pytest.raises(UserError, match=f"--{next(iter(flag))} is .* in --init_from's model"):
        train(tmp_path / "run", str(text_file), preset="sprint", init_from=str(start), **flag)


def test_flags_are_checked_against_the_fitted_sizes(tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text(hanzi(600, 800), encoding="utf-8")
    train(tmp_path, str(text), preset="sprint", steps=None, dry_run=True, n_head=32, total_batch=256, stop_at=100)
    assert "warning" not in capsys.readouterr().err
    text.write_text("x" * 100_000)
    train(tmp_path, str(text), preset="sprint", steps=None, dry_run=True, stop_at=60)
    said = capsys.readouterr()
    assert "shortened to one pass" in said.out and "past the last step, 43" in said.err


def test_bare_weights_never_get_a_new_alphabet(tmp_path):
    (text := tmp_path / "first.txt").write_text(hanzi(300, 9), encoding="utf-8")
    run = train(tmp_path / "run", str(text), preset="sprint")
    bare = str(shutil.copytree(next((run / "checkpoints").glob("step_*")), tmp_path / "a" / "b" / "bare"))
    assert settled(tmp_path, hanzi(301, 9), init_from=bare)[1].tokenizer.kind == "bytes"
    with pytest.raises(UserError, match="has no alphabet"):
        settled(tmp_path, hanzi(301, 9), init_from=bare, tokenizer="alphabet")
    later = train(tmp_path / "later", str(text), preset="sprint", init_from=bare, tokenizer=str(run), val_every=9)
    assert curve(later, "val_bpb")[0] == curve(run, "val_bpb")[-1]


@pytest.mark.parametrize("method", [dict(btm=True), dict(own_data=True, master_ip="127.0.0.1")])
def test_nodes_with_their_own_texts_agree(tmp_path, method):
    first, second = (settled(tmp_path, text, num_nodes=2, **method)[0] for text in (hanzi(600, 5), prose(200_000)))
    assert first.values() == second.values()


def test_a_wide_run_resumes_samples_and_trains_on_with_other_characters(tmp_path):
    (text := tmp_path / "text.txt").write_text(hanzi(300, 120), encoding="utf-8")
    run, words = tmp_path / "run", ["--preset=sprint", f"--data={text}", "--device=cpu", "--sample_tokens=0"]
    launch(SCRIPT, *words, f"--out_dir={run}")
    assert rows(run)[-1]["step"] == 63 and curve(run, "val_bpb")[-1] < 0.1
    assert hanzi(15, 1)[5:] in launch("tools/sample.py", run, "--prompt", hanzi(5, 1), "--temperature=0").stdout
    train(run, str(text), preset="sprint", steps=65, val_tokens=None)
    assert [row["step"] for row in rows(run)][-2:] == [63, 65]
    (other := tmp_path / "other.txt").write_text(hanzi(330, 9), encoding="utf-8")
    later = train(tmp_path / "later", str(other), preset="sprint", init_from=str(run), val_data=text, val_every=9)
    assert curve(later, "val_bpb")[0] < 0.1


def test_a_starting_model_that_does_not_name_its_softmax_has_a_plain_one(tmp_path):
    (text := tmp_path / "text.txt").write_text(hanzi(300, 9), encoding="utf-8")
    run = train(tmp_path / "run", str(text), preset="sprint", common_ids=0)
    record = json.loads((run / "config.json").read_text())
    del record["flags"]["common_ids"]
    (run / "config.json").write_text(json.dumps(record))
    later = train(tmp_path / "later", str(text), preset="sprint", init_from=str(run), val_every=9)
    assert curve(later, "val_bpb")[0] == curve(run, "val_bpb")[-1]
