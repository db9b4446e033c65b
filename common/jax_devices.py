"""The hardware under a JAX script: the hosts of a pod, their chips, and TPU slices that are only compiled for."""

import functools
import importlib.util
import itertools
import json
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import cloud_tpu_init, distributed  # JAX has no public way to ask for either
from jax.experimental import topologies

from common.allocator import keep_freed_memory, returning_stranded_memory
from common.console import UserError, reason, say
from common.files import cache_dir
from common.flags import RunFlags
from common.world import T, World

DTYPES = {"fp32": jnp.float32, "bf16": jnp.bfloat16}
PEAK_TFLOPS = {"TPU v4": 275, "TPU v5 lite": 197, "TPU v5": 459, "TPU v6 lite": 920}  # bf16, by device_kind
CUBES = ["2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8", "8x8x8", "8x8x16", "8x16x16", "16x16x16"]
SQUARES = ["2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16"]
SLICES = {  # name -> chips and libtpu's name. Each doubles the one before; v4 and v5p names count two cores a chip.
    f"{family}-{cores * 4 << i}": (4 << i, f"{family}:{shape}")
    for family, cores, shapes in (("v4", 2, CUBES), ("v5p", 2, CUBES), ("v5e", 1, SQUARES), ("v6e", 1, SQUARES))
    for i, shape in enumerate(shapes)
}
PATIENCE_MS = 48 * 3600 * 1000  # a peer may be tokenizing a corpus; a dead one is noticed by its heartbeat


def on_tpu(device: str) -> bool:
    """Touches no device, so a script can choose its preset by it."""
    if device not in ("auto", "cpu", "tpu"):
        raise UserError(f"--device {device} is unknown to a JAX script; use auto, cpu or tpu")
    present = cloud_tpu_init.running_in_cloud_tpu_vm and "tpu" in (jax.config.values["jax_platforms"] or "tpu")
    if device == "tpu" and not present:
        raise UserError("--device tpu: JAX finds no TPU; on a TPU VM install jax[tpu], elsewhere use --device cpu")
    return present and device != "cpu"


