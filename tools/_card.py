"""An export's README.md, from the run's record. What a user named or typed appears only as code, never as markup."""

import json
import re
from pathlib import PurePath
from typing import Any

from common.metrics import duration
from data.files import is_url
from tools._trained import Trained

PLACES = "data val_data tokenizer out_dir log_dir init_from start_from_dir resume_from resume_from_checkpoint"
PLACES += " chat_template mllog coord_check_sweep_dir"
PRIVATE = ("wandb", "trackio", "remote", "s3_bucket", "master_ip", "coordinator_address")  # and flags that start so
FIGURES = {"loss": "training loss", "val_loss": "validation loss", "val_bpb": "validation bits per byte"}


def last_part(place: Any) -> Any:
    if isinstance(place, list):
        return [last_part(one) for one in place]
    is_path = isinstance(place, str) and not is_url(place) and place.startswith(("/", "~", "."))
    return PurePath(place).name or place if is_path else place


def shareable(flags: dict[str, Any]) -> dict[str, Any]:
    """Without accounts, addresses and the folders in which a user keeps things."""
    kept = {name: value for name, value in flags.items() if not name.startswith(PRIVATE)}
    return kept | {name: last_part(kept[name]) for name in PLACES.split() if name in kept}


def code(value: Any) -> str:
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text or ' '}`"


def figures(model: Trained, parameters: int) -> dict[str, str]:
    """Of the exported step. A loss that was last measured before it says so."""
    assert model.run
    step, table = model.notes["step"], {"parameters": f"{parameters:,}"}
    table |= {"context": f"{model.context:,} tokens", "vocabulary": f"{model.vocab_size:,} ids"}
    table["steps"] = f"{step:,}" + (f" of {model.run.flags['steps']:,}" if step < model.run.flags["steps"] else "")
    if tokens := model.notes["notes"].get("tokens"):
        table["training tokens"] = f"{tokens:,}"
    if branches := model.run.record.get("merged"):
        table["branches merged"] = f"{len(branches)}; the data and flags below are the first one's"
    else:
        table["training time"] = duration(model.notes["train_time_s"])
    for key, name in FIGURES.items():
        if rows := [row for row in model.run.rows if row.get(key) is not None and row["step"] <= step]:
            table[name] = f"{rows[-1][key]:.4f}" + f" (at step {rows[-1]['step']:,})" * (rows[-1]["step"] != step)
    return table


def card(model: Trained, parameters: int, architecture: str | None, remarks: list[str], plot: bool) -> str:
    """`architecture` is transformers' class, or None for a bundle."""
    run = model.run
    assert run
    flags, trust = shareable(run.flags), "" if architecture else ", trust_remote_code=True"
    head: dict[str, Any] = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["trainsheet"]}
    facts = {"data": ", ".join(map(code, flags.get("data") or ())) or "the script's built-in corpus"}
    if model.tokenizer:
        facts["tokenizer"] = code(last_part(model.tokenizer.name))
    if run.is_lora:
        facts["base model"] = code(last_part(flags["model"]))
    typed = [name for name in run.record["typed"] if name in flags and name not in [*PLACES.split(), "model"]]
    facts["flags typed"] = ", ".join(code(f"{name}={flags[name]}") for name in typed) or "none"
    facts["versions"] = ", ".join(code(f"{name} {version}") for name, version in run.record["versions"].items())
    form = f"It loads as transformers' {code(architecture)}."
    if not architecture:
        form = "It comes with the code that trained it, in `_bundled.py`, which loading runs."
    usage = [
        "from transformers import AutoModelForCausalLM, AutoTokenizer",
        "",
        'path = "."  # this folder or its name',
    ]
    usage.append(f"model = AutoModelForCausalLM.from_pretrained(path{trust})")
    if model.tokenizer:
        usage.append(f"tokenizer = AutoTokenizer.from_pretrained(path{trust})")
        prompt = 'tokenizer("The", return_tensors="pt")'
        if model.chats:
            usage.append('turns = [{"role": "user", "content": "Hello"}]')
            prompt = 'tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")'
        usage.append(f"inputs = {prompt}")
        usage.append(
            f"print(tokenizer.decode(model.generate(**inputs, max_new_tokens={min(40, model.context // 2)})[0]))"
        )
    else:
        usage[0] = "from transformers import AutoModelForCausalLM"
    parts = [
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in head.items()), "---"]),
        f"# {code(run.path.resolve().name)}",
        f"A causal language model, trained with Trainsheet by {code(run.script_name)}. {form}",
        "\n".join(["```python", *usage, "```"]),
        "## Training",
        "\n".join(["| | |", "| --- | --- |", *(f"| {k} | {v} |" for k, v in figures(model, parameters).items())]),
        "Losses are in nats a token" + (", over the answers." if run.is_lora else "."),
        "\n".join(f"- {name}: {text}" for name, text in facts.items()),
        *["![The run's loss](loss.png)"] * plot,
        "## Notes",
        "\n".join(f"- {remark}" for remark in remarks),
    ]
    return "\n\n".join(parts) + "\n"
