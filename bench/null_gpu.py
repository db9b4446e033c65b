"""What a training step asks of an H100, counted on a machine that has none.

    python bench/null_gpu.py train_gpt2_muon.py --preset fineweb
    torchrun --nproc_per_node=2 bench/null_gpu.py train_dragon.py --parallel fsdp

The script takes four steps on a CUDA device that computes nothing (null_gpu.c), in a folder that is not kept. torch's
checks and allocator are real, and so are Inductor and Triton, which compile for that card. So this finds a tensor on
the wrong device, a kernel that does not compile or fit, a wait, or a batch too large for the memory. It cannot find a
wrong result or give a speed: every value reads as 0. cuDNN is off, and fla-core tries one setting for each kernel.
Experts need bf16 here, as their plain path's shapes depend on values. DDP itself waits in its first ten steps.

It needs Linux, a C compiler, and torch's build for CUDA 13, which is the one on PyPI.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import ctypes
import importlib
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any
from unittest.mock import patch

from common import flags
from common.console import UserError, launch, say
from common.files import cache_dir
from common.run import Run

SOURCE = Path(__file__).with_suffix(".c")
CALLERS = ("torch_cuda", "torch_cuda_linalg", "c10_cuda", "torch_python", "caffe2_nvrtc")
SILENCED = r"(?:cuda[A-Z]|cu[A-Z]|cublas|cufft|cusolver|nccl|__cudaLaunch|__cudaGetKernel|__cudaPop)\w*"
LEFT_REAL = r"Get(?:Error|LastError|Version)|RuntimeGetVersion"  # these need no device
OUTSIDE = ("out_dir", "remote", "wandb", "trackio", "master_ip", "hub_repo")  # would get this run's zeros


def build() -> Path:
    """null_gpu.c as the driver's library, with an empty function for each other one that torch or Triton calls."""
    spec = importlib.util.find_spec("torch")
    site = Path(spec.origin).parent.parent if spec and spec.origin else Path()
    headers = [site / "nvidia/cu13/include", site / "triton/backends/nvidia/include"]
    if not all(path.exists() for path in (*headers, site / "torch/lib/libtorch_cuda.so")):
        raise UserError("this needs torch's build for CUDA 13; on Linux, install torch from PyPI")
    if not (shutil.which("gcc") and shutil.which("nm")):
        raise UserError("this needs gcc and nm; install build-essential")
    called = subprocess.check_output(["nm", "-Du", *(site / f"torch/lib/lib{name}.so" for name in CALLERS)], text=True)
    called += (site / "triton/backends/nvidia/driver.c").read_text()
    names = sorted({name for name in re.findall(rf"\b{SILENCED}", called) if not re.search(LEFT_REAL, name)})
    with tempfile.TemporaryDirectory(dir=(home := cache_dir("null_gpu"))) as folder:
        empty, library = Path(folder, "empty.c"), Path(folder, "libcuda.so.1")
        empty.write_text("".join(f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in names))
        options = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}", *(f"-I{path}" for path in headers)]
        subprocess.run(["gcc", *options, SOURCE, empty, "-o", library], check=True)
        return library.replace(home / library.name)


@contextmanager
def counting_traffic(moved: Counter[str]) -> Iterator[None]:
    """Add up the bytes that each kernel reads and writes, as if nothing stayed in a cache. Products are left out."""
    import torch
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves
    from triton.runtime.jit import JITFunction

    def note(name: str, *values: Any) -> None:
        if not re.search(r"mm|attention|empty|_unsafe_view|c10d|::gated_delta", name):  # the last only calls kernels
            tensors = [x for x in tree_leaves(values) if type(x) in (torch.Tensor, torch.nn.Parameter) and x.is_cuda]
            moved[name] += sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors)

    class Eager(TorchDispatchMode):
        supports_higher_order_operators = True

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True

        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            out, name = op(*args, **kwargs or {}), op.name().partition(".")[0]
            if not getattr(op, "is_view", True):
                overwrites = re.search(r"(copy|fill|zero)_$|_like$|new_", name)  # it does not read its first argument
                note(name, args[1:] if overwrites else args, args[0] if out is None else out)
            return out

    def generated(kernel: Any, *args: Any, run: Any = CachingAutotuner.run, **kwargs: Any) -> Any:
        if not (name := kernel.inductor_meta["kernel_name"]).startswith("triton_"):  # one of our own
            note(name, [*{id(x): x for x in args}.values()])
        elif not name.startswith("triton_tem"):  # FlexAttention's templates
            moved[name] += int(1e9 * kernel.inductor_meta.get("kernel_num_gb", 0))
        return run(kernel, *args, **kwargs)

    def written(kernel: Any, *args: Any, run: Any = JITFunction.run, **kwargs: Any) -> Any:
        note(kernel.__name__, args, kwargs)
        return run(kernel, *args, **kwargs)

    with Eager(), patch.object(CachingAutotuner, "run", generated), patch.object(JITFunction, "run", written):
        yield


