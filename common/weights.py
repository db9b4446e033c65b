"""Weights to start from: a run, a checkpoint, a state-dict file, or a Hugging Face folder or name."""

import hashlib
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from common import checkpoints, folder, mirror
from common.console import UserError, say
from common.files import read_json
from common.pretrained import Pretrained
from common.remote import Store
from common.state import bare, check_shapes, load_weights, local_piece, model_tensors


def weights_digest(weights: Mapping[str, Tensor]) -> str:
    """The sha256 of names and values."""
    checksum = hashlib.sha256()
    for name, tensor in sorted(weights.items()):
        checksum.update(name.encode())
        checksum.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return checksum.hexdigest()


def _flags_in(record: Any, home: Path) -> dict[str, Any]:
    if not (isinstance(record, dict) and isinstance(record.get("flags"), dict)):
        raise UserError(f"{home / 'config.json'} is damaged: it has no flags; restore it")
    return record["flags"]


class Weights:
    """Finds the weights and what is known of their model. Nothing large is read before `load_into`."""

    def __init__(self, name: str, flag: str = "--init_from") -> None:
        self.name, self.flag, self.path = name, flag, Path(name).expanduser()
        self.flags: dict[str, Any] = {}  # of the run that trained them
        self.hugging_face_config: dict[str, Any] = {}
        self.tokenizer: str | None = None  # a folder that `data.tokenizer.load` takes
        self.checkpoint: Path | None = None
        if not self.path.exists():
            self.path = self._download()
        if self.path.is_file():
            self.files = [self.path]
            return
        self.files = sorted(self.path.glob("model*.safetensors")) or sorted(self.path.glob("pytorch_model*.bin"))
        if self.files and (self.path / "config.json").exists():
            self.hugging_face_config = read_json(self.path / "config.json")
            if self.hugging_face_config.get("model_type") == "trainsheet":  # an export under the script's own names
                self.flags = _flags_in(self.hugging_face_config.get("trainsheet"), self.path)
                self.hugging_face_config = {}
            self.tokenizer = str(self.path) if (self.path / "tokenizer.json").exists() else None
            return
        self.checkpoint = checkpoints.find(self.path)
        if ((run := self.checkpoint.resolve().parents[1]) / "config.json").exists():
            self.flags = _flags_in(read_json(run / "config.json", folder.FORMAT), run)
            self.tokenizer = str(run / "tokenizer") if (run / "tokenizer").exists() else None

    def _download(self) -> Path:
        if self.path.suffix in (".pt", ".pth", ".bin", ".safetensors") or (
            "/" in self.name and self.path.parent.exists()
        ):
            raise UserError(f"{self.flag} {self.name} does not exist; check the path")
        return Pretrained("openai-community/gpt2" if self.name == "gpt2" else self.name, self.flag).files[0].parent

    def read(self, path: Path) -> dict[str, Tensor]:
        try:
            state: Any = (
                load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
            )
            state = state["model"] if isinstance(state.get("model"), dict) else state
            return {bare(name).removeprefix("module."): tensor.detach() for name, tensor in state.items()}
        except Exception as error:  # a damaged file, or a pickle that holds more than tensors
            raise UserError(
                f"{self.flag}: {path} is damaged or is not a plain state dict ({type(error).__name__})"
            ) from error

    def load_into(self, model: nn.Module, convert: Callable[[dict[str, Tensor]], dict[str, Tensor]] = dict) -> None:
        """Strictly. `convert` renames weights that share no name with the model, such as Hugging Face's."""
        if self.checkpoint:
            load_weights(model, self.checkpoint)
        else:
            live, state = model_tensors(model), {name: t for path in self.files for name, t in self.read(path).items()}
            state = state if state.keys() & live.keys() else convert(state)
            check_shapes(self.name, *({name: list(t.shape) for name, t in side.items()} for side in (state, live)))
            for name, tensor in live.items():
                local, starts = local_piece(tensor)
                local.copy_(state[name][tuple(slice(at, at + n) for at, n in zip(starts, local.shape, strict=True))])
        say(f"weights: from {self.checkpoint or self.name}")


class Gone(Weights):
    """Starting weights that cannot be found. A resume needs only what the run, or its mirror, recorded of them."""

    def __init__(self, error: UserError, out_dir: str | None, remote: str | None, patience_s: float) -> None:
        self.error, self.hugging_face_config, self.checkpoint = error, {}, None
        run = Path(out_dir).expanduser() if out_dir else None
        if not (run and checkpoints.listed(run / "checkpoints")):
            if not remote:
                raise error
            self._scratch = tempfile.TemporaryDirectory()
            mirror.fetch_record(Store(remote, patience_s), run := Path(self._scratch.name))
        if not (run / "config.json").exists():
            raise error
        self.flags = _flags_in(read_json(run / "config.json", folder.FORMAT), run)
        self.tokenizer = str(run / "tokenizer") if (run / "tokenizer").exists() else None

    def load_into(self, model: nn.Module, convert: Callable[[dict[str, Tensor]], dict[str, Tensor]] = dict) -> None:
        raise self.error
