"""Whole runs: learning, export, resume, ranks, bad clips, uploads and tools/transcribe.py."""

import base64
import http.server
import json
import math
import os
import shutil
import signal
import sqlite3
import threading
from pathlib import Path
from unittest.mock import patch

import jiwer
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from asr_support import encoded, read_lines, record, save_model, train, write_manifest

import train_asr_finetune as asr
from common.console import Interrupted, UserError
from data import audio, builtin_speech
from support import curve, launch, rows
from tools import transcribe

TOKEN = "hf_" + "t" * 34


def through_the_pipeline(export, paths):
    pipeline = transformers.pipeline("automatic-speech-recognition", model=str(export), device="cpu")
    assert len(pipeline.tokenizer) == pipeline.model.lm_head.out_features
    return [pipeline(audio.read(audio.Sound(path)))["text"] for path in paths]


def transcripts(tmp_path, run, *data, **flags):
    flags |= dict(run=str(run), data=tuple(map(str, data)), out=str(tmp_path / "out"), precision="fp32")
    transcribe.main(transcribe.Config(**flags))
    return read_lines(tmp_path / "out")


class Hub(http.server.BaseHTTPRequestHandler):
    """What the real client asks of the Hub to create a repository and commit to it, with weights through LFS."""

    def do_GET(self):
        may_not = self.path.endswith("/auth-check/write") and self.headers["Authorization"] != f"Bearer {TOKEN}"
        self.answer({"id": "me/voice", "private": True}, 403 if may_not else 200)

    def do_PUT(self):
        self.server.blobs[self.path[1:]] = self.rfile.read(int(self.headers["Content-Length"]))
        self.answer({})

    def do_POST(self):
        body, home = self.rfile.read(int(self.headers["Content-Length"])), f"http://{self.headers['Host']}"
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.answer({"error": "Invalid credentials"}, 401)
        elif self.path == "/api/repos/create":
            self.server.created = json.loads(body)
            self.answer({"url": f"{home}/me/voice"})
        elif "/preupload/" in self.path:
            modes = {
                f["path"]: "lfs" if f["path"].endswith("tensors") else "regular" for f in json.loads(body)["files"]
            }
            self.answer(
                {"files": [{"path": p, "uploadMode": mode, "shouldIgnore": False} for p, mode in modes.items()]}
            )
        elif self.path.endswith("/objects/batch"):
            objects = json.loads(body)["objects"]
            self.answer({"objects": [o | {"actions": {"upload": {"href": f"{home}/{o['oid']}"}}} for o in objects]})
        elif not self.server.has_failed:
            self.server.has_failed = True
            self.answer({"error": "out of storage"}, 403)
        else:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] != "header"]
            self.server.files = {
                f["path"]: self.server.blobs.get(f.get("oid")) or base64.b64decode(f["content"]) for f in files
            }
            self.answer({"commitUrl": f"{home}/me/voice/commit/{'0' * 40}", "commitOid": "0" * 40})

    def answer(self, value, status=200):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body := json.dumps(value).encode())))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hub():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.blobs, server.has_failed, server.url = {}, False, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_the_command_learns_scores_uploads_and_transcribes(tmp_path, hub):
    run, (_, val) = tmp_path / "my run", builtin_speech.tone_manifests()
    other = record(tmp_path / "other", 3, seed=5)
    env = dict(HF_ENDPOINT=hub.url, HF_TOKEN=TOKEN, HF_HUB_DISABLE_XET="1", HF_HOME=str(tmp_path / "hf"))
    flags = (
        "--preset smoke --steps 90 --batches-per-step 1 --no-augment --lr 5e-3 --val_every 15 --keep_last 1 --lm train"
    )
    flags += " --batch_seconds 6 --hub-repo me/voice --hub-path v1 --trackio voices"
    done = launch("train_asr_finetune.py", *flags.split(), "--val_data", val, other, "--out_dir", run, env=env)

    wers, last, found = curve(run, "val_wer"), rows(run, "val_wer")[-1], read_lines(run / "hypotheses.jsonl")
    assert wers[0] > 0.9 and wers[-1] < 0.3 and max(curve(run, "padding")) < 0.1 and (run / "loss.png").exists()
    for scope, part in (("", found), (f"/{val}", found[:8]), (f"/{other}", found[8:])):
        pair = [[row[key] for row in part] for key in ("reference", "text")]
        assert (last[f"val_wer{scope}"], last[f"val_cer{scope}"]) == (jiwer.wer(*pair), jiwer.cer(*pair))
    assert f"{other}: loss" in done.stdout and "' -> '" in done.stdout
    previews = read_lines(run / "audio_previews/manifest.jsonl")
    assert [
        len(audio.read(audio.Sound(str(run / "audio_previews" / row["audio_filepath"])))) / 16000 for row in previews
    ] == [row["duration"] for row in previews]
    assert len(previews) == 2 and all("".join(row["pieces"]).replace("|", " ") == row["text"] for row in previews)
    assert json.loads((run / "split_audit.json").read_text())["validation"]["sources"][str(other)]["clips"] == 3

    assert hub.created["name"] == "voice" and (hub.created.get("private") or hub.created["visibility"] == "private")
    assert hub.files == {f"v1/{path.name}": path.read_bytes() for path in (run / "export").iterdir()}
    assert "the upload to me/voice failed" in done.stderr and not list(run.glob(".upload*"))
    assert not any(TOKEN.encode() in path.read_bytes() for path in run.rglob("*") if path.is_file())
    with sqlite3.connect(run / "trackio/voices.db") as database:
        assert database.execute("select max(step) from metrics").fetchone() == (90,)

    # 70 s in three windows, a file that is too short for a frame, and one that is no audio.
    clips, folder = [row for row in found if row["text"] == row["reference"]] * 8, tmp_path / "нові"
    folder.mkdir()
    long = np.concatenate([audio.read(audio.Sound(row["path"])) for row in clips])
    for name, content in {
        "a.flac": encoded(long, 22050, 2, format="FLAC"),
        "b.wav": encoded(long[:99]),
        "c.mp3": b"?",
    }.items():
        (folder / name).write_bytes(content)
    done = launch("tools/transcribe.py", run, folder, other, "--beam", 1, status=2)
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    letters = ["".join(text.split()) for text in (" ".join(row["text"] for row in clips), lines[0]["text"])]
    assert len(long) > 50 * 16000 and jiwer.cer(*letters) < 0.2
    assert lines[1]["text"] == "" and lines[2]["error"].startswith("corrupt") and len(lines) == 6
    assert "WER " in done.stderr and "1 of 6 recordings could not be read" in done.stderr
    again = transcripts(tmp_path, run / "checkpoints/step_00000090", val, other)  # with the run's language model
    assert [row["text"] for row in again] == [row["text"] for row in found]


