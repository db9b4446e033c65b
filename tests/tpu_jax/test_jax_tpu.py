"""In `.venv-tpu`, which has the TPU compiler and no torch. Each process is cut off from the network."""

import json
import os
import re
import shutil
import subprocess

import pytest
from jax_support import SCRIPT

from support import ROOT, curve

PYTHON = ROOT / ".venv-tpu/bin/python"
pytestmark = pytest.mark.skipif(not PYTHON.exists() and not os.environ.get("CI"), reason="needs `make venv-tpu`")
needs_compiler = pytest.mark.skipif(
    not any(ROOT.glob(".venv-tpu/lib/*/site-packages/libtpu")), reason="`make venv-tpu` has not installed libtpu"
)


def python(*arguments, status=0, cwd=None):
    ways = [["unshare", "-n"], ["unshare", "-rn"]] if shutil.which("unshare") else []
    offline = next((way for way in ways if subprocess.run([*way, "true"], capture_output=True).returncode == 0), [])
    if not offline:
        pytest.skip("needs `unshare -n`, so that the TPU library cannot reach a cloud metadata server")
    env = os.environ | {"TPU_SKIP_MDS_QUERY": "1", "JAX_NUM_CPU_DEVICES": "1"}
    done = subprocess.run([*offline, PYTHON, *map(str, arguments)], capture_output=True, text=True, env=env, cwd=cwd)
    assert done.returncode == status, f"{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done


def test_without_torch_the_defaults_train_on_real_text(tmp_path):
    python("-c", "import torch", status=1)
    said = python(ROOT / SCRIPT, "--stop_at", 20, cwd=tmp_path).stdout
    (run,) = tmp_path.glob("runs/*")
    assert "preset: cpu" in said and "docstrings of Python's standard library" in said
    assert json.loads((run / "config.json").read_text())["typed"] == ["stop_at"]
    assert curve(run)[-1] < curve(run, "val_loss")[0] - 0.5


@needs_compiler
def test_7b_compiles_for_a_v4_32_at_131072_tokens():
    done = python(ROOT / SCRIPT, "--dry_run", "--topology", "v4-32")
    assert "6,176,387,072 parameters" in done.stdout and "max_seq_length=131072" in done.stdout and not done.stderr
    assert "kernels: splash_mha_dkv, splash_mha_dq, splash_mha_fwd" in done.stdout
    assert 10 < float(re.search(r"memory: ([\d.]+) GiB per device, of 30.75: it fits", done.stdout)[1]) < 30.75


@needs_compiler
def test_every_kind_of_chip_is_described():
    code = "from common.jax_devices import *\nfor name in 'v4-32 v5e-16 v5p-32 v6e-16'.split():\n"
    code += (
        "  d = slice_devices(name); print(len(d), PEAK_TFLOPS[d[0].device_kind], d[0].device_memory_bytes_limit >> 30)"
    )
    assert python("-c", code, cwd=ROOT).stdout.split("\n")[:4] == ["16 275 30", "16 197 15", "16 459 95", "16 920 31"]


@needs_compiler
def test_creation_validation_and_checksums_compile_for_a_tpu_too():
    code = """
from train_tpu_jax import *
c = resolve(Config(preset="smoke", use_reasoning_layer=False, topology="v6e-4", dry_run=True, tensor_parallel_size=2))
with Pod(c, topology=c.topology) as pod:
    program = Program(c, plans(c, pod.chips)[0], pod.chips)
    JaxState(program.state_like, type("Feed", (), {"like": program.ids_like}), {}, pod)
    create, losses = program.compile_create().result(), program.compile_losses().result()
    print("all-gather" in create.as_text(), "splash_mha_fwd" in losses.as_text())
"""
    assert python("-c", code, cwd=ROOT).stdout.endswith("False True\n")


@pytest.mark.slow
@needs_compiler
def test_a_step_that_the_compiler_refuses_is_shown_a_layout_that_it_accepts():
    flags = "--preset smoke --no_use_reasoning_layer --max_seq_length 65536 --no_use_flash_attention --batch_size 2"
    done = python(ROOT / SCRIPT, "--dry_run", "--topology", "v5e-4", *flags.split(), status=2)
    assert re.findall(r"of 15.75: it (.*)", done.stdout) == ["does not fit", "fits"]
    assert done.stderr.startswith("error: the step does not fit v5e-4") and done.stderr.count("\n") == 1
    assert "it fits here without --batch_size, --use_flash_attention, as compiled" in done.stderr
