"""Whole runs: resumes, signals, damage, several hosts and a folder in a bucket."""

import asyncio
import json
import re
import shutil
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import tensorstore
from jax_support import SCRIPT, TINY, finish, hosts, signal_at
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import train_tpu_jax as script
from common import jax_checkpoints
from common.console import Diverged, UserError
from common.mirror import Mirror
from common.remote import Store
from common.world import World
from support import ROOT, curve, rows
from train_tpu_jax import Config

LONG = TINY | dict(steps=60, use_streaming=True, streaming_buffer_size=40, keep_every=10, save_every=10)


def here(**flags):
    """In this process, on its eight devices."""
    flags = {name: str(value) if name.endswith(("dir", "checkpoint")) else value for name, value in flags.items()}
    return script.main(Config(**flags))


def saved(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def sums(run, step):
    return json.loads((run / f"checkpoints/step_{step:08d}/notes/checkpoint.json").read_text())["sums"]


@pytest.fixture(scope="module", autouse=True)
def compile_once():
    """Runs in this process share the programs that are the same text."""
    programs, compile_ = {}, jax.stages.Lowered.compile

    def remembered(lowered, *options):
        if (text := lowered.as_text()) not in programs:
            programs[text] = compile_(lowered, *options)
        return programs[text]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.stages.Lowered, "compile", remembered)
        yield


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, documents_file):
    """One process with one device."""
    folder = tmp_path_factory.mktemp("unbroken")
    with hosts(folder, 1, **LONG, data=documents_file, out_dir=folder / "run") as processes:
        finish(processes)
    return folder / "run"


@pytest.fixture(scope="module")
def short(tmp_path_factory, documents_file):
    """Flags, and their run on eight devices."""
    flags = TINY | dict(data=documents_file, steps=6, save_every=2, val_every=3)
    run = here(
        **flags, out_dir=tmp_path_factory.mktemp("short") / "run", tensorboard=True, profile_steps=1, peak_tflops=1.0
    )
    return flags, run


def test_the_run_folder(short):
    _, run = short
    assert {"config.json", "log.txt", "loss.png", "source", "tokenizer"} <= {path.name for path in run.iterdir()}
    assert saved(run) == [f"step_0000000{step}" for step in (2, 4, 6)]
    assert sorted(path.parts[-5] for path in run.glob("profile/*/*/*/*/*.xplane.pb")) == [
        f"step_0000000{n}" for n in "456"
    ]
    last = rows(run)[-1]
    assert last["tokens"] == 6 * 8 * 32 and last["mfu"] > 0 and last["peak_memory_bytes"] > 0 and last["epoch"] > 0
    assert [row["step"] for row in rows(run, "val_bpb")] == [0, 3, 6]
    assert curve(run, "val_loss")[0] == pytest.approx(np.log(261), abs=0.05)
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(curve(run))


def test_sigterm_then_sigkill_and_restarts_give_the_unbroken_run_bit_for_bit(unbroken, documents_file, tmp_path):
    flags = LONG | dict(data=documents_file, out_dir=(run := tmp_path / "run"))
    with hosts(tmp_path, 1, **flags) as processes:
        signal_at(processes, "step  2/60")
        step = int(re.search(r"SIGTERM: saved step (\d+)", finish(processes, 143)[0])[1])
    with hosts(tmp_path, 1, **flags | dict(save_every=1)) as processes:  # the kill lands in a save
        signal_at(processes, f"step {step + 3:2}/60", signum=signal.SIGKILL)
        assert f"after step {step}" in finish(processes, -9)[0]
    with hosts(tmp_path, 1, **flags) as processes:
        finish(processes)
    assert curve(run) == curve(unbroken) and curve(run, "val_loss") == curve(unbroken, "val_loss")
    assert sums(run, 60) == sums(unbroken, 60) and all(re.fullmatch(r"step_\d+", name) for name in saved(run))