def test_a_login_that_can_only_read_fails_before_training(tmp_path, hub, monkeypatch, corpus):
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
    monkeypatch.setenv("HF_TOKEN", "wrong")
    with pytest.raises(UserError, match=r"--hub_repo me/voice.*hf auth login"):
        train(tmp_path / "run", hub_repo="me/voice", **corpus)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("preset", "asked", "used"), [("smoke", "", 1), ("smoke", "2", 2), ("cpu", "", 2)])
def test_the_smoke_model_takes_one_thread_unless_told(tmp_path, corpus, monkeypatch, request, preset, asked, used):
    seen, backward, usual = [], asr.backward, torch.get_num_threads()
    monkeypatch.setattr(asr, "backward", lambda *args: seen.append(torch.get_num_threads()) or backward(*args))
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    request.addfinalizer(lambda: torch.set_num_threads(usual))
    torch.set_num_threads(2)
    train(tmp_path / "run", preset=preset, model=asr.TINY, device="cpu", steps=1, **corpus)
    assert seen == [used] and torch.get_num_threads() == 2


def test_only_a_small_model_goes_without_onednn_and_its_losses_are_the_same(tmp_path, corpus, monkeypatch):
    states, backward = [], asr.backward
    monkeypatch.setattr(asr, "backward", lambda *args: states.append(torch.backends.mkldnn.enabled) or backward(*args))
    small = train(tmp_path / "small", steps=2, **corpus)
    monkeypatch.setattr("common.devices.ONEDNN_PARAMETERS", 1000)
    large = train(tmp_path / "large", steps=2, **corpus)
    assert states == [False, False, True, True]
    assert curve(small) == pytest.approx(curve(large), rel=1e-4)


