"""Bad flags and bad models get one clear message, before there is a run folder."""

import http.server
import json
import shutil
import threading
from pathlib import Path

import pytest
import torch
from lora_support import edit_json, save_model, train
from safetensors.torch import load_file, save_file

from common.console import UserError
from support import refusal


@pytest.fixture
def refused(records, tmp_path):
    def refused(model, message, **flags):
        with pytest.raises(UserError, match=message):
            train(str(model), flags.pop("data", [records]), tmp_path / "run", **flags)
        assert not (tmp_path / "run").exists()

    return refused


@pytest.mark.parametrize(
    "flags, message",
    [
        (dict(lora_targets=["c_attn"]), "--lora_targets takes qkv_proj.*not 'c_attn'"),
        (dict(lora_targets=["qkv_proj,v_proj"]), "name it or them"),
        (dict(lora_rank=0), "--lora_rank must be 1 or more"),
        (dict(lora_dropout=1.0), "--lora_dropout must be"),
        (dict(steps=3, epochs=2.0), "keep one"),
        (dict(seq_len=8), "nothing to learn from.*raise --seq_len"),
        (dict(chat_template="absent.jinja"), "absent.jinja: not found"),
        (dict(tokenizer="/absent"), "--tokenizer /absent is no folder"),
        (dict(preset="mlperf", data=[]), "needs the benchmark's parquet files"),
        (dict(mllog="/dev/null/log.txt"), "choose another --mllog"),
        (dict(mllog="/dev/null/log.txt", seed=-1), "--seed must be"),
    ],
)
def test_bad_flags(llama, refused, flags, message):
    refused(llama, message, **flags)


@pytest.mark.parametrize(
    "changes, message",
    [
        (dict(quantization_config={"bits": 4}), "is quantized"),
        (dict(rope_scaling={"type": "yarn", "factor": 4}), "RoPE type is yarn"),
        (dict(rope_scaling={"rope_type": "llama3"}), "lacks 'original_max_position_embeddings'"),
        (dict(model_type="gpt2"), "has the architecture 'gpt2'; name a llama, mistral or qwen2 model"),
        (dict(hidden_act="gelu"), "hidden_act is gelu"),
        (dict(num_key_value_heads=3), "sizes do not fit"),
        (dict(drop=["hidden_size"]), "lacks 'hidden_size'"),
        (dict(num_hidden_layers=1), r"model.layers.1.input_layernorm.weight is \[24\] and should be absent"),
        (dict(attention_bias=True), "k_proj.bias is absent"),
        (dict(intermediate_size=40), r"is \[24, 41\] and should be \[24, 40\]"),
    ],
)
def test_bad_configs(llama, refused, tmp_path, changes, message):
    edit_json(shutil.copytree(llama, tmp_path / "base") / "config.json", **changes)
    refused(tmp_path / "base", message)


def test_bad_model_folders(llama, refused, tmp_path):
    base = shutil.copytree(llama, tmp_path / "base")
    shard = sorted(base.glob("*.safetensors"))[0]
    save_file({name: W.to(torch.int8) for name, W in load_file(shard).items()}, shard)
    refused(base, "is quantized")
    shard.write_bytes(shard.read_bytes()[:-9])
    refused(base, f"{shard.name} is cut short")
    shard.unlink()
    refused(base, f"has no {shard.name}")
    (base / "model.safetensors.index.json").unlink()
    refused(base, "save its weights as safetensors")
    (base / "config.json").rename(base / "adapter_config.json")
    refused(base, "it is an adapter")
    refused(tmp_path / "absent", "is no folder")
    refused(save_model(tmp_path / "bare", tokenizer=False), "line 1 is text, and the model has no tokenizer")


@pytest.mark.parametrize("name", ["models--someone--model", "out/my-model."])
def test_a_mistyped_folder_that_is_no_valid_hub_name(llama, refused, name):
    refused(name, f"--model {name} is no folder")
    refused(llama, f"--tokenizer {name} is no folder", tokenizer=name)


def test_another_models_tokenizer_of_the_same_size(llama, refused, tmp_path):
    path = shutil.copytree(llama, tmp_path / "other") / "tokenizer.json"
    model = json.loads(path.read_text())["model"]
    edit_json(path, model=model | {"vocab": {piece: i if i < 2 else 259 - i for piece, i in model["vocab"].items()}})
    refused(llama, "agrees with only 1% of the model's own ids", tokenizer=str(path))


def test_bad_data_and_a_model_too_large_are_refused_before_any_weight_is_asked_for(llama, refused, tmp_path):
    base = shutil.copytree(llama, tmp_path / "base", ignore=shutil.ignore_patterns("model*"))
    refused(base, "nothing to learn from", seq_len=8)
    edit_json(base / "config.json", intermediate_size=10**12)
    refused(base, "the weights need .* GB on a device with")


class GatedHub(http.server.BaseHTTPRequestHandler):
    """As on the real hub, the listing is public and the files are not."""

    def do_GET(self):
        listing = [{"type": "file", "path": "config.json", "size": 2, "oid": "b" * 40}]
        info = {"id": "someone/gated", "sha": "a" * 40, "siblings": [{"rfilename": "config.json"}]}
        body = json.dumps(listing if "/tree/" in self.path else info).encode()
        self.send_response(200 if self.path.startswith("/api/") else 401)
        if not self.path.startswith("/api/"):
            self.send_header("X-Error-Code", "GatedRepo")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET


def test_a_gated_model_on_the_command_line(records, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), GatedHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = dict(HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}", HF_HOME=str(tmp_path), NO_PROXY="127.0.0.1")
        env |= dict(HF_HUB_OFFLINE="0", HF_HUB_DISABLE_IMPLICIT_TOKEN="1")
        try:
            message = refusal("train_lora.py", "--model", "someone/gated", "--data", records, env=env, cwd=tmp_path)
        finally:
            hub.shutdown()
    assert "--model someone/gated is gated: accept its licence" in message and not Path(tmp_path, "runs").exists()


def test_flags_that_cannot_act_are_named(llama, records, tmp_path, capsys):
    idle = dict(fsdp=True, micro_tokens=9, submission_org="us", sample_tokens=3, target_loss=1.0, val_from=2)
    assert train(llama, [records], tmp_path / "run", dry_run=True, pack=False, val_every=0, **idle) is None
    said = capsys.readouterr().err
    assert all(f"--{name} has no effect" in said for name in idle) and not (tmp_path / "run").exists()
