"""The hardware under a torch script: device, precision, torchrun's ranks, compilation and the check of fast paths."""

import importlib.util
import json
import math
import os
import re
import shlex
import shutil
import sys
import sysconfig
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from common.autotune import tune
from common.console import Diverged, UserError, say, warn
from common.flags import RunFlags
from common.world import World

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Dense 16-bit TFLOP/s with fp32 accumulation, from NVIDIA's data sheets. The first match wins.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "B200": 2250}
PEAK_TFLOPS |= {"A100": 312, "L40S": 362, "L4": 121, "V100": 125, "T4": 65, "RTX 4090": 165, "RTX 3090": 71}
CPU_COMPILE_FLOPS = 1e14  # a shorter run does not win back the minute that compiling takes
ONEDNN_PARAMETERS = 200_000  # about two blocks of width 64


def pick_device(flag: str) -> torch.device:
    """Touches no accelerator, so a script can choose its preset by it."""
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if flag == "auto":
        mps = torch.backends.mps.is_available() and int(os.environ.get("WORLD_SIZE", 1)) == 1
        flag = "cuda" if torch.cuda.is_available() else "mps" if mps else "cpu"
    if not re.fullmatch(r"cpu|mps|cuda(:\d{1,2})?", flag):
        raise UserError(f"--device {flag} is unknown; use auto, cpu, cuda, cuda:N or mps")
    if flag == "mps" and (ranks_here > 1 or not torch.backends.mps.is_available()):
        raise UserError("--device mps needs an Apple GPU and a single process; use --device cpu")
    if flag.startswith("cuda"):
        first, count = int(flag[5:] or 0), torch.cuda.device_count()
        if first + ranks_here > count:
            raise UserError(
                f"--device {flag} with {ranks_here} rank(s) needs {first + ranks_here} CUDA device(s), and torch "
                f"{torch.__version__} sees {count}; use fewer ranks or --device cpu"
            )
        return torch.device("cuda", first + int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device(flag)


def pick_precision(flag: str, device: torch.device) -> str:
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)  # is_bf16_supported() counts emulation too
        if flag == "bf16" and major < 8:
            raise UserError(f"--precision bf16: {torch.cuda.get_device_name(device)} has no bf16; use fp16 or fp32")
        return flag if flag != "auto" else "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    units = torch.cpu.get_capabilities()
    has_bf16 = device.type == "cpu" and any(units.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    if flag == "bf16" and device.type == "cpu" and not has_bf16:
        warn("--precision bf16 is emulated on this CPU, and far slower than fp32")
    return flag if flag != "auto" else "bf16" if has_bf16 else "fp32"


def prefer_fp32_on_cpu(flags: RunFlags) -> None:
    """For a tiny model, which is faster so than in bf16. A typed --precision stands."""
    if not flags.typed("precision") and pick_device(flags.device).type == "cpu":
        flags.fill(precision="fp32")


def put(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """A plain copy to a GPU would first wait for all that the GPU has been given."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def use_onednn_for_fp32() -> bool:
    """On AMD, MKL leaves AVX-512 unused, and oneDNN's fp32 products are twice as fast.

    torch sends them there only with leave to round their inputs to bf16. oneDNN takes that leave on AMX units alone,
    which these CPUs lack; a product that came out rounded all the same would send us back to MKL.
    """
    units, backend = torch.cpu.get_capabilities(), torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    if "AMD" not in str(units.get("cpu_name")) or not units.get("avx512_bf16") or units.get("amx_bf16"):
        return False
    backend.fp32_precision = "bf16"
    x = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    if not (exact := torch.allclose((x @ x).double(), x.double() @ x.double(), rtol=0, atol=1e-3)):
        backend.fp32_precision = "none"
    return exact


@contextmanager
def fastest_fp32(device: torch.device) -> Iterator[bool]:
    """`use_onednn_for_fp32` on a CPU, until the context ends. Gives whether oneDNN took the products."""
    backend = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = backend.fp32_precision
    try:
        yield device.type == "cpu" and use_onednn_for_fp32()
    finally:
        backend.fp32_precision = before


def missing_compiler(device: torch.device) -> str | None:
    """Why torch.compile cannot work here, if it cannot."""
    variable, names = ("CC", ["gcc", "clang"]) if device.type == "cuda" else ("CXX", ["g++", "clang++"])
    if not any(map(shutil.which, [os.environ[variable]] if os.environ.get(variable) else names)):
        return f"no compiler was found ({os.environ.get(variable) or ' or '.join(names)})"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "the compiler lacks Python's headers (python3-dev)"
    if device.type == "cuda" and not importlib.util.find_spec("triton"):
        return "the Triton compiler is not installed"
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 7:
        return "the Triton compiler does not support this GPU"
    return None


def fresh_store(rank: int, size: int) -> "dist.Store":
    """torchrun's key-value store, under a prefix that is new to this start of the ranks.

    Under --max-restarts the store outlives the ranks, and the new ones would dial the addresses of the dead. Machines
    differ in their count of restarts, so rank 0 draws a prefix, and tells it to each rank under a key that rank drew.
    """
    store, name = next(dist.rendezvous("env://"))[0], uuid.uuid4().hex
    if rank:
        store.set(f"trainsheet/asking/{rank}", name)
        name = store.get(f"trainsheet/answer/{name}").decode()
        store.add(f"{name}/present", 1)
    deadline = time.monotonic() + store.timeout.total_seconds()
    while not rank and store.add(f"{name}/present", 0) < size - 1:
        if time.monotonic() > deadline:
            raise UserError(f"not all {size} ranks have joined within {store.timeout}; see the other machines' output")
        asking = store.multi_get([f"trainsheet/asking/{other}" for other in range(1, size)])
        store.multi_set([f"trainsheet/answer/{key.decode()}" for key in asking], [name] * len(asking))
        time.sleep(0.05)
    return dist.PrefixStore(name, store)


class Machine(World):
    """Use as a context. Joins torchrun's process group if there is one, and seeds all ranks alike.

    `threads` are torch's within the context, unless OMP_NUM_THREADS is set.
    """

    def __init__(self, flags: RunFlags, threads: int | None = None) -> None:
        self.flags, self.device = flags, pick_device(flags.device)
        self.precision = pick_precision(flags.precision, self.device)
        self.dtype = DTYPES[self.precision]
        self.rank, self.size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        self.nodes = self.size // int(os.environ.get("LOCAL_WORLD_SIZE", self.size))
        self.generators: dict[str, Any] = {"cpu": torch}
        self._had_threads = torch.get_num_threads()
        self._threads = threads if threads and not os.environ.get("OMP_NUM_THREADS") else self._had_threads
        self.name, tflops = self.device.type, flags.peak_tflops
        if self.device.type == "cpu":
            self.name += f" ({torch.cpu.get_capabilities().get('cpu_name')}, {self._threads} threads)"
        else:
            self.generators[self.device.type] = getattr(torch, self.device.type)
        if self.device.type == "cuda":
            self.name = torch.cuda.get_device_name(self.device)
            if not tflops and self.precision != "fp32":
                tflops = next((n for card, n in PEAK_TFLOPS.items() if re.search(rf"\b{card}\b", self.name)), None)
        self.peak_flops = tflops and tflops * 1e12 * self.size

    @staticmethod
    def check_ranks(expected: int | None, flag: str) -> None:
        """For a flag that states the ranks on this machine, which only torchrun can start."""
        if expected not in (None, found := int(os.environ.get("LOCAL_WORLD_SIZE", 1))):
            command = f"torchrun --nproc_per_node={expected} {shlex.join(sys.argv)}"
            raise UserError(f"{flag} is {expected}, but {found} rank(s) were started here; run: {command}")

    def __enter__(self) -> "Machine":
        torch.set_flush_denormal(True)  # Adam's moments of rare tokens decay into denormals, which CPUs crawl through
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if self._threads != self._had_threads:  # the call also stops MKL from choosing fewer for a small product
            torch.set_num_threads(self._threads)
        self._had_onednn, self._had_cudnn = torch.backends.mkldnn.enabled, torch.backends.cuda.cudnn_sdp_enabled()
        self._undo = ExitStack()
        onednn = self._undo.enter_context(fastest_fp32(self.device))
        if self.flags.deterministic:
            self._insist_on_determinism()
        if self.size > 1:
            backend, store = "nccl" if self.device.type == "cuda" else "gloo", fresh_store(self.rank, self.size)
            dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size)
            self._channels = [dist.new_group(backend="gloo") for _ in ("loop", "background")]
        torch.manual_seed(self.flags.seed)
        say(f"device: {self.size} x {self.name}, {self.precision}, torch {torch.__version__}")
        if onednn:
            say("fast path: oneDNN's fp32 products, checked against fp64")
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        torch.set_flush_denormal(False)
        if self._threads != self._had_threads:
            torch.set_num_threads(self._had_threads)
        torch.backends.mkldnn.enabled = self._had_onednn
        torch.backends.cuda.enable_cudnn_sdp(self._had_cudnn)
        self._undo.close()
        if kind is torch.OutOfMemoryError:
            raise UserError(
                f"{self.name} ran out of memory; lower the micro-batch or checkpoint activations (see --help)"
            )
        if self.size > 1 and kind is None:
            with self.patiently():  # rank 0 may still be uploading
                self.highest(0)
            dist.destroy_process_group()

    def _insist_on_determinism(self) -> None:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]

    def expect_varied_lengths(self, model: torch.nn.Module) -> None:
        """oneDNN and cuDNN's attention make new kernels for each shape of input. Until the context ends, a small model
        goes without the first, and any model without the second."""
        torch.backends.cuda.enable_cudnn_sdp(False)
        is_small = sum(p.numel() for p in model.parameters()) < ONEDNN_PARAMETERS
        if is_small and self.device.type == "cpu" and self.precision == "fp32":  # torch's own bf16 products are slow
            torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
            say("oneDNN: off, as so small a model would not repay its kernels")

    def seed_ranks_apart(self) -> None:
        """Call once the model is built, so that dropout differs between ranks. A resume restores the generators."""
        torch.manual_seed(self.flags.seed + 1 + self.rank)

    @contextmanager
    def keeping_random_state(self) -> Iterator[None]:
        """For work that a resumed run does and an unbroken one does not."""
        states = [(module, module.get_rng_state()) for module in self.generators.values()]
        yield
        for module, state in states:
            module.set_rng_state(state)

    def gather(self, value: Any, *, background: bool = False) -> list[Any]:
        if self.size == 1:
            return [value]
        texts: list[Any] = [None] * self.size
        dist.all_gather_object(texts, json.dumps(value), group=self._channels[background])
        return [json.loads(text) for text in texts]

    def highest(self, number: int) -> int:
        if self.size == 1:
            return number
        value = torch.tensor(number)
        dist.all_reduce(value, dist.ReduceOp.MAX, group=self._channels[0])
        return int(value)

    def line(self, ranks: list[int]) -> Callable[[Any, int], Any]:
        group = dist.new_group(ranks, backend="gloo")

        def broadcast(value: Any, source: int) -> Any:
            dist.broadcast_object_list(box := [value], source, group)
            return box[0]

        return broadcast

    @contextmanager
    def patiently(self) -> Iterator[None]:
        channels = self._channels if self.size > 1 else []
        for channel in channels:
            channel.set_timeout(timedelta(days=2))
        yield
        for channel in channels:
            channel.set_timeout(dist.constants.default_pg_timeout)

    def sum(self, values: Tensor) -> Tensor:
        """Over the ranks, in place. `values` is on the CPU or on this rank's device."""
        if self.size > 1:
            dist.all_reduce(values, group=self._channels[0] if values.is_cpu else None)
        return values

    def autocast(self) -> torch.autocast:
        mixed = self.precision != "fp32"
        return torch.autocast(self.device.type, self.dtype if mixed else None, enabled=mixed)

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    def memory_bytes(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * self.nodes // self.size

    def peak_memory_bytes(self) -> int | None:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        return super().peak_memory_bytes() if self.device.type == "cpu" else None

    def should_compile(self, run_flops: float) -> bool:
        """Settle --compile for a run of so many FLOPs, and say the result."""
        wanted = self.flags.compile
        if wanted is False:
            return False
        if wanted is None and (
            self.device.type == "mps" or (self.device.type == "cpu" and run_flops < CPU_COMPILE_FLOPS)
        ):
            say("compile: off, as this run would not repay it (--compile turns it on)")
            return False
        if why := next(filter(None, self.gather(missing_compiler(self.device))), None):
            (warn if wanted else say)(f"compile: running uncompiled, as {why}")
            return False
        if self.device.type == "cpu":
            self._insist_on_determinism()  # else the threads add up embedding gradients in any order
        from torch._functorch import config

        # Else the backward pass is traced under the forward's autocast, and narrows what the forward keeps in fp32.
        config.backward_pass_autocast = "off"
        say("compile: on; the first pass takes a while and is not counted as training time")
        return True

    def fast_path_agrees(
        self, name: str, fast: Callable[..., Tensor], plain: Callable[..., Tensor], inputs: Sequence[Tensor],
        tune_at: tuple[int, int] | None = None, tolerance: float | None = None,
    ) -> bool:  # fmt: skip
        """Compare a kernel with its plain twin, forward and backward, and say which all ranks will use.

        For a kernel that tunes itself, `tune_at` is a micro-batch's rows and length. The winning settings are compared.
        """
        tolerance = tolerance or (1e-2 if self.precision == "fp32" else 5e-2)  # Triton's fp32 products are TF32
        results = []
        try:
            if tune_at:
                tune(self.autocast()(fast), inputs, *tune_at)
            for path in (fast, plain):
                leaves = [x.detach().requires_grad_() for x in inputs]
                with self.autocast():
                    out = path(*leaves).float()
                probe = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out.device)
                results.append([out.detach(), *torch.autograd.grad((out * probe).sum(), leaves)])
            gaps = [
                (a.float() - b.float()).norm() / b.float().norm().clamp_min(1e-12)
                for a, b in zip(*results, strict=True)
            ]
            gap = torch.stack(gaps).max().item()
        except Exception as error:  # whatever a kernel library raises on this hardware
            return self.choose_path(name, error, tolerance)
        return self.choose_path(name, gap, tolerance)


class LossScale:
    """Decides whether a step is applied. Under fp16 it also holds the dynamic factor that the loss is multiplied by."""

    def __init__(self, precision: str) -> None:
        self.dynamic = precision == "fp16"
        self.state = torch.tensor([16, 0, 0])  # log2 of the factor, good steps in a row, steps skipped; to be saved

    @property
    def factor(self) -> float:
        return 2.0 ** int(self.state[0]) if self.dynamic else 1.0

    @property
    def metrics(self) -> dict[str, float]:
        return {"loss_scale": self.factor, "skipped_steps": int(self.state[2])} if self.dynamic else {}

    def accepts(self, step: int, loss: float, grad_norm: float) -> bool:
        """Call with values that all ranks share. An overflow under fp16 skips the step; any other ends the run.

        It may change `factor`, so read that first.
        """
        if math.isfinite(loss) and math.isfinite(grad_norm):
            if self.dynamic:
                self.state[1] += 1
                if self.state[1] == 1000:
                    self.state += torch.tensor([1, -1000, 0])
            return True
        if not math.isfinite(loss) or self.factor <= 1:
            raise Diverged.at(step, loss, grad_norm)
        self.state += torch.tensor([-1, -int(self.state[1]), 1])
        say(f"step {step} overflowed fp16 and is skipped; the loss scale is now {self.factor:g}")
        return False
