"""Write a run's model as a Hugging Face folder: safetensors, the tokenizer and a model card.

    python tools/export.py runs/my_run
    python tools/export.py runs/my_run/checkpoints/step_00000500 --out_dir my_model

GPT-2, the JAX model and LoRA runs become transformers' own models. The others, and changed copies, take the run's code
along and load with trust_remote_code=True. Each export is loaded again, and kept only if it gives the run's logits.

It runs the code in the run's source/, so use it on runs that you trust. docs/models.md is the manual.
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

import shutil
import uuid
from dataclasses import dataclass
from typing import Any

from common.console import UserError, launch, reason, say, warn
from tools._model_flags import ModelFlags, parse


@dataclass(kw_only=True)
class Config(ModelFlags):
    # -- Export
    out_dir: str | None = None
    """The folder to write. Default: export/ in the run folder; for LoRA, export/merged/ beside the adapter."""
    bundle: bool = False
    """Take the run's code along even where transformers has the architecture."""


if __name__ == "__main__":
    typed_config = parse(Config, __doc__)  # answers --help and a mistyped flag before the slow imports
    from tools._load import find_run, need

    launch(lambda: find_run(typed_config.run))
    launch(lambda: need("exporting a run", "torch", "transformers"))

import numpy as np
import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from common.files import file_digest, read_json, sync, write_json, writing
from common.state import model_tensors
from tools import _hf_tokenizer, _native
from tools._card import card, code, shareable
from tools._load import find_run, load
from tools._trained import RECORD, RunFolder

FORMAT = 1
TOLERANCE = 1e-4  # of the largest logit
PROBE_TOKENS, PROBE_LOGITS = 4096, 1 << 27


def run_tensors(model: Any) -> dict[str, Tensor]:
    return _native.jax_tensors(model) if model.run.is_jax else model_tensors(model.module)


def write_model(model: Any, settings: dict[str, Any], tensors: dict[str, Tensor], folder: Path) -> None:
    markers: dict[str, Any] = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    if model.run.is_lora:  # the base's, and the token that ends the answers it was tuned on
        generation = model.script.generation_settings(model.base, None)
        markers = {name: generation.get(name, model.base.config.get(name)) for name in markers}
        generation["eos_token_id"] = list(dict.fromkeys((generation["eos_token_id"] or []) + model.stop_ids)) or None
        settings = markers | settings
    else:
        if model.tokenizer:
            markers = {f"{name}_token_id": i for name, i in _hf_tokenizer.marker_ids(model.tokenizer).items()}
        generation, settings = markers, settings | markers
    write_json(folder / "config.json", settings | {"dtype": "float32"})
    write_json(folder / "generation_config.json", generation)
    try:
        weights = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    shutil.copymode(folder / "config.json", folder / "model.safetensors")  # which is born private


def write_bundle(model: Any, folder: Path) -> None:
    """transformers caches and saves only flat modules that the wrapper imports, so the run's code becomes one."""
    run, here, tensors = model.run, Path(__file__).parent, run_tensors(model)
    shutil.copyfile(here / "_wrapper.py", folder / "modeling_trainsheet.py")
    shutil.copyfile(here / "_source.py", folder / "_source.py")
    lines = ['"""The code that trained the model, line for line, by file."""', "", "FILES = {"]
    for name, text in run.files.items():
        lines += [f"    {name!r}: (", *(f"        {line!r}" for line in text.splitlines(True) or [""]), "    ),"]
    (folder / "_bundled.py").write_text("\n".join([*lines, "}", ""]), encoding="utf-8")
    flags = shareable(run.flags) | ({"model": model.config.model} if run.is_lora else {})
    about = {"format": FORMAT, "script": run.script_name, "framework": "jax" if run.is_jax else "torch"}
    classes = {"AutoConfig": "TrainsheetConfig", "AutoModelForCausalLM": "TrainsheetForCausalLM"}
    settings = dict(
        model_type="trainsheet", architectures=["TrainsheetForCausalLM"], vocab_size=model.vocab_size,
        auto_map={auto: f"modeling_trainsheet.{name}" for auto, name in classes.items()},
        max_position_embeddings=model.context, use_cache=False,
        tie_word_embeddings=not run.is_jax and len(tensors) < len(model.module.state_dict()),
        trainsheet=about | {"flags": flags, "typed": [name for name in run.record["typed"] if name in flags]},
    )  # fmt: skip
    write_model(model, settings, tensors, folder)


