import shlex
import shutil

import pytest
from lora_support import (
    AWKWARD,
    IDLE_RANK,
    alpaca,
    arguments,
    random_examples,
    save_model,
    save_rows,
    train,
    write_records,
)

from common.files import cache_dir, lock
from support import launch


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """In several shards."""
    return save_model(tmp_path_factory.mktemp("llama"), shard="30KB")


@pytest.fixture(scope="session")
def records(tmp_path_factory):
    return write_records(tmp_path_factory.mktemp("records") / "alpaca.jsonl", alpaca(50))


@pytest.fixture(scope="session")
def two_ranks(llama, records):
    """A folder with every run that needs two ranks. They share one launch, which all of pytest's workers share."""
    root = cache_dir() / "lora_two_ranks"
    with lock(root.with_suffix(".lock"), wait=True):
        if (root / "stderr").exists():
            return root
        shutil.rmtree(root, ignore_errors=True)
        root.mkdir()
        tied = save_model(root / "tied", "qwen2", tie_word_embeddings=True, tokenizer=False)
        bare, rows = save_model(root / "bare", tokenizer=False), save_rows(root / "rows", random_examples([16] * 45))
        awkward = dict(model=llama, data=records, **AWKWARD)
        runs = [
            ("fsdp", awkward | dict(fsdp=True, activation_checkpointing=True, merge=True)),
            ("relay", awkward | dict(fsdp=True, stop_at=5)),
            ("relay", awkward | dict(stop_at=8)),
            ("idle", dict(model=tied, data=records, fsdp=True, **IDLE_RANK)),
            ("mlperf", dict(model=bare, data=rows, preset="mlperf", steps=25, val_every=5, micro_tokens=32, log_every=1,
                            mllog=root / "result_0.txt")),
        ]  # fmt: skip
        train(llama, [records], root / "relay", stop_at=2, **AWKWARD)
        lines = [shlex.join(arguments(out_dir=root / name, **flags)) for name, flags in runs]
        lines.append(shlex.join(arguments(out_dir="apart", merge=True, **awkward)))
        done = launch("tests/lora/lora_ranks_worker.py", *lines, ranks=2, cwd=root)
        train(llama, [records], root / "relay", **AWKWARD)
        (root / "stderr").write_text(done.stderr)
    return root
