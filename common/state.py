"""A torch run's state as named tensors in safetensors files, which any number of ranks can write and read.

A tensor that several ranks hold is written by the first. A DTensor is written in pieces, each named
`name@offsets/shape`, and a reader takes from them the part that it needs.
"""

import math
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from common.checkpoints import MANIFEST, Writer
from common.console import Diverged, UserError, reason
from common.devices import Machine
from common.files import read_json


def bare(name: str) -> str:
    """Without the names that compilation and activation checkpointing put in."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def model_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The live parameters and saved buffers; a tied one once."""
    model = getattr(model, "_orig_mod", model)
    model = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
    first = {id(tensor): (name, tensor) for name, tensor in reversed(model.state_dict(keep_vars=True).items())}
    return {bare(name): tensor for name, tensor in reversed(first.values())}


def local_piece(tensor: Tensor) -> tuple[Tensor, list[int]]:
    """This rank's piece of a tensor, and where in the whole it starts."""
    if hasattr(tensor, "to_local"):
        return tensor.detach().to_local(), list(tensor.__create_chunk_list__()[0].offsets)  # type: ignore[attr-defined]
    return tensor.detach(), [0] * tensor.ndim


def tiles(boxes: list[tuple[list[int], list[int]]], shape: list[int]) -> bool:
    """Do these pieces, each its offsets and sizes, cover `shape` exactly once? Sharding cuts along a grid."""
    if len({tuple(at) for at, _ in boxes}) < len(boxes) or {len(part) for box in boxes for part in box} != {len(shape)}:
        return False
    cuts = [sorted({(at[axis], at[axis] + size[axis]) for at, size in boxes}) for axis in range(len(shape))]
    joined = all(
        [low for low, _ in spans] + [whole] == [0] + [high for _, high in spans]
        for spans, whole in zip(cuts, shape, strict=True)
    )
    return joined and len(boxes) == math.prod(map(len, cuts))


class Saved:
    """The tensors of a checkpoint whose names start with `prefix`, read on demand."""

    def __init__(self, folder: Path, prefix: str = "") -> None:
        self.folder = folder
        self.shapes: dict[str, list[int]] = {}
        self._pieces: dict[str, list[tuple[Any, str, list[int]]]] = {}
        try:
            for filename in read_json(folder / MANIFEST)["files"]:
                file = safe_open(folder / filename, "pt")
                for key in (key for key in file.keys() if key.startswith(prefix)):  # noqa: SIM118
                    name, _, place = key.removeprefix(prefix).partition("@")
                    shape = file.get_slice(key).get_shape()
                    offsets = [0] * len(shape)
                    if place:
                        offsets, shape = ([int(n) for n in part.split(",")] for part in place.split("/"))
                    if self.shapes.setdefault(name, shape) != shape:
                        raise ValueError(f"the pieces of {name} differ in its shape")
                    self._pieces.setdefault(name, []).append((file, key, offsets))
            for name, pieces in self._pieces.items():
                boxes = [(offsets, file.get_slice(key).get_shape()) for file, key, offsets in pieces]
                if not tiles(boxes, self.shapes[name]):
                    raise ValueError(f"the pieces of {name} do not make up the whole")
        except (SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"the checkpoint {folder} is damaged: {reason(error)}; use an earlier one") from error

    def copy_into(self, name: str, tensor: Tensor) -> None:
        local, starts = local_piece(tensor)
        for file, key, offsets in self._pieces[name]:
            piece = file.get_slice(key)
            lows = [max(a, b) for a, b in zip(starts, offsets, strict=True)]
            ends = zip(starts, local.shape, offsets, piece.get_shape(), strict=True)
            highs = [min(a + m, b + n) for a, m, b, n in ends]
            if all(low < high for low, high in zip(lows, highs, strict=True)):
                into, out_of = (
                    tuple(slice(low - at, high - at) for low, high, at in zip(lows, highs, origin, strict=True))
                    for origin in (starts, offsets)
                )
                local[into] = (piece[out_of] if lows else file.get_tensor(key)).to(local.device)


def check_shapes(source: Path | str, saved: Mapping[str, list[int]], live: Mapping[str, list[int]]) -> None:
    """Loading is strict: the same names with the same shapes."""
    if odd := sorted(name for name in {*saved, *live} if saved.get(name) != live.get(name)):
        raise UserError(
            f"{source} does not fit this model: {odd[0]} is {saved.get(odd[0], 'absent')} there and "
            f"{live.get(odd[0], 'absent')} here ({len(odd)} tensors differ); use the flags and code that wrote it"
        )


def load_weights(model: nn.Module, folder: Path) -> None:
    """Weights and buffers alone, from a verified checkpoint (`checkpoints.find`)."""
    saved, live = Saved(folder, "model/"), model_tensors(model)
    check_shapes(folder, saved.shapes, {name: list(tensor.shape) for name, tensor in live.items()})
    for name, tensor in live.items():
        saved.copy_into(name, tensor)