@pytest.mark.parametrize(
    ("family", "letters", "flags"),
    [
        ("wav2vec2-bert", None, {"tokenizer": "sentencepiece", "vocab_size": 16, "adapter": False}),
        ("wav2vec2", "FEDCBA", {}),
        ("hubert", "abcdef", {"tokenizer": "char"}),
        ("wavlm", None, {"freeze_front_end": False}),
    ],
)
def test_the_pipeline_gives_our_transcripts_for_every_family(tmp_path, corpus, family, letters, flags):
    """After so little training the output is rich noise, in which any difference shows."""
    model = save_model(tmp_path / "model", family, letters)
    if family == "hubert":  # published as a state dict only
        torch.save(safetensors.torch.load_file(f"{model}/model.safetensors"), f"{model}/pytorch_model.bin")
        os.remove(f"{model}/model.safetensors")
    run = train(tmp_path / "run", model=model, steps=1, lr=1e-5, **corpus, **flags)
    found = read_lines(run / "hypotheses.jsonl")
    theirs = through_the_pipeline(run / "export", [row["path"] for row in found])
    assert [row["text"] for row in transcripts(tmp_path, run, *corpus["val_data"], normalise=False)] == theirs
    assert [asr.Normaliser()(text) for text in theirs] == [row["text"] for row in found] and all(theirs)
    assert [
        row["text"] for row in transcripts(tmp_path, run / "checkpoints", *corpus["val_data"], normalise=False)
    ] == theirs
    for name, start in (("onward", {"model": str(run / "export")}), ("again", {"init_from": str(run), "model": model})):
        later = train(tmp_path / name, steps=0, batch_seconds=50.0, **corpus, **start)
        assert curve(later, "val_loss") == pytest.approx(curve(run, "val_loss"), rel=1e-5)


def test_a_run_on_a_cpu_takes_the_quick_dropout_and_its_export_does_not_name_it(tmp_path, corpus):
    with patch.object(asr, "drop", wraps=asr.drop) as drop:
        run = train(tmp_path, device="cpu", steps=1, dropout=0.1, **corpus)
    assert {(call.args[0].ndim, call.args[1]) for call in drop.call_args_list} == {(3, 0.1), (4, 0.1)}
    assert "quick_dropout" not in (run / "export/config.json").read_text()


def test_compile_auto_leaves_even_a_long_run_on_a_cpu_uncompiled(tmp_path, corpus):
    run = train(tmp_path, device="cpu", compile=None, steps=10**8, stop_at=1, **corpus)
    assert "compile: off" in (run / "log.txt").read_text()


def test_an_edit_that_trains_nothing_leaves_the_model_that_the_tools_load(tmp_path, corpus, monkeypatch, capsys):
    def described():
        return [(run / name / "config.json").read_text() for name in ("tokenizer", "export")]

    def launch_with(steps, **edit):
        def read_shape(*args):
            (shape := original(*args)).update(edit)
            return shape

        monkeypatch.setattr(asr, "read_shape", read_shape)
        train(run, steps=steps, **corpus)

    run, original = train(tmp_path / "run", steps=1, **corpus), asr.read_shape
    before = described()
    (script := tmp_path / "train_asr_finetune.py").write_text("edited")
    monkeypatch.setattr(asr, "__file__", str(script))
    with pytest.raises(UserError, match="does not fit"):
        launch_with(2, num_hidden_layers=1)
    launch_with(1, hidden_act="relu")
    assert described() == before and "before the script was edited" in capsys.readouterr().err
    launch_with(2, hidden_act="relu")
    assert [json.loads(text)["hidden_act"] for text in described()] == ["relu", "relu"]