@pytest.mark.slow
def test_two_hosts_without_a_shared_folder_match_one_and_stop_together(unbroken, documents_file, tmp_path):
    flags = LONG | dict(data=documents_file, out_dir=f"file://{tmp_path}/bucket/run")
    with hosts(tmp_path, 2, **flags) as processes:
        signal_at(processes, "step  2/60", victim=1)
        assert all(f"resume with --out_dir {flags['out_dir']}" in text for text in finish(processes, 143))
    with hosts(tmp_path, 2, **flags) as processes:
        finish(processes)
    with hosts(tmp_path, 2, **flags | dict(out_dir=tmp_path / "whole")) as processes:
        finish(processes)
    run = tmp_path / "bucket/run"
    assert curve(run) == curve(tmp_path / "whole") and sums(run, 60) == sums(tmp_path / "whole", 60)
    print(f"largest loss difference {np.abs(np.subtract(curve(run), curve(unbroken))).max():.1e}")
    np.testing.assert_allclose(curve(run), curve(unbroken), rtol=0, atol=1e-4)
    assert (run / "log.txt").read_text().splitlines()[-1].startswith("done: step 60/60") and not (
        run / ".lease"
    ).exists()


def test_rows_that_span_two_hosts_continue_a_checkpoint_past_a_damaged_one(unbroken, documents_file, tmp_path):
    shutil.copytree(unbroken, run := tmp_path / "run", ignore=shutil.ignore_patterns("step_000000[3-6]0"))
    shutil.rmtree(run / "checkpoints/step_00000020/arrays/ocdbt.process_0")
    flags = LONG | dict(data=documents_file, out_dir=run, stop_at=20, sequence_parallel_size=2, tensor_parallel_size=2)
    with hosts(tmp_path, 2, devices=2, **flags, gradient_accumulation_steps=2) as processes:
        assert all("after step 10" in text for text in finish(processes))
    np.testing.assert_allclose(curve(run), curve(unbroken)[:20], rtol=0, atol=1e-4)


@pytest.mark.slow
def test_hosts_refuse_together(documents_file, text_file, tmp_path):
    with hosts(tmp_path, 2, **TINY, data=documents_file, extra={1: dict(data=text_file)}) as processes:
        assert all("error: training data (content hash) is" in text for text in finish(processes, 2))
    with hosts(tmp_path, 2, **TINY, data=documents_file) as processes:
        assert all("error: process 1 cannot see runs/" in text for text in finish(processes, 2))


@pytest.mark.slow
def test_a_host_that_compiles_slowly_is_waited_for(tmp_path, monkeypatch):
    """For longer than the 30 s in which the hosts of a CPU's first collective must meet."""
    head, source = "def compile_losses(self) -> Future[Any]:\n", (ROOT / SCRIPT).read_text()
    assert head in source
    pause = "        __import__('time').sleep(40 * jax.process_index())\n"
    (slow := tmp_path / "train_slow.py").write_text(source.replace(head, head + pause))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    with hosts(tmp_path, 2, script=slow, **TINY) as processes:
        assert "done: step 10/10" in finish(processes)[0]


@pytest.mark.slow
def test_a_pod_without_data_or_a_shared_folder_trains_without_saving(tmp_path):
    with hosts(tmp_path, 2, **TINY | dict(max_seq_length=128, steps=2, use_flash_attention=True)) as processes:
        said = finish(processes)[0]
    assert "fast path: splash attention" in said
    assert "saves no checkpoints" in said and "done: step 2/2" in said and not list(tmp_path.glob("**/checkpoints"))


def test_a_checkpoint_of_one_device_resumes_on_eight(unbroken, documents_file, tmp_path):
    start = unbroken / "checkpoints/step_00000010"
    run = here(**LONG, data=documents_file, out_dir=tmp_path, resume_from_checkpoint=start, stop_at=20)
    print(f"largest loss difference {np.abs(np.subtract(curve(run), curve(unbroken)[10:20])).max():.1e}")
    np.testing.assert_allclose(curve(run), curve(unbroken)[10:20], rtol=0, atol=1e-4)