class TorchState:
    """A model, its optimizers, each rank's random generators, and any `extra` tensors that the loop updates in place.

    A resume fills the live tensors, so an optimizer must allocate its `state` up front, as tensors (torch's Adam and
    AdamW are seen to here), and on the ranks that update it only. `trained_only` leaves frozen parameters out.
    """

    def __init__(
        self,
        machine: Machine,
        model: nn.Module,
        optimizers: Iterable[Any] = (),
        extra: Mapping[str, Tensor] | None = None,
        trained_only: bool = False,
    ) -> None:
        self.machine, self.model, self.optimizers = machine, model, list(optimizers)
        self.extra, self.trained_only = extra or {}, trained_only
        self._copies: dict[str, Tensor] = {}
        self._reserving: threading.Thread | None = None
        for adam in (optimizer for optimizer in self.optimizers if isinstance(optimizer, torch.optim.Adam)):
            for group in adam.param_groups:
                for p in (p for p in group["params"] if not adam.state[p]):
                    step = torch.zeros((), device=p.device if group["fused"] or group["capturable"] else "cpu")
                    moments = ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * group["amsgrad"]
                    adam.state[p] = {"step": step} | {key: torch.zeros_like(p) for key in moments}

    def tensors(self) -> dict[str, Tensor]:
        weights = model_tensors(self.model)
        if self.trained_only:
            weights = {name: t for name, t in weights.items() if t.requires_grad or not isinstance(t, nn.Parameter)}
        names = {id(tensor): name for name, tensor in weights.items()}
        found = {f"model/{name}": tensor for name, tensor in weights.items()}
        for i, optimizer in enumerate(self.optimizers):
            for p, entries in optimizer.state.items():
                for key, value in entries.items():
                    if not isinstance(value, Tensor):
                        raise UserError(f"{type(optimizer).__name__}'s state {key!r} cannot be saved; make it a tensor")
                    found[f"optimizer{i}/{names[id(p)]}/{key}"] = value
        return found | {f"extra/{name}": tensor for name, tensor in self.extra.items()}

    def _pieces(self) -> dict[str, Tensor]:
        """What this rank writes. Call on every rank."""
        rank, pieces = self.machine.rank, {}
        for name, tensor in self.tensors().items():
            local, offsets = local_piece(tensor)
            if local.shape == tensor.shape:
                pieces[name] = local
            elif local.numel():
                pieces[f"{name}@{','.join(map(str, offsets))}/{','.join(map(str, tensor.shape))}"] = local
        pieces |= {f"random/{rank}/{kind}": module.get_rng_state() for kind, module in self.machine.generators.items()}
        taken = {key for keys in self.machine.gather(list(pieces))[:rank] for key in keys}
        return {key: piece for key, piece in pieces.items() if key not in taken}

    def reserve(self) -> None:
        """Touch the host memory for the snapshots in the background. New pages take far longer than the copy does."""
        self._copies = {key: torch.empty(piece.shape, dtype=piece.dtype) for key, piece in self._pieces().items()}
        self._reserving = threading.Thread(target=lambda: [copy.zero_() for copy in self._copies.values()])
        self._reserving.start()

    def snapshot(self) -> Writer:
        """It reuses the memory of the snapshot before, which must have been written by now."""
        rank, copies = self.machine.rank, {}
        weights = {name for name, tensor in self.tensors().items() if isinstance(tensor, nn.Parameter)}
        if self._reserving:
            self._reserving.join()
        for key, piece in self._pieces().items():
            if (copy := self._copies.get(key)) is None or (copy.shape, copy.dtype) != (piece.shape, piece.dtype):
                copy = torch.empty(piece.shape, dtype=piece.dtype)
            copies[key] = copy.copy_(piece)
        self._copies = copies

        def write(folder: Path) -> list[Path]:
            files: dict[Path, dict[str, Tensor]] = {}
            for key, piece in copies.items():
                if key.partition("@")[0] in weights and not piece.isfinite().all():
                    raise Diverged(f"{key} is not finite, so the step was not saved; lower the learning rate")
                kind = "model" if key.startswith("model/") else "training"
                files.setdefault(folder / f"{kind}-{rank:05d}.safetensors", {})[key] = piece
            try:
                for path, tensors in files.items():
                    save_file(tensors, path)
            except SafetensorError as error:
                raise OSError(str(error)) from error
            return list(files)

        return write

    def restore(self, folder: Path) -> None:
        saved, live = Saved(folder), self.tensors()
        shapes = self.machine.gather({name: list(tensor.shape) for name, tensor in live.items()})
        stored = {name: shape for name, shape in saved.shapes.items() if not name.startswith("random/")}
        check_shapes(folder, stored, {name: shape for part in shapes for name, shape in part.items()})
        for name, tensor in live.items():
            saved.copy_into(name, tensor)
        for kind, module in self.machine.generators.items():
            if (name := f"random/{self.machine.rank}/{kind}") in saved.shapes:  # a new rank keeps its fresh seed
                state = torch.empty(math.prod(saved.shapes[name]), dtype=torch.uint8)
                saved.copy_into(name, state)
                module.set_rng_state(state)