def test_a_stop_a_signal_and_a_damaged_checkpoint_all_resume_exactly_in_mid_epoch(tmp_path, corpus):
    flags = corpus | dict(
        steps=9, dropout=0.1, layerdrop=0.2, speed_perturb=0.1, tokenizer="sentencepiece", save_every=1
    )
    whole, parts = train(tmp_path / "whole", **flags), train(tmp_path / "parts", stop_at=2, workers=2, **flags)
    rate = asr.learning_rate
    with (
        patch.object(
            asr, "learning_rate", lambda c, done: (done == 5 and signal.raise_signal(signal.SIGTERM)) or rate(c, done)
        ),
        pytest.raises(Interrupted, match="saved step 6"),
    ):
        train(parts, **flags)
    (parts / "checkpoints/step_00000006/model-00000.safetensors").write_bytes(b"torn")
    with patch.object(asr, "train_sentencepiece", side_effect=AssertionError):
        train(parts, cache_dir=str(tmp_path / "cold"), **flags)
    assert curve(parts, "epoch")[1] % 1 and curve(whole, "epoch")[-1] > 1
    assert all(curve(parts, key) == curve(whole, key) for key in ("loss", "lr", "epoch", "tokens", "val_loss"))
    assert (parts / "export/model.safetensors").read_bytes() == (whole / "export/model.safetensors").read_bytes()
    other = save_model(tmp_path / "model", "wav2vec2-bert")
    for name, value in dict(batch_seconds=3.0, vocab_size=12, model=other, data=corpus["val_data"]).items():
        with pytest.raises(UserError, match=f"another run: .*{name}"):
            train(parts, **flags | {name: value})


def test_neither_a_signal_in_validation_nor_a_disk_that_goes_loses_a_step(tmp_path, corpus):
    flags = dict(data=(str(record(tmp_path / "disk", 8)),), val_data=corpus["val_data"], steps=6, val_every=3)
    whole, run, listen, rate = train(tmp_path / "whole", **flags), tmp_path / "run", asr.listen, asr.learning_rate
    train(run, stop_at=1, **flags)
    with (
        patch.object(asr, "listen", lambda *arguments: signal.raise_signal(signal.SIGTERM) or listen(*arguments)),
        pytest.raises(Interrupted, match="saved step 3"),
    ):
        train(run, **flags)
    assert len(curve(run, "val_wer")) == 1

    def unmount_in_step_5(config, done):
        if done == 4:
            (tmp_path / "disk").rename(tmp_path / "away")
        return rate(config, done)

    with patch.object(asr, "learning_rate", unmount_in_step_5), pytest.raises(UserError, match="clips tried have gone"):
        train(run, **flags)
    assert (run / "checkpoints/step_00000005").exists() and not (run / "checkpoints/step_00000006").exists()
    (tmp_path / "away").rename(tmp_path / "disk")
    train(run, **flags)
    assert all(curve(run, key) == curve(whole, key) for key in ("loss", "val_loss", "skipped_clips"))

    (folder := tmp_path / "new").mkdir()
    (folder / "empty.jsonl").touch()
    for count in (1, 2):  # the first output is not taken for the folder's listing
        shutil.copy(tmp_path / f"disk/{count}.wav", folder)
        transcribe.main(transcribe.Config(run=str(run), data=(str(folder),), out=str(folder / "out.jsonl")))
        assert [list(row) for row in read_lines(folder / "out.jsonl")] == [["path", "text"]] * count


