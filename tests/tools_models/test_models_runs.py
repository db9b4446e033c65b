"""sample, evaluate and export on real runs of each language-model script, and of changed copies."""

import hashlib
import importlib.util
import json
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from models_support import compare_with_lm_eval

import train_dragon
import train_gpt2_muon
import train_lora
from common import checkpoints
from common.console import UserError
from common.state import Saved, load_weights
from data import prepare
from data import tokenizer as tokenizers
from support import ROOT, curve, hub_model, launch, prose, refusal
from tools import _native, evaluate, export, merge, sample
from tools._load import load
from tools._model_flags import ModelFlags

TEXTS = ["Їжак їсть ґрушу — «м’яко» 🙂👩‍👩‍👧", "  two spaces\n\n<|endoftext|> and </s> as text "]
SMALL = dict(preset="smoke", n_embd=32, n_layer=2, seq_len=32, total_batch=128, val_tokens=200, sample_tokens=0)
DRAGON = dict(preset="smoke", d_model=16, head_dim=8, mamba_headdim=8, mamba_d_state=8, sequence_length=32)
DRAGON |= dict(swa_window_size=6, nsa_block_size=2, nsa_window_size=3, dsa_topk=5, batch_size=2, val_iterations=2)
DRAGON |= dict(moe_routed_intermediate_size=16, moe_shared_intermediate_size=16, steps=2, val_every=0)
QUICK_XLA = {
    "JAX_PLATFORMS": "cpu",
    "XLA_FLAGS": "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false",
    "JAX_NUM_CPU_DEVICES": "2",
}
os.environ.setdefault("XLA_FLAGS", QUICK_XLA["XLA_FLAGS"])
CLASSES = {"gpt2": "GPT2LMHeadModel", "jax": "LlamaForCausalLM", "lora": "LlamaForCausalLM"}
NAMES = ["speedrun", "fela", "gpt2", "copy", "dragon", "lora", "jax", "jax_copy"]
CHANGES = {  # a new flag, a buffer that is drawn and never saved, and a tied layer
    "    # -- Optimizer\n": "    jitter: float = 0.0\n",
    "        self.final_norm = nn.LayerNorm(config.n_embd)\n": (
        "        self.offset = nn.Buffer(config.jitter * torch.randn(config.n_embd), persistent=False)\n"
        "        self.out = nn.Linear(config.n_embd, self.vocab_size, bias=False)\n"
        "        self.out.weight = self.embed.weight\n"
    ),
}


def words(**flags):
    return [word for name, value in flags.items() for word in (f"--{name}", value)]


def replaced(text, old, new):
    assert text.count(old) == 1, old
    return text.replace(old, new)


def edit_source(run, old, new):
    script = run / "source" / json.loads((run / "config.json").read_text())["script"]
    script.write_text(replaced(script.read_text(), old, new))


def digests(folder):
    return {path.name: hashlib.sha256(path.read_bytes()).digest() for path in folder.iterdir() if path.is_file()}