def probe(model: Any) -> np.ndarray:
    """A full context of one document's ids."""
    length = min(model.context, PROBE_TOKENS, PROBE_LOGITS // model.vocab_size)
    markers = [model.tokenizer.before, model.tokenizer.after] if model.tokenizer else []
    ids = np.setdiff1d(np.arange(model.vocab_size), [i for i in markers if i is not None])
    return np.random.default_rng(0).choice(ids, (1, length))


def error_of(folder: Path, ids: np.ndarray, expected: np.ndarray, bundled: bool) -> float:
    """How far the logits of the folder's model are from the run's, as a share of the largest."""
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, trust_remote_code=bundled, use_kernels=False, output_loading_info=True
    )
    if odd := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
        raise ValueError(f"{odd[0]} is not both in the model and in its file")
    with torch.no_grad():
        found = loaded(torch.from_numpy(ids), use_cache=False).logits.numpy()
    finite = np.isfinite(expected)  # a model may rule ids out with -inf
    if found.shape != expected.shape or not np.array_equal(found[~finite], expected[~finite]):
        return np.inf
    return float(np.abs(found[finite] - expected[finite]).max() / max(np.abs(expected[finite]).max(), 1e-30))


def write_checked(model: Any, folder: Path, bundle: bool) -> tuple[str | None, float]:
    """Write the model, natively if that gives the run's logits. Returns transformers' class, if any, and the error."""
    with model.run.running_its_code():
        expected = model.logits(ids := probe(model))
    convert = "--bundle asks for it" if bundle else _native.converter(model)
    if not isinstance(convert, str):
        try:
            settings, tensors = convert(model)
            write_model(model, settings, tensors, folder)
            del tensors
            if (error := error_of(folder, ids, expected, bundled=False)) <= TOLERANCE:
                return (settings.get("architectures") or [settings["model_type"]])[0], error
            convert = f"as transformers' {settings['model_type']} its logits would be off by {error:.1e} of the largest"
        except (KeyError, AttributeError, ValueError, RuntimeError) as failure:
            convert = f"its weights do not fit transformers' model ({reason(failure)})"
    say(f"export: the run's code goes along, as {convert}")
    write_bundle(model, folder)
    with model.run.running_its_code():
        error = error_of(folder, ids, expected, bundled=True)
    if not error <= TOLERANCE:
        raise UserError(
            f"loaded again, the model's logits are off by {error:.1e} of the largest, so nothing was written; its "
            "forward pass must be finite, draw no random numbers in eval mode, and keep its state in its state_dict"
        )
    return None, error


def write_tokenizer(model: Any, folder: Path) -> list[str]:
    """Returns what the card should say of it."""
    if not model.tokenizer:
        warn("the run has no tokenizer, so neither has the export; --tokenizer names the one that made its ids")
        return ["There is no tokenizer: the model was trained on token ids that named none."]
    if model.run.is_lora and model.original_tokenizer:
        model.original_tokenizer.save_pretrained(folder)
        return []
    _hf_tokenizer.write(model.tokenizer, folder, model.context)
    theirs = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    if (text := _hf_tokenizer.disagreement(model.tokenizer, theirs)) is None:
        return ["The tokenizer adds no marker to a text, and reads a special token's spelling as text, as in training."]
    if model.tokenizer.kind != "sentencepiece":
        raise UserError(f"transformers gives other ids for {text!r} than the run's tokenizer, so nothing was written")
    warn(f"tokenizer.json gives other ids than SentencePiece for {text!r}; tokenizer.model, beside it, is exact")
    return [f"`tokenizer.json` departs from training on texts such as {code(text)}. `tokenizer.model` is exact."]