def test_the_best_checkpoints_are_kept_and_the_best_is_exported(tmp_path, corpus):
    evaluate, wers = asr.evaluate, iter([0.9, 0.5, 0.2, 0.6, 0.4, 0.7, 0.8])

    def scripted(*arguments):
        metrics, found = evaluate(*arguments)
        return metrics | {"val_wer": next(wers)}, found

    with patch.object(asr, "evaluate", scripted):
        for stop_at in (3, None):
            run = train(tmp_path, val_every=1, save_every=1, keep_last=1, stop_at=stop_at, **corpus)
    assert [int(path.name[5:]) for path in sorted((run / "checkpoints").iterdir())] == [2, 4, 6]
    best = safetensors.torch.load_file(run / "checkpoints/step_00000002/model-00000.safetensors")
    assert len({path.stat().st_mode for path in (run / "export").iterdir()}) == 1
    exported = safetensors.torch.load_file(run / "export/model.safetensors")
    assert all(torch.equal(best[f"model/{name}"], tensor) for name, tensor in exported.items())


def test_the_feature_cache_changes_nothing_between_a_miss_and_a_hit(tmp_path, corpus):
    flags = corpus | dict(feature_cache=True, cache_dir=str(tmp_path / "cache"), steps=3)
    cold, warm = (train(tmp_path / name, **flags) for name in ("cold", "warm"))
    assert curve(cold) == curve(warm) == pytest.approx(curve(train(tmp_path / "plain", steps=3, **corpus)), rel=1e-3)
    assert all(curve(cold, "cache_misses")) and not any(curve(warm, "cache_misses"))


BAD = {"corrupt": b"RIFF and no more", "silent": encoded(np.zeros(9000)), "empty": encoded(np.zeros(0))}
BAD |= {"overlong": encoded(np.sin(np.arange(31 * 16000))), "transcript too long": encoded(np.sin(np.arange(1700)))}


def spoil(folder, good, copies=1):
    """Each kind of bad clip, listed as lasting 9 s, so that it is alone in its batch."""
    listed = read_lines(manifest := record(folder, good))
    for i, (kind, content) in enumerate(list(BAD.items()) * copies):
        (folder / f"{kind} {i}.wav").write_bytes(content)
        listed.append({"audio_filepath": f"{kind} {i}.wav", "text": "cafe", "duration": 9})
    return (str(write_manifest(manifest, listed)),)


@pytest.mark.parametrize("prevalidate", [True, False])
def test_bad_clips_are_counted_named_and_skipped_until_they_are_over_a_fifth(tmp_path, corpus, prevalidate):
    flags = corpus | dict(prevalidate_audio=prevalidate, steps=None, epochs=1, batches_per_step=1)
    run = train(tmp_path / "run", **flags | dict(data=spoil(tmp_path / "few", 20)))
    skipped = read_lines(run / "skipped.jsonl")
    assert len(skipped) == 5 and all(row["reason"].startswith(Path(row["path"]).name[:-6]) for row in skipped)
    assert all(row["path"] in (run / "log.txt").read_text() for row in skipped)
    dropped = json.loads((run / "split_audit.json").read_text())["training"]["dropped"]
    assert sum(dropped.values()) == 5 * prevalidate and curve(run, "skipped_clips")[-1] == 5 * (not prevalidate)
    assert all(map(math.isfinite, curve(run))) and not any(
        curve(run, "nonfinite_steps") + curve(run, "unaligned_clips")
    )
    with pytest.raises(UserError, match=r"5 of 24 training clips cannot be used, which is over a fifth: .*1 corrupt"):
        train(tmp_path / "other", **flags | dict(data=spoil(tmp_path / "many", 19)))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, corpus):
    """Three batches a step, so one rank accumulates; and with bad clips, one is often left with none."""
    root = tmp_path_factory.mktemp("ranks")
    flags = dict(data=spoil(root / "few", 20), val_data=spoil(root / "val", 21), prevalidate_audio=False)
    flags |= dict(dropout=0.0, batches_per_step=3, steps=7, speed_perturb=0.1, batch_seconds=3.0)
    noisy = corpus | dict(dropout=0.1, layerdrop=0.5, grad_checkpoint=True, batches_per_step=1, steps=4, workers=1)
    train(root / "one", **flags)
    train(root / "relay", stop_at=2, **flags)
    runs = [("two", flags), ("relay", flags | {"stop_at": 5}), ("noisy", noisy), ("resumed", noisy | {"stop_at": 2})]
    runs += [("resumed", noisy), ("failing", flags | {"data": spoil(root / "many", 8)})]
    launch(
        "tests/asr/asr_ranks_worker.py", *(json.dumps(f | {"out_dir": str(root / name)}) for name, f in runs), ranks=2
    )
    train(root / "relay", **flags)
    return root


