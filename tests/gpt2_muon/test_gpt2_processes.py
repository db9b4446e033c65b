"""The script as users launch it."""

import os
import pty
import signal
import subprocess
import sys
import termios
import time
from contextlib import suppress

import numpy as np
import pytest
from gpt2_support import ARCHS, SCRIPT, train
from safetensors.numpy import load_file

from bench import loader
from common.shards import llmc_header
from support import command, curve, launch, refusal, rows

SETTINGS = dict(steps=14, total_batch=768, val_every=7, val_tokens=700, save_every=4, precision="fp32", device="cpu")


@pytest.fixture(scope="module")
def flags(text_file):
    return ["--preset", "smoke", "--data", text_file, *(f"--{name}={value}" for name, value in SETTINGS.items())]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, text_file):
    return train(tmp_path_factory.mktemp("unbroken"), text_file, **SETTINGS)


def assert_identical(run, other):
    assert all(curve(run, key) == curve(other, key) for key in ("step", "loss", "grad_norm", "val_loss"))
    ours, theirs = (load_file(path / "checkpoints/step_00000014/model-00000.safetensors") for path in (run, other))
    assert all(np.array_equal(ours[name], theirs[name]) for name in theirs)


def assert_close(run, other):
    """Rounding grows as training goes on: the promise is 1e-4 over ten steps."""
    assert curve(run)[:10] == pytest.approx(curve(other)[:10], abs=1e-4)
    # In fela the gap between the norms grows up to tenfold a step, in fp64 too.
    assert curve(run, "grad_norm")[:5] == pytest.approx(curve(other, "grad_norm")[:5], rel=1e-4)
    assert curve(run) + curve(run, "val_loss") == pytest.approx(curve(other) + curve(other, "val_loss"), abs=1e-3)


def wait_for(condition, process):
    deadline = time.monotonic() + 600
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.005)


def test_with_no_flags_it_trains_on_the_builtin_corpus_and_says_so(tmp_path):
    output = launch(SCRIPT, "--stop_at", 1, "--val_every", 0, cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""}).stdout
    (run,) = (tmp_path / "runs").iterdir()
    assert "preset: cpu" in output and "no --data" in output and curve(run) == [pytest.approx(np.log(261), abs=0.01)]


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_it_learns_more_than_letter_frequencies(tmp_path, text_file, arch, optimizer):
    run = train(tmp_path, text_file, arch=arch, optimizer=optimizer, n_layer=2, steps=50)
    share = np.unique(np.fromfile(text_file, np.uint8), return_counts=True)[1] / text_file.stat().st_size
    assert curve(run, "val_bpb")[-1] < -(share * np.log2(share)).sum() - 1


def test_stopping_and_going_on_is_the_unbroken_run(tmp_path, flags, unbroken):
    assert launch(SCRIPT, *flags, "--out_dir", tmp_path, "--stop_at", 10).stdout.splitlines()[-1].startswith("stopped")
    output = launch(SCRIPT, *flags, "--out_dir", tmp_path, env={"LC_ALL": "C", "PYTHONIOENCODING": "ascii"}).stdout
    assert "after step 10" in output and "sample:" in output
    assert_identical(tmp_path, unbroken)


@pytest.mark.parametrize("arch", ARCHS)
def test_micro_batches_change_nothing_and_resumes_are_exact(tmp_path, text_file, arch):
    whole = train(tmp_path / "whole", text_file, arch=arch, **SETTINGS)
    assert_close(train(tmp_path / "five", text_file, arch=arch, device_batch=5, **SETTINGS), whole)  # 5 + 5 + 2 rows
    for stop_at in (3, None):
        train(tmp_path / "parts", text_file, arch=arch, stop_at=stop_at, **SETTINGS)
    assert_identical(tmp_path / "parts", whole)


def test_one_two_and_one_ranks_in_turn_agree_with_one(tmp_path, text_file, flags, unbroken):
    train(tmp_path, text_file, stop_at=1, **SETTINGS)
    launch(SCRIPT, *flags, "--out_dir", tmp_path, "--stop_at", 11, "--device_batch", 4, "--num_gpus", 2, ranks=2)
    assert_close(train(tmp_path, text_file, **SETTINGS), unbroken)