def destination(config: Config, run: RunFolder) -> Path:
    """Only an export of the same run that this tool wrote is ever replaced."""
    usual = run.path / "export" / "merged" if run.is_lora else run.path / "export"
    folder = Path(config.out_dir).expanduser() if config.out_dir else usual
    if config.out_dir and "://" in config.out_dir:
        raise UserError(f"--out_dir {config.out_dir} is not on this disk; export to a folder, and upload that")
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file; choose another --out_dir")
    if (folder / RECORD).exists():
        if read_json(folder / RECORD, FORMAT).get("run_id") != run.record["run_id"]:
            raise UserError(f"{folder} holds another run's export; remove it or choose another --out_dir")
    elif folder.exists() and (held := min(folder.iterdir(), default=None)):
        raise UserError(f"{folder} has {held.name}, which this tool did not write; choose another --out_dir")
    return folder


def publish(draft: Path, folder: Path) -> None:
    """By renaming. Files that a user added to an earlier export stay, and so do those that the user changed."""
    for path in draft.iterdir():
        sync(path)
    earlier = draft.with_suffix(".earlier")
    if Path.cwd().is_relative_to(folder):
        warn('the current folder is replaced; to see the new one, run: cd "$PWD"')
    if (folder / RECORD).exists():
        checksums = read_json(folder / RECORD, FORMAT).get("sha256", {})
        ours = {RECORD} | {
            name for name, was in checksums.items() if (folder / name).is_file() and file_digest(folder / name) == was
        }
        folder.rename(earlier)
    draft.rename(folder)
    sync(folder.parent)
    if earlier.exists():
        for path in [path for path in sorted(earlier.iterdir(), reverse=True) if path.name not in ours]:
            kept = folder / path.name
            while kept.exists() or (kept.name in checksums):
                kept = kept.with_name(f"{kept.name}.yours")
            path.rename(kept)
            if kept.name != path.name:
                warn(f"{path.name} was not as this tool wrote it, so it is kept as {kept}")
        shutil.rmtree(earlier)


def main(config: Config) -> Path:
    if not (run := find_run(config.run)):
        raise UserError(f"{config.run} is not a run; name a run folder or one of its checkpoints")
    shown = destination(config, run)
    model: Any = load(config)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    folder, step = shown.resolve(), model.notes["step"]
    draft = folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with writing(shown):
            draft.mkdir(parents=True)
            architecture, error = write_checked(model, draft, config.bundle)
            remarks = [f"On export, its fp32 logits were within {error:.1e} of the run's, as a share of the largest."]
            remarks += write_tokenizer(model, draft)
            if run.is_jax and run.flags.get("mask_documents"):
                remarks.append(
                    "In training, attention stayed within each document. Here it does not: pass one at a time."
                )
            if run.is_jax and not architecture:
                remarks.append(
                    "It computes with JAX and gives no gradients. It needs jax, flax, optax and orbax-checkpoint."
                )
            if run.is_lora and not architecture:
                remarks.append("Its code builds on the base model, which loading must be able to find.")
            if plot := model.is_newest and (run.path / "loss.png").exists():
                shutil.copyfile(run.path / "loss.png", draft / "loss.png")
            weights = model.weights.values() if run.is_jax else model.module.parameters()
            count = sum(int(np.prod(weight.shape)) for weight in weights)
            (draft / "README.md").write_text(card(model, count, architecture, remarks, plot), encoding="utf-8")
            checksums = {path.name: file_digest(path) for path in sorted(draft.iterdir()) if path.is_file()}
            about = {"format": FORMAT, "run_id": run.record["run_id"], "step": step, "chats": model.chats}
            write_json(draft / RECORD, about | {"files": sorted([RECORD, *checksums]), "sha256": checksums})
            publish(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    form = f"transformers' {architecture}" if architecture else "a model that loads with trust_remote_code=True"
    say(f"export: step {step} is in {shown}, as {form}; its logits are within {error:.1e} of the run's")
    return shown


if __name__ == "__main__":
    launch(lambda: main(typed_config))