def test_several_ranks(ranks):
    """One test, so that its launch happens once however the tests are shared out."""
    for name in ("two", "relay"):  # one and two ranks give the same losses, also when a resume changes their number
        for key in ("loss", "grad_norm", "val_loss", "val_wer", "tokens", "skipped_clips", "val_skipped_clips"):
            assert curve(ranks / name, key) == pytest.approx(curve(ranks / "one", key), rel=1e-4), (name, key)
    assert curve(ranks / "two", "skipped_clips")[-1] >= 5 and curve(ranks / "two", "val_skipped_clips") == [3]
    assert curve(ranks / "resumed") == curve(ranks / "noisy")
    assert all("over a fifth" in (ranks / f"failing/error{rank}").read_text() for rank in (0, 1))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tokenizer": "pretrained"}, "has no CTC head"),
        ({"lm": "train", "beam": 1}, "--beam 1 is greedy"),
        ({"lm": "absent.arpa"}, "--lm absent.arpa is no file"),
        ({"max_seconds": 301}, "--max_seconds must be"),
        ({"max_seconds": 0.2}, "16 overlong"),
        ({"freeze_layers": 3}, "more than the model's 2"),
        ({"data": ("absent/",)}, "absent/ is no file or folder"),
        ({"tokenizer_path": __file__}, "is no SentencePiece model"),
    ],
)
def test_bad_flags_are_refused_before_there_is_a_run(tmp_path, corpus, flags, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path / "run", **corpus | flags)
    assert not (tmp_path / "run").exists()


def test_a_head_that_cannot_spell_the_text_and_a_model_that_lacks_weights_are_refused(tmp_path, corpus):
    model = save_model(tmp_path / "model", "wav2vec2", "ABCD")
    with pytest.raises(UserError, match=r"not in the vocabulary \('e' x.*--tokenizer char"):
        train(tmp_path / "run", model=model, **corpus)
    with pytest.raises(UserError, match="--keep_case cannot work"):
        train(tmp_path / "run", model=model, keep_case=True, **corpus)
    (tmp_path / "vocab.json").write_text(json.dumps({"<pad>": 0, "<unk>": 1, "|": 2, " ab": 3}))
    with pytest.raises(UserError, match=r"has no sentencepiece\.model"):
        train(tmp_path / "run", tokenizer_path=str(tmp_path / "vocab.json"), **corpus)
    shutil.copy(save_model(tmp_path / "deeper", "wav2vec2", num_hidden_layers=3) + "/config.json", model)
    with pytest.raises(UserError, match=r"lacks wav2vec2\.encoder\.layers\.2"):
        train(tmp_path / "run", model=model, **corpus)


def test_a_dry_run_holds_out_plans_and_warns_of_idle_flags(tmp_path, corpus, capsys):
    assert train(tmp_path / "run", data=corpus["data"], dry_run=True, lm_weight=1.0, batch_seconds=0.5) is None
    out, err = capsys.readouterr()
    assert "holding out" in out and "plan: 6 steps" in out and "parameters" in out and not (tmp_path / "run").exists()
    assert "--lm_weight has no effect" in err and "room for one clip only" in err
    model = asr.build_model(asr.Config(preset="smoke", **corpus))
    assert model.net.lm_head.out_features == 9
