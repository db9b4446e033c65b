"""Our own file formats, damaged at random: each is read, or refused with a message. Nothing else may come out."""

import copy
import json
import pickle
import random
import shutil
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from reading import all_ids, llmc, load, megatron
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models

from common import checkpoints
from common.console import UserError
from common.devices import Machine
from common.files import digest, file_digest
from common.flags import RunFlags
from common.run import Run
from common.shards import open_shard
from common.state import TorchState
from common.weights import Weights
from data import documents, files, prepare, tokenizer
from support import prose

ODD = [None, True, -1, 0, 7, 2**70, 0.5, "", "x", "../\0", [], [None], {}, {"x": []}]
REMOVED = object()


def garbled(content, count):
    """Bytes changed, cut off, left out and repeated."""
    draw = random.Random(0)
    for _ in range(count):
        at, size = draw.randrange(len(content)), draw.choice([1, 1, 4, 30])
        middle = draw.choice([draw.randbytes(size), b"\xff" * size, bytes(size), b"", content[at : at + size] * 2])
        yield content[:at] + middle + content[at + size :] * (draw.random() < 0.9)


def edited(value, depth=4, per_place=4):
    """The JSON value with one place, each in turn, removed or holding something else."""
    draw = random.Random(0)

    def paths(node, path):
        keys = list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else []
        for key in keys[: 3 if path else None] if len(path) < depth else []:
            yield (*path, key)
            yield from paths(node[key], (*path, key))

    for *parents, last in paths(value, ()):
        for odd in [REMOVED, *draw.sample(ODD, per_place)]:
            node = result = copy.deepcopy(value)
            for key in parents:
                node = node[key]
            node.pop(last) if odd is REMOVED else node.__setitem__(last, odd)
            yield result


def json_variants(path, count=30, **options):
    content = path.read_bytes()
    yield from (json.dumps(value).encode() for value in edited(json.loads(content), **options))
    yield from [*garbled(content, count), b"", b"[]", b"[" * 100_000]


def survives(path, contents, read):
    """Write each content and read it. Some must be refused, or the damage has missed the parser."""
    refused = 0
    for content in contents:
        path.write_bytes(content)
        try:
            read()
        except UserError:
            refused += 1
        except Exception as error:
            error.add_note(f"{path.name} held {content[:1500]!r}")
            raise
    assert refused


@pytest.mark.parametrize("kind", ["llm.c", "Megatron", "npy"])
def test_shard_headers(tmp_path, kind):
    ids = list(range(1, 41))
    path = tmp_path / ("a.npy" if kind == "npy" else "a.bin")
    {"llm.c": llmc, "Megatron": megatron, "npy": np.save}[kind](path, ids)
    victim = path.with_suffix(".idx") if kind == "Megatron" else path
    size = {"llm.c": 12, "Megatron": 42, "npy": 128}[kind]
    head, rest = victim.read_bytes()[:size], victim.read_bytes()[size:]

    def read():
        shard = open_shard(path)
        assert len(shard.read(0, shard.count)) == shard.count
        assert not shard.kind.startswith(("llm.c", "Megatron")) or shard.read(0, shard.count).tolist() == ids

    survives(victim, (content + rest for content in garbled(head, 300)), read)


def test_a_negative_count_that_matches_a_cut_off_header(tmp_path):
    (tmp_path / "a.bin").write_bytes(np.array([20240520, 1, -2] + [0] * 252, "<i4").tobytes())
    with pytest.raises(UserError, match="counts -2 tokens"):
        load(tmp_path)


@pytest.fixture
def config(tmp_path):
    (tmp_path / "a.txt").write_text(prose(300), "utf-8")
    return prepare.Config(data=tmp_path / "a.txt", out_dir=str(tmp_path / "out"), tokenizer="bytes", shard_tokens=200)


def test_shards_json_for_training_and_for_preparing_again(config):
    folder = prepare.main(config)
    clean, path = all_ids(folder), folder / "shards.json"
    contents = list(json_variants(path, depth=5))

    def read():
        assert all_ids(folder) == clean

    survives(path, contents, read)
    survives(path, contents, lambda: (prepare.main(config), read()))


@pytest.mark.parametrize("kind", ["characters", "huggingface"])
def test_tokenizer_info_json(tmp_path, kind):
    definition = Tokenizer(models.BPE({"<s>": 0, "a": 1, "b": 2}, [])).to_str().encode()
    (tokenizer.Characters([*"ab"]) if kind == "characters" else tokenizer.HuggingFace("ab", definition, {})).save(
        tmp_path
    )

    def read():
        found = tokenizer.load(str(tmp_path))
        ids = np.array([i for i in (found.before, *found.encode("ab"), found.after) if i is not None])
        assert found.identity and ids.dtype.kind == "i" and 0 <= ids.min() <= ids.max() < found.vocab_size
        found.byte_counts(ids, ids), found.decode(ids.tolist()), found.save(tmp_path / "again")

    survives(tmp_path / tokenizer.INFO, json_variants(tmp_path / tokenizer.INFO, per_place=len(ODD)), read)


def test_a_tokenizer_with_a_wild_id_is_refused_before_its_table_is_built(tmp_path):
    definition = json.loads(Tokenizer(models.WordLevel({"a": 0}, "a")).to_str())
    definition["model"]["vocab"]["b"] = 4_000_000_000
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    with pytest.raises(UserError, match="4,000,000,001 ids"):
        tokenizer.load(str(tmp_path))