def flip_bits(folder):
    for path in (path for path in folder.glob("arrays/**/d/*") if path.stat().st_size > 2000):
        content = bytearray(path.read_bytes())
        content[1000] ^= 1
        path.write_bytes(content)


def cut_short(folder):
    largest = max(folder.glob("arrays/**/d/*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:50])


def swap_arrays(folder):
    """Files that are sound in themselves, which only the sums tell apart."""
    shutil.rmtree(folder / "arrays")
    shutil.copytree(folder.with_name("step_00000002") / "arrays", folder / "arrays")


def edit_notes(folder):
    path = folder / "notes/checkpoint.json"
    path.write_text(path.read_text().replace('"step": 6', '"step": 5'))


@pytest.mark.parametrize("damage", [flip_bits, cut_short, swap_arrays, edit_notes])
def test_a_damaged_checkpoint_is_named_kept_and_passed_over(short, tmp_path, capsys, damage):
    flags, whole = short
    shutil.copytree(whole, run := tmp_path / "run")
    damage(run / "checkpoints/step_00000006")
    here(**flags, out_dir=run)
    said = capsys.readouterr().err
    assert "damaged checkpoint" in said and "bound method" not in said and "step_00000006.damaged" in saved(run)
    assert curve(run) == curve(whole) and sums(run, 6) == sums(whole, 6)
    if damage is edit_notes:  # and the one that was set aside does not trouble the next start
        here(**flags, out_dir=run)
        assert "after step 6" in capsys.readouterr().out and "step_00000006.damaged" in saved(run)


def test_a_model_that_no_longer_fits_leaves_the_runs_record(short, tmp_path, monkeypatch):
    def with_a_new_weight(norm, d):
        norm.gain, norm.bias = (script.nnx.Param(script.jnp.ones(d)) for _ in range(2))

    flags, whole = short
    shutil.copytree(whole, run := tmp_path / "run")
    monkeypatch.setattr(script.Norm, "__init__", with_a_new_weight)
    with pytest.raises(UserError, match="bias"):
        here(**flags | dict(steps=8), out_dir=run)
    assert (run / "config.json").read_text() == (whole / "config.json").read_text() and saved(run) == saved(whole)


def test_a_run_is_left_alone_when_it_cannot_be_resumed(short, tmp_path, text_file):
    flags, whole = short
    shutil.copytree(whole, run := tmp_path / "run")
    with pytest.raises(UserError, match="training data"):
        here(**flags | dict(data=text_file), out_dir=run)
    for folder in run.glob("checkpoints/*/arrays"):
        shutil.rmtree(folder)
    with pytest.raises(UserError, match="or any checkpoint before it"):
        here(**flags, out_dir=run)
    assert saved(run) == saved(whole) and rows(run) == rows(whole)


def test_a_step_that_is_not_finite_is_never_saved(short, tmp_path):
    flags, _ = short
    with pytest.raises(Diverged, match="step 2 has"):  # its loss and gradient are finite, and its weights are not
        here(**flags | dict(save_every=1), out_dir=tmp_path, learning_rate=1e38, warmup_steps=1)
    assert saved(tmp_path) == ["step_00000001"]


def test_a_failed_save_ends_the_run_and_prunes_nothing(short, tmp_path, monkeypatch):
    flags, whole = short
    shutil.copytree(whole, run := tmp_path / "run")

    def full_disk(*_):
        raise ValueError(f"RESOURCE_EXHAUSTED: Error writing {'/a/long/path' * 40} [ENOSPC No space left on device]")

    monkeypatch.setattr(jax_checkpoints.ocp.StandardCheckpointHandler, "finalize", full_disk)
    with pytest.raises(UserError, match="step_00000008: No space left"):
        here(**flags | dict(steps=40), out_dir=run, keep_last=1)
    assert set(saved(whole)) <= set(saved(run)) and "step_00000008" not in saved(run)


def test_writes_that_outlive_a_failed_save_print_no_traceback(tmp_path, monkeypatch):
    def late_write():
        promise, future = tensorstore.Promise.new()
        (loop := asyncio.new_event_loop()).run_until_complete(asyncio.wait([loop.create_task(wait(future))], timeout=0))
        loop.close()
        promise.set_result(1)

    async def wait(future):
        await future

    shown = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: shown.append(str(report.exc_value)))
    late_write()
    jax_checkpoints.OrbaxCheckpoints(tmp_path, World(), 1, 0, enabled=False)
    late_write()
    assert shown.count("Event loop is closed") == 1


def test_the_checksum_makes_no_copy_of_the_state():
    whole = jax.NamedSharding(jax.make_mesh((1,), ("x",)), jax.P())
    like = jax.ShapeDtypeStruct((4, 512, 512), np.float32, sharding=whole)
    state = jax_checkpoints.JaxState({"w": like}, SimpleNamespace(like=like), {}, World())
    values = np.random.default_rng(0).standard_normal(like.shape, np.float32)
    assert state.sums({"w": jax.device_put(values, whole)}) == {"w": values.view(np.uint32).sum(dtype=np.uint32)}
    assert state._bit_sums.memory_analysis().temp_size_in_bytes < values.nbytes / 100


def test_bad_data_in_mid_stream_saves_the_steps_before_it(documents_file, tmp_path):
    (path := tmp_path / "cut.jsonl").write_text(documents_file.read_text() + '{"text": "cut o')
    flags = LONG | dict(steps=500, save_every=0, log_memory_usage=False)
    with pytest.raises(UserError, match="line 301"):
        here(**flags, data=path, val_data=documents_file, out_dir=tmp_path / "run")
    last = rows(tmp_path / "run")[-1]
    assert saved(tmp_path / "run") == [f"step_{last['step']:08d}"] and "peak_memory_bytes" not in last
    path.write_text(documents_file.read_text())  # mended, it goes on where it was
    flags |= dict(data=path, val_data=documents_file, stop_at=last["step"] + 2)
    here(**flags, out_dir=tmp_path / "on", resume_from_checkpoint=tmp_path / "run")
    assert curve(tmp_path / "on") == curve(here(**flags, out_dir=tmp_path / "whole"))[-2:]


def test_a_read_that_fails_once_demotes_nothing_and_only_unfinished_saves_are_swept(short, tmp_path, monkeypatch):
    flags, whole = short
    shutil.copytree(whole, run := tmp_path / "run")
    for name in ("best", "step_00000007.orbax-checkpoint-tmp"):
        (run / "checkpoints" / name).mkdir()
    handler, failures = jax_checkpoints.ocp.StandardCheckpointHandler, [OSError("503 Service Unavailable")]
    restore = handler.restore

    def flaky(*given, **options):
        if failures:
            raise failures.pop()
        return restore(*given, **options)

    monkeypatch.setattr(handler, "restore", flaky)
    here(**flags, out_dir=run, resume_from_checkpoint=tmp_path / "long gone")
    assert not failures and saved(run) == ["best", *saved(whole)]


def test_a_finished_run_and_a_foreign_bucket_are_refused(short, tmp_path):
    flags, whole = short
    with pytest.raises(UserError, match="--steps counts from"):
        here(**flags, out_dir=tmp_path / "on", resume_from_checkpoint=whole)
    (tmp_path / "theirs/checkpoints").mkdir(parents=True)
    with pytest.raises(UserError, match="has checkpoints but no config"):
        here(**flags, out_dir=f"file://{tmp_path}/theirs")


def test_the_clock_saves_too_and_nothing_compiles_after_the_first_step(short, tmp_path, monkeypatch):
    flags, compiles, counts = short[0] | dict(save_every=0, val_every=1), [], []
    rate = script.learning_rate

    def listen(event, _, **__):
        compiles.extend([event] * event.endswith("backend_compile_duration"))

    monkeypatch.setattr(script, "learning_rate", lambda *given: counts.append(len(compiles)) or rate(*given))
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        here(**flags, out_dir=tmp_path, save_minutes=1e-9, keep_last=2, keep_every=3)
        assert set(counts[1:]) == {len(compiles)}
        jax.jit(lambda x: x + 1)(1)
        assert len(compiles) > counts[-1]  # the listener hears
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert saved(tmp_path) == [f"step_0000000{step}" for step in (3, 5, 6)]
    here(**flags | dict(steps=7), out_dir=tmp_path, keep_last=1)  # without --keep_every, what it kept stays
    assert saved(tmp_path) == [f"step_0000000{step}" for step in (3, 6, 7)]


def test_an_empty_disk_resumes_from_a_mirror_or_a_bucket(short, tmp_path, capsys):
    flags, whole = short
    remote, bucket = str(tmp_path / "mirror"), f"file://{tmp_path}/bucket"
    for first, second in (dict(out_dir=tmp_path / name, remote=remote) for name in "ab"), [dict(out_dir=bucket)] * 2:
        here(**flags, **first, stop_at=4)
        here(**flags, **second)
        assert "after step 4" in capsys.readouterr().out
    for run in (tmp_path / name for name in ("b", "mirror", "bucket")):
        assert curve(run) == curve(whole) and sums(run, 6) == sums(whole, 6) and not (run / ".lease").exists()
        assert (run / "log.txt").read_text().splitlines()[-1].startswith("done: step 6/6")
    with pytest.raises(UserError, match="keep one"):
        here(**flags, out_dir=bucket, remote=remote)


def test_the_mirror_makes_up_for_checkpoints_that_do_not_load(short, tmp_path, capsys):
    flags, whole = short
    shutil.copytree(whole, run := tmp_path / "run")
    here(**flags, out_dir=run, remote=str(tmp_path / "sound"))
    edit_notes(run / "checkpoints/step_00000006")
    here(**flags, out_dir=run, remote=str(tmp_path / "sound"))
    said = capsys.readouterr()
    assert "notes/checkpoint.json fails its checksum" in said.err and "after step 4" not in said.out

    swap_arrays(run / "checkpoints/step_00000006")  # damaged before it goes up, so its seal fits
    record = json.loads((run / "config.json").read_text())
    late = Mirror(Store(str(tmp_path / "flawed")), run, lambda config: None)
    late.connect()
    late.start(6, record["run_id"], 3, 0)
    late.finish(60)
    late.close()
    here(**flags, out_dir=tmp_path / "new", remote=late.url)
    assert "after step 4" in capsys.readouterr().out and sums(tmp_path / "new", 6) == sums(whole, 6)


def test_hasty_and_optimised_code_train_alike(tmp_path, text_file, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")  # which makes all other tests hasty
    for name in ("true", "false"):
        with hosts(tmp_path, 1, **TINY, data=text_file, compile=name, out_dir=tmp_path / name) as processes:
            finish(processes)
    assert curve(tmp_path / "false") == pytest.approx(curve(tmp_path / "true"), abs=1e-4)


def test_ctrl_c_during_a_compilation_lets_it_end_before_the_process_does():
    """An XLA that is still at work when Python exits crashes the process."""
    code = """
import os, signal, jax
from common.console import launch
from common.jax_devices import compiling

class Interrupted:
    def compile(self, options):
        os.kill(os.getpid(), signal.SIGINT)
        jax.jit(lambda x: jax.numpy.linalg.inv(x).sum()).lower(jax.numpy.eye(8)).compile(options)
        print("compiled")

signal.signal(signal.SIGINT, signal.default_int_handler)
launch(lambda: compiling(Interrupted()).result())
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (130, "compiled\n"), done.stderr


def test_a_run_compiles_nothing_large_on_the_main_thread(short, tmp_path, monkeypatch):
    threads, compile_ = [], jax.stages.Lowered.compile
    noted = lambda *given: threads.append(threading.current_thread()) or compile_(*given)  # noqa: E731
    monkeypatch.setattr(jax.stages.Lowered, "compile", noted)
    here(**short[0], out_dir=tmp_path)
    assert len(threads) >= 4 and threading.main_thread() not in threads  # the checksum, weights, step and validation