def slice_devices(name: str) -> list[Any]:
    """A slice's devices as libtpu describes them. Programs compile for them, and cannot run."""
    if not importlib.util.find_spec("libtpu"):
        raise UserError(f"--topology {name} needs the TPU compiler; pip install 'jax[tpu]'")
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # no cloud metadata; in a real run this would turn off host discovery
    quiet = {"TPU_ACCELERATOR_TYPE": name.replace("v5e", "v5litepod"), "TPU_WORKER_HOSTNAMES": "localhost"}
    for key, value in (quiet | {"TPU_LOG_DIR": str(cache_dir("libtpu")), "ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}).items():
        os.environ.setdefault(key, value)
    whole_chips = dict(chip_config_name="megacore", chips_per_host_bounds=(2, 2, 1), num_slices=1)
    options = whole_chips if name.startswith("v4") else {}
    return list(topologies.get_topology_desc(SLICES[name][1], "tpu", **options).devices)


@functools.cache
def hasty_options() -> dict[str, Any]:
    """XLA's options to compile for a CPU in a third of the time, to code of about half the speed."""
    options: dict[str, Any] = {"xla_cpu_use_fusion_emitters": False}
    try:
        compiling(jax.jit(lambda: None).lower(), options).result()
    except jax.errors.JaxRuntimeError:  # XLA drops its options without notice
        options = {}
    return options | {"xla_backend_optimization_level": 0}


def compiling(lowered: jax.stages.Lowered, options: dict[str, Any] | None = None) -> Future[Any]:
    """Compile in a thread, which leaves Python free to trace the next function.

    Python waits for that thread at exit. A Ctrl-C during a compilation on the main thread would leave XLA at work
    while the process is taken apart, and crash it.
    """
    return ThreadPoolExecutor(1).submit(lowered.compile, options)


Kernel = Callable[..., jax.Array]


def gaps_between(
    trials: Sequence[tuple[Kernel, Kernel, Sequence[Sequence[int]]]], dtype: Any, options: dict[str, Any] | None = None
) -> list[float]:
    """Each kernel's largest relative gap to its twin, forward or backward, on random inputs of those shapes."""
    draw = np.random.default_rng(0)
    inputs = [[draw.standard_normal(shape).astype(dtype) for shape in shapes] for *_, shapes in trials]

    def both_ways(path: Kernel, leaves: list[jax.Array]) -> list[jax.Array]:
        out, backward = jax.vjp(path, *leaves)
        return [out, *backward(np.random.default_rng(1).standard_normal(out.shape).astype(out.dtype))]

    def everything(inputs: list[list[jax.Array]]) -> Any:
        return [[both_ways(path, xs) for path in trial[:2]] for trial, xs in zip(trials, inputs, strict=True)]

    results = compiling(jax.jit(everything).lower(inputs), options).result()(inputs)
    pairs = (zip(*sides, strict=True) for sides in jax.tree.map(lambda x: np.asarray(x, np.float32), results))
    tiny = 1e-30  # an unused input's gradient is 0
    return [np.max([np.linalg.norm(a - b) / (np.linalg.norm(b) + tiny) for a, b in pair]) for pair in pairs]


def refused_bytes(error: Exception) -> float | None:
    """What a program would take on each chip, if `error` is the TPU compiler's refusal of it for that."""
    found = re.search(r"(?s)RESOURCE_EXHAUSTED.*?(?:hbm|HBM).*?(?:Used |\()([\d.]+)([MGT])", str(error))
    return float(found[1]) * 1024 ** ("MGT".index(found[2]) + 2) if found else None


@dataclass(frozen=True)
class Chips:
    """What a step is compiled for: this run's devices, or the slice that `topology` names."""

    count: int
    kind: str
    memory_bytes: int  # of each
    precision: str
    topology: str | None = None

    def __str__(self) -> str:
        return (f"{self.topology}, " if self.topology else "") + f"{self.count} x {self.kind}"

    @property
    def tpu(self) -> bool:
        return self.kind.startswith("TPU")

    @property
    def dtype(self) -> Any:
        return DTYPES[self.precision]

    def devices(self) -> list[Any]:
        return slice_devices(self.topology) if self.topology else jax.devices()

    def larger(self) -> list["Chips"]:
        """The larger slices of the same chip, smallest first."""
        family = dict(zip(PEAK_TFLOPS, ("v4-", "v5e-", "v5p-", "v6e-"), strict=True)).get(self.kind)
        sizes = {name: count for name, (count, _) in SLICES.items() if family and name.startswith(family)}
        return [replace(self, count=count, topology=name) for name, count in sizes.items() if count > self.count]


class Pod(World):
    """Use as a context. Joins the other hosts: by itself on a TPU VM, elsewhere at `coordinator`."""

    def __init__(
        self, flags: RunFlags, *, coordinator: str | None = None, processes: int | None = None,
        process: int | None = None, topology: str | None = None, log_memory: bool = True,
    ) -> None:  # fmt: skip
        self.flags, self.log_memory = flags, log_memory
        self.topology = topology and topology.lower().replace("v5litepod", "v5e")
        self.real_tpu = on_tpu("cpu" if topology else flags.device)
        self._joining = coordinator, processes, process
        self._rounds = itertools.count(), itertools.count()
        self._cleanup = ExitStack()
        if self.topology and self.topology not in SLICES:
            known = [name for name in SLICES if name.split("-")[0] == self.topology.split("-")[0]]
            choices = ", ".join(known) or "a v4, v5p, v5e or v6e slice, such as v4-32 or v6e-16"
            raise UserError(f"--topology {topology} is unknown; use {choices}")
        if flags.precision == "fp16":
            raise UserError("--precision fp16: TPUs have no fp16 units; use bf16 or fp32")
        if not self.real_tpu and len({value is None for value in self._joining}) > 1:
            raise UserError("--coordinator_address, --num_processes and --process_id go together; give all or none")
        if coordinator and not re.fullmatch(r".+:\d{1,5}", coordinator):
            raise UserError(f"--coordinator_address {coordinator} has no port; write it as host:port")
        if processes is not None and process is not None and not 0 <= process < processes:
            raise UserError(f"--process_id {process} is not among --num_processes {processes}; count them from 0")

    def __enter__(self) -> "Pod":
        coordinator = self._joining[0]
        if not self.real_tpu:
            jax.config.update("jax_platforms", "cpu")
        if not (self.real_tpu or self.topology):
            # XLA's own threads allocate each step's workspace. They then share one lock, which slows compiling.
            keep_freed_memory(all_threads=self.flags.compile is not False)
            self._cleanup.enter_context(returning_stranded_memory())
        if self.real_tpu or coordinator:
            jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM, which `Run` handles
            local = coordinator and coordinator.startswith(("127.", "localhost:", "[::1]"))
            say("joining the other processes, if any: every host must run this command (--worker=all)")
            try:
                jax.distributed.initialize(
                    *self._joining,
                    cluster_detection_method=None if self.real_tpu else "deactivate",
                    coordinator_bind_address=coordinator if local else None,  # the default is every interface
                    shutdown_timeout_seconds=60,
                )
            except (RuntimeError, ValueError) as error:
                raise UserError(f"cannot join the other processes: {reason(error)}; check the coordinator") from error
        self.rank, self.size = jax.process_index(), jax.process_count()
        self.chips = self._find_chips()
        tflops = self.flags.peak_tflops or (
            PEAK_TFLOPS.get(self.chips.kind) if self.chips.precision == "bf16" else None
        )
        self.peak_flops = tflops and tflops * 1e12 * self.chips.count
        hosts = " (compiled for, not present)" if self.topology else f" in {self.size} process(es)"
        say(f"device: {self.chips}{hosts}, {self.chips.precision}, jax {jax.__version__}")
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._cleanup.close()
        if kind is None:
            self.highest(0)  # process 0 serves the others, so it must not leave first

    def _find_chips(self) -> Chips:
        devices = slice_devices(self.topology) if self.topology else jax.devices()
        if self.topology:
            memory = devices[0].device_memory_bytes_limit
        elif self.real_tpu:
            memory = jax.local_devices()[0].memory_stats()["bytes_limit"]
        else:
            memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // jax.local_device_count()
        usual = "bf16" if self.topology or self.real_tpu else "fp32"
        precision = usual if self.flags.precision == "auto" else self.flags.precision
        return Chips(len(devices), devices[0].device_kind, min(self.gather(memory)), precision, self.topology)

    def gather(self, value: Any, *, background: bool = False) -> list[Any]:
        """Through the coordinator's key-value store, so nothing is compiled and no device waits."""
        if self.size == 1:
            return [value]
        client: Any = distributed.global_state.client
        channel, turn = f"trainsheet/{int(background)}", next(self._rounds[background])
        client.key_value_set(f"{channel}/{turn}/{self.rank}", json.dumps(value))
        client.wait_at_barrier(channel, PATIENCE_MS)
        found = {int(key.rpartition("/")[2]): text for key, text in client.key_value_dir_get(f"{channel}/{turn}/")}
        if self.rank == 0 and turn:  # all have passed this barrier, so all have read the turn before
            client.key_value_delete(f"{channel}/{turn - 1}/")
        return [json.loads(found[rank]) for rank in range(self.size)]

    def together(self, work: Callable[[], T]) -> T:
        """Do `work` on every host, and keep this one's result. One host's `UserError` is raised on all."""
        results: list[T] = []
        self.each(lambda: results.append(work()))
        return results[0]

    def check_same(self, values: dict[str, Any]) -> None:
        """Hosts that differ in their flags or their copy of the data would train on a mixture, or hang."""
        first, *others = self.gather(values)
        for rank, other in enumerate(others, 1):
            if name := next((name for name in first if first[name] != other.get(name)), None):
                raise UserError(
                    f"{name} is {first[name]} in process 0 and {other.get(name)} in process {rank}; give every host "
                    "the same command and the same data"
                )

    def peak_memory_bytes(self) -> int | None:
        if not self.log_memory:
            return None
        stats = [found for device in jax.local_devices() if (found := device.memory_stats())]  # a CPU has none
        return max(found["peak_bytes_in_use"] for found in stats) if stats else super().peak_memory_bytes()

    def fast_path_agrees(
        self,
        name: str,
        fast: Callable[..., jax.Array],
        plain: Callable[..., jax.Array],
        shapes: Sequence[Sequence[int]],
    ) -> bool:
        """Compare a kernel with its plain twin on random inputs, forward and backward, and say which all will use."""
        tolerance = 5e-2 if self.chips.tpu or self.chips.precision == "bf16" else 1e-4
        try:
            (gap,) = gaps_between([(fast, plain, shapes)], self.chips.dtype)
        except Exception as error:  # whatever the kernel's compiler raises on this hardware
            return self.choose_path(name, error, tolerance)
        return self.choose_path(name, gap, tolerance)
