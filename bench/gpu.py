"""All that needs a card, in one command and under ten minutes.

    python bench/gpu.py

First the quicker GPU tests, then tokens per second, MFU and peak memory of each torch script beside its transformers
peer. It downloads nothing: models are random and data is generated. A part that fails or outlasts its share of
--minutes is named, and the rest go on. Much of the time is compilation, which a second run finds cached.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import os
import signal
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import numpy as np

from bench.harness import ROOT
from common import flags
from common.console import Stop, UserError, launch, say
from data.speech import write_lines

Part = Literal["tests", "gpt2", "lora", "asr", "speedrun", "dragon"]
SHARES: dict[Part, int] = {"tests": 9, "gpt2": 6, "lora": 3, "asr": 3, "speedrun": 6, "dragon": 11}


@dataclass(kw_only=True)
class Config(flags.Flags):
    parts: tuple[Part, ...] = tuple(SHARES)
    """tests is `pytest -m 'gpu and not slow'`. lora and asr are their benchmarks; the rest are bench/peers.py's."""
    minutes: float = 9.8
    """For all parts together. Each may overrun its share a little, and what it leaves goes to the later ones."""
    rehearse: bool = False
    """On the CPU and at toy sizes, to try the benchmark itself."""


def lora_flags(folder: Path, tiny: bool) -> list[object]:
    """A Llama of half a billion parameters, and examples of 64 to 1,024 tokens whose second half is the answer."""
    import torch
    import transformers

    d, L, V, T = (128, 2, 256, 128) if tiny else (2048, 8, 32000, 1024)
    config = transformers.LlamaConfig(
        hidden_size=d, num_hidden_layers=L, intermediate_size=4 * d, num_attention_heads=d // 64, vocab_size=V,
        num_key_value_heads=max(1, d // 256),
    )  # fmt: skip
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "llama")
    draw = np.random.default_rng(0)
    examples = [draw.integers(V, size=n).tolist() for n in draw.integers(64, T, 200)]
    rows = [{"input_ids": ids, "labels": [-100] * (len(ids) // 2) + ids[len(ids) // 2 :]} for ids in examples]
    write_lines(data := folder / "examples.jsonl", rows)
    size = ["--batch_size", 4 if tiny else 16, "--seq_len", T, "--steps", 3 if tiny else 60, "--no_compile"]
    return ["--preset", "gpu", "--model", folder / "llama", "--data", data, *size, "--peers", "padded"]


def asr_flags(folder: Path, tiny: bool) -> list[object]:
    """wav2vec2-base, and clips of noise of 2 to 12 seconds."""
    import transformers

    from data import audio

    small = dict(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32, conv_dim=[8] * 7)
    transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**small if tiny else {})).save_pretrained(folder / "encoder")
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder / "encoder")
    draw, rows = np.random.default_rng(0), list[dict[str, object]]()
    for i, seconds in enumerate(draw.uniform(2, 12, 30 if tiny else 400)):
        (folder / f"{i}.wav").write_bytes(audio.wav_bytes(draw.uniform(-0.3, 0.3, int(seconds * audio.RATE))))
        text = " ".join("".join(draw.choice(list("abcdefgh"), 5)) for _ in range(int(2 * seconds)))
        rows.append({"audio_filepath": f"{i}.wav", "text": text})
    write_lines(data := folder / "clips.jsonl", rows)
    size = ["--batch_seconds", 30 if tiny else 150, "--batches_per_step", 1, "--clips", len(rows), "--no_compile"]
    model = ["--model", folder / "encoder", "--tokenizer", "char"]
    return ["--preset", "gpu", *model, "--data", data, *size, "--peers", "tuned"]


def command(part: Part, folder: Path, rehearse: bool, memory_gb: float) -> list[object]:
    device = ["--device", "cpu" if rehearse else "cuda"]
    if part == "tests":
        files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if b"mark.gpu" in path.read_bytes()]
        workers = max(1, min(os.cpu_count() or 1, int(memory_gb / 4), 16))
        return ["-m", "pytest", "-q", "--disable-warnings", "-m", "gpu and not slow", "-n", workers, *files]
    if part in ("lora", "asr"):
        return [f"bench/{part}.py", *(lora_flags if part == "lora" else asr_flags)(folder, rehearse), *device]
    rows = max(1, int(min(80, memory_gb) / (5 if part == "dragon" else 2.5)))  # GB a row, so that the peer fits
    size = ["--tiny", "--no_compile"] if rehearse else ["--rows", rows, "--micro_steps", 16, "--steps", 3]
    return ["bench/peers.py", "--models", part, *size, *device]


def finishes(words: list[object], seconds: float, scratch: str) -> str | None:
    """Run Python with these arguments and its temporary files in `scratch`. Returns what went wrong, if anything."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    env = dict(os.environ, TMPDIR=scratch, TORCHINDUCTOR_CACHE_DIR=cache_dir())  # compiled code is to outlast the run
    process = subprocess.Popen([sys.executable, *map(str, words)], cwd=ROOT, env=env, start_new_session=True)
    try:
        return f"failed with status {status}" if (status := process.wait(seconds)) else None
    except subprocess.TimeoutExpired:
        return f"was stopped after {seconds:.0f} s"
    finally:
        with suppress(ProcessLookupError, PermissionError):  # with its own processes, which would keep the card busy
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def main(config: Config) -> None:
    deadline, faults = time.monotonic() + 60 * config.minutes, {}
    config.require("minutes", lambda x: x > 0, "above 0")
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    import torch

    if not (config.rehearse or torch.cuda.is_available()):
        raise UserError(f"torch {torch.__version__} sees no CUDA device; --rehearse tries the benchmark on the CPU")
    memory_gb = 8 if config.rehearse else torch.cuda.get_device_properties(0).total_memory / 1e9
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    with tempfile.TemporaryDirectory() as root, ThreadPoolExecutor(1) as pool:
        folders = [tempfile.mkdtemp(dir=root) for _ in config.parts]
        prepared = [  # models and data are made while the tests run
            pool.submit(command, part, Path(folder), config.rehearse, memory_gb)
            for part, folder in zip(config.parts, folders, strict=True)
        ]
        for i, part in enumerate(config.parts):
            say(f"\n== {part}")
            wait(prepared[: 1 if part == "tests" else None])
            words, start = prepared[i].result(), time.monotonic()
            share = SHARES[part] / (SHARES[part] + sum(SHARES[later] for later in config.parts[i + 1 :]) * 2 / 3)
            if fault := finishes(words, max(0.0, deadline - start) * share, folders[i]):
                faults[part] = fault
            say(f"{part} {fault or f'took {time.monotonic() - start:.0f} s'}")
    if faults:
        told = "; ".join(f"{part} {fault}" for part, fault in faults.items())
        raise Stop(f"{told}. --parts {' '.join(faults)} gives them all the time")


if __name__ == "__main__":
    launch(lambda: main(flags.parse(Config, __doc__)))
