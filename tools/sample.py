"""Continue a prompt with a run's model, and print the text as it comes.

    python tools/sample.py runs/my_run --prompt "ROMEO:"
    python tools/sample.py runs/my_run/checkpoints/step_00000500 --temperature 1 --top_p 0.9 --samples 3

It runs the code in the run's source/, so use it on runs that you trust. An export, or a Hugging Face model's folder or
name, may stand for the run. docs/models.md is the manual.
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from common.console import CONTROL, UserError, launch, warn
from tools._model_flags import ModelFlags, parse


@dataclass(kw_only=True)
class Config(ModelFlags):
    # -- Sampling
    prompt: str = ""
    """The text to continue. Default: the start of a document."""
    chat: bool | None = None
    """Put the prompt in the model's chat template as a user's turn, and print the answer alone. Default: if the model
    was tuned on that template."""
    tokens: int = 200
    """Generate at most this many."""
    stop: bool = True
    """End where the model ends its document or answer."""
    temperature: float = 0.8
    """The logits are divided by this; 0 always takes the likeliest token."""
    top_k: int = 0
    """Draw from only this many of the likeliest tokens; 0 for all."""
    top_p: float = 1.0
    """Of those, draw from only the fewest whose probabilities add up to this."""
    seed: int = 42
    """The same seed gives the same text."""
    samples: int = 1
    """How many texts, with a line of dashes between them."""


if __name__ == "__main__":
    typed_config = parse(Config, __doc__)  # answers --help and a mistyped flag before the slow imports

import numpy as np

from data.tokenizer import Tokenizer
from tools._load import load
from tools._trained import Trained


def probabilities(logits: np.ndarray, temperature: float, top_k: int, top_p: float) -> np.ndarray:
    order = np.argsort(-logits, kind="stable")[: (top_k or None) if temperature else 1]
    with np.errstate(over="ignore"):
        weights = np.exp((logits[order].astype(np.float64) - logits[order[0]]) / (temperature or 1))
    count = 1 + np.searchsorted(weights.cumsum(), top_p * weights.sum())
    chances = np.zeros(len(logits))
    chances[order[:count]] = weights[:count]
    return chances / chances.sum()


def generate(model: Trained, prompt: list[int], config: Config, draw: np.random.Generator) -> Iterator[int]:
    ids, stops, known = list(prompt), model.stop_ids * config.stop, model.text_tokenizer().vocab_size
    for _ in range(config.tokens):
        logits = model.next_logits(ids)[:known]
        if not np.isfinite(logits.max()):
            raise UserError(f"{config.run} gives logits that are not finite; try an earlier checkpoint")
        ids.append(
            int(draw.choice(len(logits), p=probabilities(logits, config.temperature, config.top_k, config.top_p)))
        )
        if ids[-1] in stops:
            return
        yield ids[-1]


def spell(tokenizer: Tokenizer, prompt: list[int], fresh: Iterable[int]) -> Iterator[str]:
    """The text that the fresh ids add. A character whose bytes are in several tokens waits for the last of them."""
    ids, waiting = prompt[-16:], ""  # a token's spelling may depend on what stands before it, but not far before
    while ids and tokenizer.decode(ids).startswith("\ufffd"):
        ids = ids[1:]
    shown = len(tokenizer.decode(ids))
    for token in fresh:
        ids.append(token)
        text = tokenizer.decode(ids)[shown:]
        ready = text.rstrip("\ufffd")
        waiting, shown = text[len(ready) :], shown + len(ready)
        yield ready
    yield waiting


def prompt_ids(model: Trained, prompt: str, chat: bool) -> list[int]:
    tokenizer = model.text_tokenizer()
    if chat and not model.chat:
        raise UserError("--chat needs a chat template, and this model has none; leave the flag out")
    if chat:
        turns = [{"role": "user", "content": prompt}]
        return model.chat.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
    if ids := [*model.opening, *tokenizer.encode(prompt)]:
        return ids
    if tokenizer.separator is None:
        raise UserError("the model's tokenizer has no token that starts a document; give a --prompt")
    return [tokenizer.separator]


def show(text: str) -> None:
    if sys.stdout.isatty():  # a model must not steer the terminal
        text = CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def main(config: Config) -> None:
    config.require("tokens samples", lambda n: n >= 1, "1 or more")
    config.require("temperature top_k seed", lambda x: x >= 0, "0 or more")
    config.require("top_p", lambda x: 0 < x <= 1, "above 0 and at most 1")
    if any("\ud800" <= character <= "\udfff" for character in config.prompt):
        raise UserError("--prompt has bytes that are no text in this terminal's encoding; pass it as UTF-8")
    if not config.temperature:
        config.idle("top_k top_p seed", "with --temperature 0")
    model = load(config)
    chat = model.chats if config.chat is None else config.chat
    prompt, draw = prompt_ids(model, config.prompt, chat), np.random.default_rng(config.seed)
    if len(prompt) > model.context:
        warn(f"the prompt has {len(prompt):,} tokens, and the model sees only the last {model.context:,}")
    try:
        for i in range(config.samples):
            show("-" * 40 + "\n" if i else "")
            show("" if chat else config.prompt)
            for text in spell(model.text_tokenizer(), prompt, generate(model, prompt, config, draw)):
                show(text)
            show("\n")
    except BrokenPipeError:  # the reader has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


if __name__ == "__main__":
    launch(lambda: main(typed_config))
