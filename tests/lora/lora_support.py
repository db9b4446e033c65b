"""Tiny Hugging Face models, small data sets, and the padded-batch oracle for train_lora.py's tests."""

import json
import random

import numpy as np
import pyarrow
import pyarrow.parquet
import torch
import transformers

import train_lora
from data.chat import byte_tokenizer
from data.layouts import Ids
from support import prose

SIZES = dict(
    vocab_size=259, hidden_size=24, intermediate_size=41, num_hidden_layers=2, num_attention_heads=4,
    num_key_value_heads=2, initializer_range=0.2, bos_token_id=0, eos_token_id=1,
)  # fmt: skip
# Three examples on two ranks, a few tokens at a time: the ranks have unequal work, and A has fewer rows than ranks.
AWKWARD = dict(batch_size=3, micro_tokens=150, lora_dropout=0.1, lora_rank=1, lr=3e-3, steps=10, samples=1)
IDLE_RANK = dict(precision="bf16", batch_size=1, steps=3, lora_targets="qkv_proj", tokenizer="bytes", lora_rank=3)


def save_model(folder, family="llama", dtype=torch.float32, shard="1GB", tokenizer=True, **options):
    """Its odd sizes do not divide among ranks, and no bias or gain is at its neutral value."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **SIZES | options))
    for p in model.parameters():
        if p.ndim == 1:
            p.data += 0.2 * torch.randn_like(p)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    if tokenizer:
        byte_tokenizer().save_pretrained(folder)
    return str(folder)


def edit_json(path, drop=(), **changes):
    content = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(content | changes))


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def alpaca(count, seed=0):
    draw = random.Random(seed)

    def text(longest):
        return prose(longest, draw.random())[: draw.randint(1, longest)]

    return [{"instruction": text(60), "output": text(90)} for _ in range(count)]


def random_examples(lengths, seed=0):
    draw, found = np.random.default_rng(seed), []
    for n in lengths:
        ids = draw.integers(SIZES["vocab_size"], size=n)
        found.append(Ids(ids, np.where(np.arange(n) >= draw.integers(n), ids, -100)))
    return found


def save_rows(folder, batch):
    """In the MLPerf benchmark's layout, where only validation masks the prompt."""
    folder.mkdir()
    for split, part in (("train", batch[:-5]), ("validation", batch[-5:])):
        table = {"input_ids": [e.ids for e in part], "labels": [e.ids if split == "train" else e.labels for e in part]}
        pyarrow.parquet.write_table(pyarrow.table(table), folder / f"{split}-00000-of-00001.parquet")
    return str(folder)


def padded(batch):
    """transformers' inputs."""

    def pad(rows, value):
        return torch.nn.utils.rnn.pad_sequence([torch.as_tensor(row) for row in rows], True, value)

    return dict(
        input_ids=pad([e.ids for e in batch], 0),
        labels=pad([e.labels for e in batch], -100),
        attention_mask=pad([np.ones_like(e.ids) for e in batch], 0),
    )


def build(model, **flags):
    """A config, and its model with B away from zero, where the gradient of A would vanish."""
    config = train_lora.resolve(train_lora.Config(model=model, device="cpu", precision="fp32", **flags))
    ours, draw = train_lora.build_model(config), torch.Generator().manual_seed(1)
    for name, p in ours.named_parameters():
        if name.endswith("lora_B"):
            p.data = 0.05 * torch.randn(p.shape, generator=draw)
    return config, ours


def train(model, data, out_dir, **flags):
    """A short run in this process."""
    usual = dict(preset="smoke", device="cpu", precision="fp32", steps=6, lora_rank=3, samples=0)
    if "epochs" in flags:
        del usual["steps"]
    return train_lora.main(train_lora.Config(model=model, data=data, out_dir=str(out_dir), **usual | flags))


def arguments(**flags):
    flags = dict(preset="smoke", device="cpu", precision="fp32") | flags
    return [f"--{name}={value}" for name, value in flags.items()]


def gap(ours, theirs):
    """Relative to the largest value."""
    return ((ours - theirs).abs().max() / theirs.abs().max()).item()