@pytest.mark.slow
def test_three_ranks_stop_together_on_one_ranks_signal_and_resume_exactly(tmp_path, flags, unbroken):
    """With three, the order of a sum matters, and one rank owns none of the two value gates."""
    launch(SCRIPT, *flags, "--out_dir", tmp_path / "whole", ranks=3)
    assert_close(tmp_path / "whole", unbroken)
    run = tmp_path / "parts"
    with subprocess.Popen(command(SCRIPT, *flags, "--out_dir", run, ranks=3)) as process:
        wait_for(lambda: (run / "log.txt").exists() and "step  1/14" in (run / "log.txt").read_text(), process)
        workers = subprocess.check_output(["pgrep", "-P", str(process.pid)]).split()
        os.kill(int(workers[-1]), signal.SIGTERM)
    assert (run / "log.txt").read_text().splitlines()[-1].startswith("interrupted: SIGTERM: saved step")
    launch(SCRIPT, *flags, "--out_dir", run, ranks=3)
    assert_identical(run, tmp_path / "whole")


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGINT])
def test_a_signal_during_a_save_loses_nothing(tmp_path, text_file, flags, unbroken, signum):
    default_sigint = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)  # noqa: E731
    with subprocess.Popen(command(SCRIPT, *flags, "--out_dir", tmp_path), preexec_fn=default_sigint) as process:
        wait_for(lambda: any(tmp_path.glob("checkpoints/*step_00000008*")), process)
        process.send_signal(signum)
    assert process.returncode == {signal.SIGKILL: -9, signal.SIGINT: 130}[signum]
    assert_identical(train(tmp_path, text_file, **SETTINGS), unbroken)


def test_a_flipped_bit_costs_one_checkpoint(tmp_path, text_file, unbroken, capsys):
    train(tmp_path, text_file, stop_at=10, **SETTINGS)
    content = bytearray((path := tmp_path / "checkpoints/step_00000010/training-00000.safetensors").read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert_identical(train(tmp_path, text_file, **SETTINGS), unbroken)
    assert "training-00000.safetensors fails its checksum" in capsys.readouterr().err


def test_divergence_ends_with_status_3_and_saves_no_bad_step(tmp_path, flags):
    done = launch(SCRIPT, *flags, "--out_dir", tmp_path, "--arch", "gpt2", "--matrix_lr", 1e30, status=3)
    assert done.stderr.startswith("diverged: step") and not list(tmp_path.glob("checkpoints/*"))


def write_shard(path, ids):
    path.write_bytes(llmc_header("<u2", len(ids)) + np.asarray(ids, "<u2").tobytes())


@pytest.mark.parametrize(
    ("name", "more", "cause"),
    [
        ("empty.txt", [], "empty.txt is empty"),
        ("cut.bin", [], "cut.bin is truncated"),
        ("high.bin", ["--tokenizer", "bytes"], "token id 999, outside the vocabulary of 261"),
        ("short.txt", [], "shorter than one window: it has 45 tokens and one takes 65"),
        ("column.csv", [], "no column 'text'"),
        (
            "high.bin",
            ["--total_batch", 1000],
            "--total_batch 1000 is not a multiple of 64 (1 rank(s) x 64 tokens); try 960 or 1024",
        ),
    ],
)
def test_bad_input_ends_with_status_2_and_one_line(tmp_path, name, more, cause):
    for file, text in {
        "empty.txt": "",
        "short.txt": "Just a few words. " * 2 + "And no more.",
        "column.csv": "id,body\n1,a\n",
    }.items():
        (tmp_path / file).write_text(text)
    write_shard(tmp_path / "high.bin", range(1000))
    (tmp_path / "cut.bin").write_bytes((tmp_path / "high.bin").read_bytes()[:-100])
    assert cause in refusal(SCRIPT, "--preset", "smoke", "--data", tmp_path / name, *more, cwd=tmp_path)
    assert not (tmp_path / "runs").exists()


def test_under_torchrun_bad_input_is_said_once(tmp_path, flags):
    errors = launch(SCRIPT, *flags, "--total_batch", 192, "--out_dir", tmp_path, ranks=2, status=1).stderr
    assert errors.count("is not a multiple of 128 (2 rank(s) x 64 tokens)") == 1 and "UserError" not in errors


def test_help_and_typos_do_not_wait_for_torch():
    for flag, status in [("--help", 0), ("--n_embed=3", 2)]:
        imported = launch(SCRIPT, flag, status=status, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
        assert "common.flags" in imported and "torch" not in imported and "numpy" not in imported


@pytest.mark.slow
def test_a_compiled_run_agrees_with_an_eager_one_and_either_resumes_the_other(tmp_path, text_file, flags):
    small, run = ["--n_layer", 1, "--out_dir", tmp_path / "run", "--compile"], tmp_path / "run"
    assert "compile: on" in launch(SCRIPT, *flags, *small, "--stop_at", 10).stdout
    assert "running uncompiled, as no compiler" in launch(SCRIPT, *flags, *small, env={"CXX": "absent"}).stderr
    assert_close(run, train(tmp_path / "eager", text_file, n_layer=1, **SETTINGS))


def test_a_terminal_gets_a_progress_bar(tmp_path, flags):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    with subprocess.Popen(command(SCRIPT, *flags, "--out_dir", tmp_path), stdout=theirs):
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while piece := os.read(ours, 4096):
                shown += piece
    assert b"\rstep " in shown and b" eta " in shown and b"| norm" not in shown
    assert (tmp_path / "log.txt").read_text().count("| norm") == len(rows(tmp_path)) == 14


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_memory_does_not_grow_with_the_shard():
    small, large = (loader.measure(megabytes, "smoke", steps=20)[0] for megabytes in (20, 400))
    assert 0 < large < 1.1 * small
