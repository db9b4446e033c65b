"""What the tools know of a trained language model, whichever script and framework it comes from."""

import re
import sys
import tokenize
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from common import checkpoints, folder
from common.console import Stop, UserError, reason
from common.files import read_json
from common.metrics import read_rows
from data.files import reading
from data.tokenizer import Tokenizer
from tools import _source

CONTEXT_FLAGS = ("seq_len", "sequence_length", "max_seq_length", "block_size", "context_length")
RECORD = "export.json"  # marks a folder that tools/export.py wrote


def speech_refusal(name: str) -> UserError:
    return UserError(
        f"{name} holds a speech model, which tools/transcribe.py runs; its training script evaluates and exports it"
    )


class RunFolder:
    """A run's record and code. `named` is the folder itself, its checkpoints/ or one checkpoint."""

    def __init__(self, path: Path, named: Path) -> None:
        self.path, self.named = path, named
        self.record = read_json(path / "config.json", folder.FORMAT)
        self.flags: dict[str, Any] = self.record["flags"]
        self.script_name: str = self.record["script"]
        self.rows = read_rows(path / "metrics.jsonl")
        self.files: dict[str, str] = {}
        source = path / "source"
        for file in sorted({*source.rglob("*.py"), source / self.script_name}):
            if not any(part.startswith(".") for part in file.relative_to(source).parts):
                with reading(str(file)), tokenize.open(file) as text:
                    self.files[file.relative_to(source).as_posix()] = text.read()

    @staticmethod
    def around(named: Path) -> "RunFolder | None":
        for path in (named, named.absolute(), named.resolve()):  # checkpoints/ may be a link, or `named` itself
            up = 1 if path.name == "checkpoints" else 2 if path.parent.name == "checkpoints" else 0
            path = path.parents[up - 1] if up else path
            if (path / "config.json").is_file() and "run_id" in read_json(path / "config.json"):
                return RunFolder(path, named)
        return None

    @property
    def is_speech(self) -> bool:
        return self.script_name == "train_asr_finetune.py" or any("val_wer" in row for row in self.rows)

    @property
    def is_jax(self) -> bool:
        return bool(re.search(r"^(import|from) (jax|flax)\b", self.files[self.script_name], re.MULTILINE))

    @property
    def is_lora(self) -> bool:
        return "lora_rank" in self.flags and "def find_base(" in self.files[self.script_name]

    @property
    def context(self) -> int:
        if not (name := next((name for name in CONTEXT_FLAGS if self.flags.get(name)), None)):
            raise UserError(f"{self.path} does not state its context; call that flag {' or '.join(CONTEXT_FLAGS)}")
        return self.flags[name]

    def script_and_config(self) -> tuple[Any, Any]:
        script = _source.import_script(self.files, self.script_name, self.path.resolve() / "source")
        return script, _source.make_config(script, self.flags, self.record["typed"])

    @contextmanager
    def running_its_code(self) -> Iterator[None]:
        """What the run's code prints goes to stderr, and what it raises becomes one line."""
        source = self.path.resolve() / "source"
        try:
            with redirect_stdout(sys.stderr):
                yield
        except Stop:
            raise
        except ModuleNotFoundError as error:
            raise UserError(
                f"{self.script_name} needs the module {error.name}; install it, or if it is yours copy it into {source}"
            ) from error
        except Exception as error:
            if type(error).__name__ == "UserError":  # the run's own class of that name
                raise UserError(str(error)) from error
            frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename.startswith(str(source))]
            place = f"{frames[-1].filename}, line {frames[-1].lineno}" if frames else source / self.script_name
            raise UserError(
                f"{place}: {type(error).__name__}: {reason(error)}; the tools need build_model(Config) to give a model "
                "that turns a batch of ids into logits"
            ) from error


class Trained:
    """Ids go in and numbers come out, as numpy arrays. The model is causal, so filler on the right changes nothing."""

    context: int
    vocab_size: int
    run: RunFolder | None = None  # None for a Hugging Face model
    checkpoint: Path
    notes: dict[str, Any]  # the checkpoint's step, training time and the script's own notes
    tokenizer: Tokenizer | None = None
    opening: tuple[int, ...] = ()  # what a pretrained model's tokenizer puts before every text
    chat: Any = None  # transformers' tokenizer, where the model has a chat template
    chats = False  # it was trained on that template

    def logits(self, ids: np.ndarray) -> np.ndarray:
        """(B, T) -> (B, T, V), in fp32."""
        raise NotImplementedError

    def nats(self, inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Each target's loss, (B, T). That of a negative target means nothing."""
        logits = self.logits(inputs)
        logits = logits - logits.max(-1, keepdims=True)
        right = np.take_along_axis(logits, targets.clip(0)[..., None], -1)[..., 0]
        return np.log(np.exp(logits, out=logits).sum(-1)) - right

    @contextmanager
    def at_full_speed(self) -> Iterator[None]:
        """For many large batches: the CPU is set up as a training script would."""
        yield

    def next_logits(self, ids: list[int]) -> np.ndarray:
        """Of the token after the last `context` of these."""
        return self.logits(np.array([ids[-self.context :]]))[0, -1]

    def check_length(self, length: int) -> None:
        """A table of positions ends where the context does."""
        try:
            self.logits(np.zeros((1, length), np.int64))
        except (RuntimeError, IndexError, ValueError, TypeError, AssertionError) as error:
            raise UserError(f"the model cannot take {length:,} tokens ({reason(error)}); lower --seq_len") from error

    @property
    def is_newest(self) -> bool:
        return all(step <= self.notes["step"] for step, _ in checkpoints.listed(self.checkpoint.parent))

    def text_tokenizer(self) -> Tokenizer:
        if not self.tokenizer:
            raise UserError("the model came without a tokenizer; name the one that made its ids with --tokenizer")
        return self.tokenizer

    @property
    def stop_ids(self) -> list[int]:
        """The ids that end a document or an answer."""
        markers = (self.tokenizer.after, self.tokenizer.before) if self.tokenizer else ()
        return [i for i in markers if i is not None]