def rehearse(script: Any, config: Any, library: Path) -> None:
    import torch
    from torch._inductor import config as inductor
    from triton.runtime.autotuner import Autotuner

    from common.devices import Machine

    driver, moved, counts = ctypes.CDLL(str(library)), Counter[str](), dict[int, list[float]]()
    counters = [ctypes.c_long.in_dll(driver, f"null_{name}") for name in ("launches", "waits", "loads")]

    def readings() -> list[float]:
        return [*(counter.value for counter in counters), time.perf_counter()]

    def counted(run: Run, steps: Any = Run.steps) -> Iterator[int]:
        for step in steps(run):
            watch: AbstractContextManager = counting_traffic(moved) if step == 3 else nullcontext()
            before = readings()
            with watch:
                yield step
            counts[step] = [now - was for now, was in zip(readings(), before, strict=True)]

    def first_setting(tuner: Any, arguments: Any, prune: Any = Autotuner.prune_configs) -> Any:
        return prune(tuner, arguments)[:1]

    def trial(
        machine: Machine, name: str, fast: Any, plain: Any, *rest: Any, real: Any = Machine.fast_path_agrees, **kw: Any
    ) -> bool:
        twin = fast if name == "grouped_mm" else plain  # that one's shapes need values
        return real(machine, name, fast, twin, *rest, **kw)

    torch.backends.cudnn.enabled = False
    inductor.joint_graph_constant_folding = False  # it works constants out on the device
    inductor.benchmark_combo_kernel = True  # with no such kernels, this only makes it note each kernel's traffic
    with (
        patch.object(Run, "steps", counted),
        patch.object(Machine, "fast_path_agrees", trial),
        patch.object(Autotuner, "prune_configs", first_setting),
        patch("torch.nn.parallel.distributed._verify_param_shape_across_processes"),  # these two would read zeros
        patch.object(torch.distributed.Reducer, "_rebuild_buckets", return_value=False),
    ):
        script.main(config)
    if len(counts) < 3:
        raise UserError("the script took under three steps, so there is nothing to count; leave out what shortens it")
    launches, waits, loads, seconds = counts[2]
    say(f"\na step: {launches:,} launches besides cuBLAS's, {waits} waits, {seconds:.3f} s of this host's time")
    say(f"kernels first loaded within the timed steps: {counts[1][2] + loads}")
    say(f"peak memory: {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")
    say(f"traffic outside matrix products and attention: {moved.total() / 1e9:,.1f} GB a step, most of it in")
    for name, size in moved.most_common(8):
        say(f"{size / 1e9:9,.1f} GB  {name if len(name) < 100 else name[:70] + '...' + name[-26:]}")


def main(words: list[str]) -> None:
    if not words or words[0] in ("-h", "--help"):
        return say(str(__doc__))
    if not (path := Path(words[0]).resolve()).is_file() or path.suffix != ".py":
        raise UserError(f"{words[0]} is no Python file; name a training script, then its flags")
    home = cache_dir("null_gpu")
    if os.environ.get("TRITON_LIBCUDA_PATH") != str(home):
        env = {"LD_PRELOAD": build(), "TRITON_LIBCUDA_PATH": home, "TORCH_CUDNN_SDPA_DEPRIORITIZED": 1}
        env |= {
            "TORCHINDUCTOR_CACHE_DIR": home / "inductor",
            "TRITON_CACHE_DIR": home / "triton",
        }  # its timings are void
        os.execve(sys.executable, sys.orig_argv, os.environ | {name: str(value) for name, value in env.items()})
    sys.path.append(str(path.parent))
    script = importlib.import_module(path.stem)
    config = flags.parse(script.Config, argv=words[1:])
    if typed := [name for name in OUTSIDE if getattr(config, name, None)]:
        raise UserError(f"--{typed[0]} would receive a run of zeros; leave it out")
    with tempfile.TemporaryDirectory() as folder:
        short = dict(device="cuda", steps=4, log_every=100, val_every=0, save_every=0)
        rehearse(script, replace(config, **short, out_dir=folder), home / "libcuda.so.1")


if __name__ == "__main__":
    launch(lambda: main(sys.argv[1:]))
