"""From the name that a user typed to a model that is ready to compute."""

import importlib.util
import re
from pathlib import Path

from common import folder
from common.console import UserError, warn
from data import tokenizer as tokenizers
from data.files import is_url
from tools._model_flags import ModelFlags
from tools._trained import RunFolder, Trained, speech_refusal


def need(why: str, *modules: str) -> None:
    if missing := [name for name in modules if not importlib.util.find_spec(name)]:
        raise UserError(f"{why} needs {' and '.join(missing)}; run: pip install {' '.join(missing)}")


def find_run(name: str) -> RunFolder | None:
    """None for what may be a Hugging Face folder or name."""
    path = Path(name).expanduser()
    if not name:
        raise UserError("name a run folder first, as in: runs/my_run; see --help")
    if is_url(name):
        raise UserError(f"{name} is not on this disk; copy the run folder here, and name the copy")
    if not path.is_dir():
        is_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not ("/" in name and path.parent.exists())
        if path.exists() or not is_name:
            raise UserError(f"{name} is no folder; name a run folder or one of its checkpoints")
        return None
    if (path / "adapter_config.json").exists():  # a LoRA run's export/
        if path.resolve().name != "export" or not (run := RunFolder.around(path.resolve().parent)):
            raise UserError(f"{name} is an adapter without its run; name the run folder, or a merged model")
        return run
    run = RunFolder.around(path)
    if run and run.is_speech:
        raise speech_refusal(name)
    if not run and not (path / "config.json").exists():
        raise UserError(f"{name} has no config.json; name a run folder or one of its checkpoints/step_* folders")
    return run


def load_run(run: RunFolder, device: str) -> Trained:
    if run.is_jax:
        need(f"a run of {run.script_name}", "jax", "flax")
        from tools._jax_model import JaxRun

        return JaxRun(run, device)
    need(f"a run of {run.script_name}", "torch")
    from tools._torch_model import LoraRun, TorchRun

    return (LoraRun if run.is_lora else TorchRun)(run, device)


def load(flags: ModelFlags) -> Trained:
    if run := find_run(flags.run):
        model = load_run(run, flags.device)
        if (run.path / "tokenizer").exists():
            model.tokenizer = tokenizers.load(str(run.path.resolve() / "tokenizer"))
        step = model.notes["step"]
        if run.script_name in folder.changed_since(run.record, step, unstated=-1 if model.is_newest else step):
            warn(f"{run.script_name} was edited during the run, and this earlier checkpoint gets its latest version")
        for path in folder.edited_in_source(run.path, run.record):
            warn(f"{path} has changed since the run recorded it, and is used as it now is")
    else:
        need(f"the Hugging Face model {flags.run}", "torch", "transformers")
        from tools._torch_model import HuggingFaceModel

        model = HuggingFaceModel(flags.run, flags.device)
    if flags.tokenizer:
        typed = tokenizers.load(flags.tokenizer)
        if model.tokenizer and model.tokenizer.identity != typed.identity:
            raise UserError(f"--tokenizer {flags.tokenizer} is not the model's own; leave the flag out")
        if typed.vocab_size > model.vocab_size:
            raise UserError(
                f"--tokenizer {flags.tokenizer} has {typed.vocab_size:,} ids and the model {model.vocab_size:,}; "
                "name the one that made the training data"
            )
        model.tokenizer = typed
    return model
