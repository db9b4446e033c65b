"""A JAX run's model on one device. Only the weights are read from its checkpoint, and nothing here needs torch."""

import inspect
import json
import logging
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from common import checkpoints
from common.console import UserError, reason, warn
from common.files import digest
from common.jax_checkpoints import by_name, named_by
from common.jax_devices import on_tpu
from common.jax_feed import Markers
from tools._source import JaxFunction
from tools._trained import RunFolder, Trained


def read_weights(folder: Path, like: Any) -> tuple[Any, dict[str, Any]]:
    """A checkpoint's `params`, held to its checksums, and its notes."""
    notes = json.loads((folder / "notes" / checkpoints.MANIFEST).read_bytes())
    if notes.pop("sha256") != digest(notes):
        raise ValueError(f"{checkpoints.MANIFEST} fails its checksum")
    if notes["format"] > checkpoints.FORMAT:
        raise UserError(f"{folder} has format {notes['format']}, newer than this code reads; upgrade Trainsheet")
    wanted = {"params": like}
    live = {name: f"{x.dtype}{list(x.shape)}" for name, x in by_name(wanted).items()}
    saved = {name: shape for name, shape in notes["shapes"].items() if name.startswith("params/")}
    if odd := sorted(name for name in {*saved, *live} if saved.get(name) != live.get(name)):
        raise UserError(
            f"{folder} does not fit the run's code: {odd[0]} is {saved.get(odd[0], 'absent')} there and "
            f"{live.get(odd[0], 'absent')} here; put back the source/ that wrote it"
        )
    whole = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), wanted)
    options = ocp.args.PyTreeRestore(wanted, restore_args=whole, partial_restore=True)
    arrays = ocp.PyTreeCheckpointHandler().restore(folder / "arrays", args=options)
    for name, x in by_name(arrays).items():
        if x.view(f"uint{8 * x.itemsize}").sum(dtype=np.uint32) != notes["sums"][name]:
            raise ValueError(f"{name} fails its checksum")
    return arrays["params"], notes


class JaxRun(Trained):
    run: RunFolder

    def __init__(self, run: RunFolder, device: str) -> None:
        self.run, self.context = run, run.context
        if not on_tpu("cpu" if device == "auto" else device):  # one host of a pod would wait for the others
            jax.config.update("jax_platforms", "cpu")
        logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs what it also raises
        folders = named_by(str(run.named))
        with run.running_its_code():
            self.script, self.config = run.script_and_config()
            self.function = JaxFunction(self.script, self.config, self.context)
        for folder in reversed(folders):
            try:
                params, self.notes = read_weights(folder, self.function.like)
                break
            except UserError:
                raise
            except Exception as error:  # Orbax and TensorStore have their own kinds
                if folder == folders[0]:
                    raise UserError(f"the checkpoint {folder} is damaged: {reason(error)}; name another") from error
                warn(f"passing over the damaged checkpoint {folder}: {reason(error)}")
        self.checkpoint = Path(folder)
        self.weights = dict(zip(self.function.shapes, jax.device_put(jax.tree.leaves(params)), strict=True))
        self.masks = run.flags.get("mask_documents") and "segments" in inspect.signature(self.function.model).parameters
        with run.running_its_code():
            self.vocab_size = self.logits(np.zeros((1, 2), np.int64)).shape[2]

    def logits(self, ids: np.ndarray) -> np.ndarray:
        """As in training, attention stays within each document."""
        markers = Markers(self.tokenizer.before, self.tokenizer.after) if self.tokenizer else Markers()
        return self.function(self.weights, ids, *[markers.segments(ids)] * bool(self.masks))