class Runs(dict):
    """Each run is trained when a test first asks for it."""

    def __init__(self, folder, text):
        self.folder, self.text, self.scripts = folder, text, {}

    def __missing__(self, name):
        run, script = self.folder / name, train_gpt2_muon
        common = dict(data=str(self.text), out_dir=str(run), precision="fp32")  # as the tools compute
        if name == "speedrun":
            script.main(script.Config(**SMALL, **common, steps=30, save_every=15))
        elif name == "fela":
            shards = prepare.Config(data=self.text, out_dir=str(self.folder / "shards"), train_sentencepiece=330)
            script.main(script.Config(**SMALL, arch="fela", steps=4, **common | {"data": prepare.main(shards)}))
        elif name == "gpt2":
            tokenizer = str(hub_model("openai-community/gpt2", ["*.json"]))
            script.main(script.Config(**SMALL, **common, arch="gpt2", steps=2, tokenizer=tokenizer))
        elif name == "copy":
            code = (ROOT / "train_gpt2_muon.py").read_text()
            for place, lines in CHANGES.items():
                code = replaced(code, place, lines + place)
            own_head = "scored(self.out(self.final_norm(x) + self.offset), targets)"
            code = replaced(code, "self.predict(self.final_norm(x), head, targets)", own_head)
            (path := self.folder / "my idea.v2.py").write_text(code)
            spec = importlib.util.spec_from_file_location("my_idea", path)
            sys.modules["my_idea"] = script = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(script)
            script.main(script.Config(**SMALL, **common, arch="gpt2", steps=4, jitter=0.5))
            path.unlink()
        elif name == "dragon":  # every mixer, experts, the model's own schedules, and a checkpoint in pieces
            script, letters = train_dragon, "".join(train_dragon.LETTERS)
            layers = dict(layers_config=letters, layers_mlp_config="m".ljust(len(letters), "d"), prores="true")
            flags = words(**DRAGON, **common, **layers, parallel="fsdp", slw_window=12, intra_doc_masking="true")
            launch("train_dragon.py", *flags, ranks=2)
            assert len(list(checkpoints.find(run).glob("model-*"))) == 2
        elif name == "lora":
            script, pairs = train_lora, self.folder / "pairs.jsonl"
            turns = ({"instruction": prose(10, i), "output": prose(10, 99 + i)} for i in range(40))
            pairs.write_text("\n".join(map(json.dumps, turns)))
            script.main(script.Config(preset="smoke", steps=4, samples=0, **common | {"data": (str(pairs),)}))
        elif name == "jax":
            sizes = dict(hidden_size=32, intermediate_size=48, reasoning_intermediate_size=64, max_seq_length=32)
            documents = self.folder / "documents.jsonl"
            documents.write_text("".join(json.dumps({"text": prose(9, seed=i)}) + "\n" for i in range(200)))
            flags = words(
                preset="smoke", steps=6, save_every=3, val_tokens=300, **sizes, **common | {"data": documents}
            )
            launch("train_tpu_jax.py", *flags, env=QUICK_XLA)
        elif name == "jax_copy":
            shutil.copytree(self["jax"], run, ignore=shutil.ignore_patterns("export"))
            edit_source(run, "jax.nn.silu(gate)", "jax.nn.relu(gate)")
        self[name], self.scripts[name] = run, script
        return run

    def clone(self, name, folder):
        return Path(shutil.copytree(self[name], folder / name, ignore=shutil.ignore_patterns("export", "merged")))

    def logits(self, name, ids):
        """Of a torch run, from the script that trained it and not through the tools."""
        if name.startswith("jax"):  # the test of the validation loss holds this to the training
            return torch.tensor(load(ModelFlags(run=str(self[name]))).logits(np.array(ids)))
        flags, script = json.loads((self[name] / "config.json").read_text())["flags"], self.scripts[name]
        torch.manual_seed(flags["seed"])
        model, checkpoint = script.build_model(script.Config(**flags)).eval(), checkpoints.find(self[name])
        if name == "lora":
            for key in (saved := Saved(checkpoint, "model/")).shapes:
                saved.copy_into(key, model.get_parameter(key))
        else:
            load_weights(model, checkpoint)
        with torch.no_grad():
            return model(torch.tensor(ids))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("мої runs")
    (text := folder / "prose.txt").write_text(prose(8000), encoding="utf-8")
    return Runs(folder, text)


def gap(ours, theirs):
    return ((ours - theirs).abs().max() / theirs.abs().max()).item()


def sampled(capsys, run, **flags):
    capsys.readouterr()
    sample.main(sample.Config(run=str(run), **flags))
    return capsys.readouterr().out


def hub_snapshot(folder, cache):
    """The folder as the hub's client keeps the model someone/model: links into a store of blobs."""
    repository, commit = cache / "models--someone--model", 40 * "a"
    for part in ("blobs", "refs", f"snapshots/{commit}"):
        (repository / part).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    for name, checksum in digests(folder).items():
        shutil.copyfile(folder / name, repository / "blobs" / checksum.hex())
        (repository / "snapshots" / commit / name).symlink_to(f"../../blobs/{checksum.hex()}")
    return "someone/model"