@pytest.mark.parametrize("protocol", [2, 4])
def test_meta_pkl(tmp_path, protocol):
    content = pickle.dumps({"vocab_size": 3, "itos": dict(enumerate("aбc")), "stoi": {}}, protocol)
    survives(tmp_path / "meta.pkl", garbled(content, 300), lambda: tokenizer.from_meta(tmp_path / "meta.pkl"))
    (tmp_path / "meta.pkl").write_bytes(content[:-1] + pickle.LONG_BINPUT + (1 << 24).to_bytes(4, "little") + b".")
    with pytest.raises(UserError, match="it is damaged"):
        tokenizer.from_meta(tmp_path / "meta.pkl")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", '// a\n[{"text": "é\\n", "n": [1, {"a": null},]},\n{"data": [{"text": "b"}]}, "c"]'),
        ("a.csv", 'Title\n\nid;Text\r\n1;"a ""b""\nc"\n2;é\n'),
        ("a.tsv", 'id\ttext\n1\t"a" b\n2\té\n'),
    ],
)
def test_records(tmp_path, name, content):
    def read():
        try:
            list(documents.pieces(files.File.at(tmp_path / name), "text", None, documents.Blanks()))
        except UserError as error:
            assert not error.__cause__, "a fault of ours was passed off as an unreadable file"
            raise

    draw = random.Random(0)
    typos = (content[:at] + draw.choice('"\n\t,;[]{}#\\\0') + content[at + at % 2 :] for at in range(len(content)))
    survives(tmp_path / name, [*garbled(content.encode(), 200), *map(str.encode, typos)], read)


@dataclass(kw_only=True)
class Config(RunFlags):
    width: int = 3


def resume(folder, steps=2):
    """What a script does with a run folder. Returns the model."""
    flags = Config(out_dir=str(folder), steps=steps, device="cpu", log_every=1, val_every=0, save_every=0)
    model, machine = torch.nn.Linear(3, 2), Machine(flags)
    with Run(flags, machine, __file__, {"--width": 3}) as run:
        run.resume(TorchState(machine, model))
        for _ in run.steps():
            with run.clock():
                pass
            run.log(1, loss=1.0, lr=1.0, grad_norm=1.0)
    return model


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A finished run. Copying and hashing the code, and asking git, would take most of each case's time."""
    for name in ("common.folder._git_commit", "common.metrics.draw_losses"):
        monkeypatch.setattr(name, lambda *args: None)
    monkeypatch.setattr("common.files.code_files", lambda script: {script.name: script})
    resume(tmp_path / "run")
    return tmp_path / "run"


def start_from(run):
    model, weights = torch.nn.Linear(3, 2), Weights(str(run))
    assert isinstance(weights.flags, dict)
    weights.load_into(model)
    return model


def test_config_json(run):
    contents = list(json_variants(run / "config.json", depth=2))
    survives(run / "config.json", contents, lambda: start_from(run))
    survives(run / "config.json", contents, lambda: resume(run))


def test_a_checkpoint_gives_its_weights_or_none(run):
    folder, clean = checkpoints.find(run), start_from(run).weight

    def read():
        assert torch.equal(start_from(run).weight, clean)

    for path in (folder / checkpoints.MANIFEST, *folder.glob("*.safetensors")):
        content = path.read_bytes()
        survives(path, json_variants(path) if path.suffix == ".json" else garbled(content, 30), read)
        path.write_bytes(content)


def signed(manifest):
    """With a checksum that fits, as after an edit by hand or by another program."""
    manifest = {key: value for key, value in manifest.items() if key != "sha256"}
    return json.dumps(manifest | {"sha256": digest(manifest)}).encode()


def resume_a_copy(run):
    shutil.rmtree(run.with_name("copy"), ignore_errors=True)
    resume(shutil.copytree(run, run.with_name("copy")), steps=3)


def test_checkpoint_json_under_a_good_checksum(run):
    path = checkpoints.find(run) / checkpoints.MANIFEST
    contents = [signed(value) for value in edited(json.loads(path.read_bytes()), depth=2)]
    survives(path, contents, lambda: (resume_a_copy(run), start_from(run)))


def test_the_layout_of_tensors_under_a_good_checksum(run):
    """A piece of a tensor is named `name@offsets/shape`. Pieces that do not make up the whole must not be loaded."""
    folder, clean = checkpoints.find(run), start_from(run).weight.detach()
    manifest, (path,) = json.loads((folder / checkpoints.MANIFEST).read_bytes()), folder.glob("model*")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items() if name != "model/weight"}

    def with_place(place):
        pieces = {"model/weight@0,0/2,3": clean[:1].clone(), f"model/weight@{place}": clean[1:].clone()}
        save_file(tensors | pieces, path)
        return signed(manifest | {"files": manifest["files"] | {path.name: file_digest(path)}})

    def read():
        assert torch.equal(start_from(run).weight, clean)

    (folder / checkpoints.MANIFEST).write_bytes(with_place("1,0/2,3"))
    read()
    places = ["", "/", "1,0", "1/2,3", "1,0/2", "1,0,0/2,3,1", "2,0/2,3", "1,1/2,3", "-1,0/2,3", "00,0/2,3", "1,0/9,3"]
    places += [place.decode("latin-1") for place in garbled(b"1,0/2,3", 30)]
    survives(folder / checkpoints.MANIFEST, map(with_place, places), read)
