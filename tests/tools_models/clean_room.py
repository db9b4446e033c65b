"""Loads exports as a stranger would: `python -I clean_room.py JOB`, in a folder with its own `common` and `data`."""

import json
import os
import sys
from pathlib import Path

sys.path.insert(0, os.getcwd())
ABSENT = ["tools", "trainsheet", "pyarrow", "matplotlib", "sentencepiece", "fla", "sklearn", "scipy", "pandas"]
JAX = ["jax", "flax", "optax", "orbax"]
sys.modules.update(dict.fromkeys(ABSENT + JAX))

import torch  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: E402

import common  # noqa: E402
import data  # noqa: E402


def load(path, **options):
    model, report = AutoModelForCausalLM.from_pretrained(path, output_loading_info=True, **options)
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    return model


@torch.no_grad()
def observe(name, case, texts):
    trust = {"trust_remote_code": case["bundled"]}
    model, tokenizer = load(case["path"], **trust), AutoTokenizer.from_pretrained(case["path"], **trust)
    ids = torch.tensor(case["ids"])
    seen = {"class": type(model).__name__, "logits": model(ids).logits, "loss": model(ids, labels=ids).loss}
    seen["ids"] = tokenizer(texts)["input_ids"]
    prompts, greedy = (
        ["The miller paints the river", "Їжак"],
        dict(max_new_tokens=4, do_sample=False, eos_token_id=None),
    )
    seen["alone"] = [model.generate(**tokenizer(p, return_tensors="pt"), **greedy)[0, -4:].tolist() for p in prompts]
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    padded = tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left")
    seen["padded"] = model.generate(**padded, **greedy, use_cache=True)[:, -4:].tolist()
    if case["bundled"]:
        seen["beyond"] = model.generate(ids[:1].repeat(1, 4), num_beams=2, **greedy).size(1)
        model.save_pretrained(f"saved_{name}")
        seen["saved"] = load(f"saved_{name}", **trust)(ids).logits
        seen["bf16"] = load(case["path"], dtype=torch.bfloat16, **trust)(ids).logits.float()
        model.to("cpu", torch.bfloat16).cpu().save_pretrained(f"saved_{name}")
        seen["cast"] = model(ids).logits.float()
        seen["cast back"] = model.float()(ids).logits
    return seen


job = json.loads(Path(sys.argv[1]).read_text())
found = {}
for name, case in job["cases"].items():
    if name == "jax_copy":  # the only one that needs JAX
        for module in JAX:
            del sys.modules[module]
    found[name] = observe(name, case, job["texts"])
assert sys.modules["common"] is common and sys.modules["data"] is data and common.MINE and data.MINE
assert not any(name.startswith(("common.", "data.")) for name in sys.modules)
torch.save(found, "found.pt")