def test_every_export_is_the_runs_model_where_the_project_is_absent(runs, tmp_path, capsys):
    ids = np.random.default_rng(0).integers(5, 250, (2, 32)).tolist()
    adapter = digests(runs["lora"] / "export")
    folders = {name: export.main(export.Config(run=str(runs[name]))) for name in NAMES}
    assert digests(runs["lora"] / "export") == adapter and folders["lora"] == runs["lora"] / "export/merged"
    cases = {name: dict(path=str(folder), ids=ids, bundled=name not in CLASSES) for name, folder in folders.items()}
    cases["fela"]["path"] = hub_snapshot(folders["fela"], tmp_path / "hf/hub")
    (tmp_path / "job.json").write_text(json.dumps({"cases": cases, "texts": TEXTS}))
    (tmp_path / "data").mkdir()
    for module in ("common.py", "data/__init__.py"):
        (tmp_path / module).write_text("MINE = True")
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | QUICK_XLA
    env |= {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-I", Path(__file__).with_name("clean_room.py"), "job.json"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr[-3000:]

    found = torch.load(tmp_path / "found.pt")
    assert list(found) == NAMES
    for name, seen in found.items():
        expected = runs.logits(name, ids)
        assert seen["class"] == CLASSES.get(name, "TrainsheetForCausalLM"), name
        assert gap(seen["logits"], expected) < 1e-5, name
        loss = F.cross_entropy(expected[:, :-1].mT, torch.tensor(ids)[:, 1:])
        assert seen["loss"].item() == pytest.approx(loss.item(), rel=1e-5), name
        assert seen["padded"] == seen["alone"], name
        if name != "lora":
            ours = tokenizers.load(str(runs[name]))
            assert seen["ids"] == [ours.encode(text) for text in TEXTS], name
        if name in ("speedrun", "gpt2", "fela"):
            text = sampled(capsys, runs[name], prompt="Їжак", tokens=4, temperature=0, stop=False)
            assert text == ours.decode(ours.encode("Їжак") + seen["alone"][1]) + "\n"
        if name not in CLASSES:
            assert torch.equal(seen["saved"], seen["logits"]) and seen["beyond"] == 4 * 32 + 4, name
            least = 0 if name == "jax_copy" else 1e-4  # JAX computes in fp32 alone
            assert least <= (seen["bf16"] - expected).norm() / expected.norm() < 0.1, name
            assert torch.equal(seen["cast"], seen["bf16"]) and torch.equal(seen["cast back"], seen["logits"]), name
    assert gap(found["jax_copy"]["logits"], found["jax"]["logits"]) > 1e-3


@pytest.mark.parametrize("name", ["speedrun", "fela", "gpt2", "copy", "dragon", "jax"])
def test_evaluate_repeats_the_runs_validation(runs, name):
    found = evaluate.main(evaluate.Config(run=str(runs[name])))["validation"]
    assert found["loss"] == pytest.approx(curve(runs[name], "val_loss")[-1], rel=1e-5)
    assert found["bits_per_byte"] == pytest.approx(curve(runs[name], "val_bpb")[-1], rel=1e-5)


def test_a_change_to_the_model_is_never_exported_as_native(runs, tmp_path, capsys, monkeypatch):
    run = runs.clone("gpt2", tmp_path)

    def model_type():
        return json.loads((export.main(export.Config(run=str(run))) / "config.json").read_text())["model_type"]

    edit_source(run, "def orthogonalize(X: Tensor,", "def orthogonalize(X: Any,")
    edit_source(run, "class GPT2Block(nn.Module):", "class GPT2Block(nn.Module):  # a remark")
    assert model_type() == "gpt2"
    edit_source(run, 'approximate="tanh"', 'approximate="none"')  # too small a change for the logits to show
    assert model_type() == "trainsheet" and "its GPT2Block is not as in" in capsys.readouterr().out
    edit_source(run, 'F.gelu(self.up(self.norm2(x)), approximate="none")', "F.relu(self.up(self.norm2(x)))")
    monkeypatch.setattr(_native, "ROOT", run / "source")  # as if the project's own script had been edited
    assert model_type() == "trainsheet" and "its logits would be off by" in capsys.readouterr().out


@pytest.mark.parametrize(("edited_after", "warned"), [(10, []), (15, [15]), (30, [15, 30]), (None, [15])])
def test_weights_from_before_an_edit_get_a_warning(runs, tmp_path, capsys, edited_after, warned):
    run = runs.clone("speedrun", tmp_path)
    record = json.loads((run / "config.json").read_text())
    record["resumes"] = [{"edited": [record["script"]]} | ({"step": edited_after} if edited_after else {})]
    (run / "config.json").write_text(json.dumps(record))
    for step in (15, 30):
        sample.main(sample.Config(run=str(run / f"checkpoints/step_{step:08d}"), tokens=1))
        assert ("was edited during the run" in capsys.readouterr().err) == (step in warned)


def test_an_edit_of_the_runs_own_code_gets_a_warning(runs, tmp_path, capsys):
    load(ModelFlags(run=str(run := runs.clone("speedrun", tmp_path))))
    assert "has changed since" not in capsys.readouterr().err
    edit_source(run, "QUERY_BLOCK = ", "QUERY_BLOCK = 2 * ")
    (run / "source/common/schedules.py").write_text("my_fix = 1")
    load(ModelFlags(run=str(run)))
    said = capsys.readouterr().err
    assert "train_gpt2_muon.py has changed since" in said and "schedules.py has changed since" in said


def test_a_model_that_cannot_be_reproduced_leaves_the_earlier_export(runs, tmp_path):
    run = runs.clone("speedrun", tmp_path)
    folder = export.main(export.Config(run=str(run / "checkpoints/step_00000015")))
    assert "| steps | 15 of 30 |" in (folder / "README.md").read_text() and not (folder / "loss.png").exists()
    mine = {"notes.txt": "notes.txt", "README.md": "README.md.yours", "loss.png": "loss.png.yours"}
    for name in mine:
        (folder / name).write_text(f"my {name}")
    export.main(export.Config(run=str(run)))
    assert all((folder / kept).read_text() == f"my {name}" for name, kept in mine.items())
    assert len(list(folder.glob("*.yours"))) == 2 and "| steps | 30 |" in (folder / "README.md").read_text()
    before = digests(folder)
    assert json.loads((folder / "export.json").read_text())["step"] == 30 and "notes.txt" in before
    edit_source(run, "hidden * hidden", "F.dropout(hidden * hidden, 0.5)")
    with pytest.raises(UserError, match="nothing was written"):
        export.main(export.Config(run=str(run)))
    assert digests(folder) == before and not list(run.glob(".export*"))
    for taken, why in ((run / "source", "did not write"), (folder, "another run's"), (run / "log.txt", "is a file")):
        with pytest.raises(UserError, match=why):
            export.main(export.Config(run=str(runs["fela"]), out_dir=str(taken)))


def test_the_card_has_the_runs_figures_and_users_text_only_as_code(runs, tmp_path):
    run = runs.clone("speedrun", tmp_path).rename(tmp_path / "<b>`x` | *y*")
    record = json.loads((run / "config.json").read_text())
    record["flags"] |= {"data": ["/home/someone/[a](b)\n# c.txt"], "wandb_entity": "someone", "remote": "s3://someone"}
    (run / "config.json").write_text(json.dumps(record))
    folder = export.main(export.Config(run=str(run)))
    card = (folder / "README.md").read_text()
    assert "\n# `` <b>`x` | *y* ``\n" in card and "- data: `[a](b)\\n# c.txt`\n" in card
    assert "someone" not in card + (folder / "config.json").read_text()
    for line in (f"validation bits per byte | {curve(run, 'val_bpb')[-1]:.4f} |", "training tokens | 3,840 |"):
        assert line in card
    count = sum(math.prod(shape) for shape in Saved(checkpoints.find(run), "model/").shapes.values())
    assert f"| parameters | {count:,} |" in card
    usage = re.search("```python\n(.*?)```", card, re.DOTALL)[1]
    exec(usage.replace('path = "."', f"path = {str(folder)!r}"), {})


@pytest.mark.parametrize("name", ["speedrun", "fela", "gpt2", "dragon"])
def test_a_new_run_starts_from_an_export(runs, tmp_path, name):
    run = runs.clone(name, tmp_path)
    folder, old = str(export.main(export.Config(run=str(run)))), json.loads((run / "config.json").read_text())["flags"]
    shutil.rmtree(run / "checkpoints")
    flags = dict(data=old["data"], out_dir=str(tmp_path / "new"), preset="smoke", precision="fp32", stop_at=0)
    if name == "dragon":
        same = {key: old[key] for key in ("sequence_length", "batch_size", "val_iterations", "slw_window")}
        new = train_dragon.main(train_dragon.Config(**flags, **same, start_from_dir=folder))
    else:
        new = train_gpt2_muon.main(train_gpt2_muon.Config(**flags, init_from=folder, seq_len=32, val_tokens=200))
    assert curve(new, "val_loss")[0] == pytest.approx(curve(run, "val_loss")[-1], rel=1e-5)


def test_a_merged_run_is_exported_as_any_other(runs, tmp_path):
    flags = SMALL | dict(data=str(runs.text), init_from=str(runs["speedrun"]), steps=1)
    branches = [
        str(train_gpt2_muon.main(train_gpt2_muon.Config(**flags, seed=i, out_dir=f"{tmp_path}/{i}"))) for i in (1, 2)
    ]
    run = merge.main(merge.Config(runs=tuple(branches), out_dir=str(tmp_path / "merged")))
    card = (export.main(export.Config(run=str(run))) / "README.md").read_text()
    assert "| branches merged | 2;" in card and "validation loss" not in card


def test_the_commands_sample_and_export_a_copy(runs, tmp_path, capsys):
    flags = dict(prompt="-5 Їжаків", tokens=40, temperature=1.5, top_k=30, top_p=0.95, seed=7, samples=2)
    text = launch("tools/sample.py", runs["copy"], *words(**flags), cwd=tmp_path).stdout
    assert text == sampled(capsys, runs["copy"], **flags) != sampled(capsys, runs["copy"], **flags | {"seed": 8})
    first, second = text.split("-" * 40 + "\n")
    assert first != second and first.startswith("-5 Їжаків") and second.startswith("-5 Їжаків")
    said = launch("tools/export.py", runs["copy"], "--out_dir", "a/b", cwd=tmp_path)
    assert "trust_remote_code=True" in said.stdout and not said.stderr
    assert text == sampled(capsys, tmp_path / "a/b", **flags)


def test_a_lora_run_answers_in_its_template_with_and_without_its_export(runs, tmp_path, capsys):
    model = load(ModelFlags(run=str(runs["lora"])))
    ids = model.chat.encode("### User:\nЇжак\n\n### Assistant:\n")
    for _ in range(6):
        ids.append(int(runs.logits("lora", [ids])[0, -1].argmax()))
        assert ids[-1] not in model.stop_ids
    for run in (runs["lora"], runs["lora"] / "export", runs.clone("lora", tmp_path)):
        assert sampled(capsys, run, prompt="Їжак", tokens=6, temperature=0) == model.chat.decode(ids[-6:]) + "\n"
    assert sampled(capsys, runs["lora"], prompt="Їжак", tokens=1, chat=False).startswith("Їжак")
    assert model.stop_ids == [model.chat.eos_token_id] and model.opening == (model.chat.bos_token_id,)


def test_a_lora_run_on_completions_is_no_chat_model_nor_is_its_export(tmp_path):
    (pairs := tmp_path / "pairs.csv").write_text("prompt,completion\n" + "".join(f"q{i},a{i}\n" for i in range(40)))
    flags = dict(preset="smoke", steps=1, samples=0, data=(str(pairs),), out_dir=str(tmp_path / "run"))
    run = train_lora.main(train_lora.Config(**flags))
    assert not load(ModelFlags(run=str(export.main(export.Config(run=str(run)))))).chats
    model = load(ModelFlags(run=str(run)))
    assert model.chat and not model.chats
    del model.notes["notes"]["templated"]  # as in the first release's checkpoints
    model.build()
    assert not model.chats
    with pytest.raises(UserError, match="adapter without its run"):  # which may be of another step
        load(ModelFlags(run=str(shutil.copytree(run / "export", run / "export_kept"))))


def test_a_lora_run_refuses_another_base_and_bundles_a_changed_copy(runs, tmp_path):
    run = runs.clone("lora", tmp_path)
    edit_source(run, "logits = to_logits(h, W)", "logits = 2 * to_logits(h, W)")
    folder, ids = export.main(export.Config(run=str(run))), [[5, 6, 7, 8]]
    logits = load(ModelFlags(run=str(folder))).logits(np.array(ids))
    assert (folder / "_bundled.py").exists() and gap(torch.tensor(logits), 2 * runs.logits("lora", ids)) < 1e-6
    record = json.loads((run / "config.json").read_text())
    record["identity"]["--model (hash of shape and weights)"] = "another"
    (run / "config.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match="no longer the model"):
        load(ModelFlags(run=str(run)))


@pytest.mark.skipif(not (ROOT / ".venv-tpu").exists() and not os.environ.get("CI"), reason="needs `make venv-tpu`")
def test_a_jax_run_needs_no_torch(runs, tmp_path):
    ways = [["unshare", "-n"], ["unshare", "-rn"]] if shutil.which("unshare") else []
    offline = next((way for way in ways if subprocess.run([*way, "true"], capture_output=True).returncode == 0), None)
    if not offline:
        pytest.skip("needs `unshare -n`, so that the TPU library cannot reach a cloud metadata server")

    scores, run = str(tmp_path / "scores.json"), str(runs["jax"])
    commands = [["sample", run, "--prompt", "The", "--no_stop"], ["evaluate", run, "--json", scores], ["export", run]]
    program = (  # one process, as JAX is slow to start
        f"import runpy, sys\nfor name, *sys.argv[1:] in {commands!r}:\n"
        f"    runpy.run_path({str(ROOT)!r} + f'/tools/{{name}}.py', run_name='__main__')"
    )
    env = os.environ | QUICK_XLA | {"TPU_SKIP_MDS_QUERY": "1"}
    command = [*offline, ROOT / ".venv-tpu/bin/python", "-c", program]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", env=env, cwd=tmp_path)
    assert done.stderr.startswith("error: exporting a run needs torch and transformers"), done.stderr
    assert done.stdout.startswith("The") and done.stdout.index("model: ") > 50
    found = json.loads(Path(scores).read_text())["validation"]
    assert found["loss"] == pytest.approx(curve(run, "val_loss")[-1], rel=1e-5)


@pytest.mark.parametrize(("name", "earlier"), [("speedrun", 15), ("jax", 3)])
def test_a_damaged_checkpoint_is_passed_over(runs, tmp_path, capsys, name, earlier):
    run = runs.clone(name, tmp_path)
    newest = checkpoints.listed(run / "checkpoints")[-1][1]
    for path in [*newest.glob("model-*"), *newest.glob("arrays/**/d/*")]:
        path.write_bytes(bytes(byte ^ (i % 64 == 63) for i, byte in enumerate(path.read_bytes())))
    assert load(ModelFlags(run=str(run))).notes["step"] == earlier
    assert "passing over the damaged checkpoint" in capsys.readouterr().err
    if name != "jax":  # which would only cost time
        with pytest.raises(UserError, match="is damaged"):
            load(ModelFlags(run=str(newest)))


def test_shards_are_scored_as_their_text_and_need_the_models_tokenizer(runs, tmp_path):
    def scores(name, data, **flags):
        return evaluate.main(evaluate.Config(run=str(runs[name]), data=(str(data),), **flags))["text"]

    shards = prepare.main(prepare.Config(data=runs.text, tokenizer="bytes", out_dir=str(tmp_path / "shards")))
    ours, theirs = (scores("speedrun", data, max_tokens=100) for data in (shards, runs.text))
    assert ours["tokens"] == 100 and ours | {"data": 0} == pytest.approx(theirs | {"data": 0})
    with pytest.raises(UserError, match="was tokenized with bytes"):
        scores("fela", shards)
    with pytest.raises(UserError, match="cannot take 33 tokens"):
        scores("copy", runs.text, seq_len=33)


def test_a_run_without_a_tokenizer_takes_one(runs, tmp_path, capsys):
    run = runs.clone("speedrun", tmp_path)
    shutil.rmtree(run / "tokenizer")
    with pytest.raises(UserError, match="--tokenizer"):
        sampled(capsys, run)
    assert sampled(capsys, run, tokenizer="bytes", tokens=9) == sampled(capsys, runs["speedrun"], tokens=9)
    assert not (export.main(export.Config(run=str(run))) / "tokenizer.json").exists()
    record = json.loads((run / "config.json").read_text())
    np.array(tokenizers.Bytes().encode(prose(200)), np.uint16).tofile(tmp_path / "ids.bin")
    record["flags"]["data"], record["identity"] = [str(tmp_path / "ids.bin")], {}
    (run / "config.json").write_text(json.dumps(record))
    assert "bits_per_byte" in evaluate.main(evaluate.Config(run=str(run), tokenizer="bytes"))["validation"]
    for folder, why in ((run, "has 330 ids and the model 261"), (runs["speedrun"], "not the model's own")):
        with pytest.raises(UserError, match=why):
            sampled(capsys, folder, tokenizer=str(runs["fela"]))


def test_what_is_no_usable_run_gets_one_clear_line(runs, tmp_path):
    run = runs.clone("speedrun", tmp_path)
    edit_source(run, "import numpy as np\n", "import numpy as np\nimport my_layers\n")
    for name, why in {
        "": "name a run folder first",
        str(tmp_path / "absent"): "is no folder",
        str(run / "log.txt"): "is no folder",
        str(tmp_path): "has no config.json",
        "gs://bucket/run": "copy the run folder here",
        str(run): "needs the module my_layers.*copy it into",
    }.items():
        with pytest.raises(UserError, match=why):
            load(ModelFlags(run=name))
    (run / "source/my_layers.py").write_text("from common.batches import IGNORE\n1 / (IGNORE - IGNORE)\n")
    with pytest.raises(UserError, match=r"my_layers\.py, line 2: ZeroDivisionError"):
        load(ModelFlags(run=str(run)))
    (run / "source/my_layers.py").write_text("")
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(UserError, match="no sound checkpoint"):
        load(ModelFlags(run=str(run)))
    (run / "metrics.jsonl").write_text('{"step": 0, "val_wer": 1.0}\n')
    for tool in ("sample", "evaluate", "export"):
        assert "tools/transcribe.py" in refusal(f"tools/{tool}.py", run)


def test_lm_eval_runs_on_a_bundle_and_agrees(runs, tmp_path):
    folder = export.main(export.Config(run=str(runs["speedrun"]), out_dir=str(tmp_path / "model")))
    compare_with_lm_eval(
        runs["speedrun"],
        tmp_path,
        [prose(n, seed=n) for n in (1, 100, 300)],
        12,
        pretrained=str(folder),
        trust_remote_code=True,
    )
