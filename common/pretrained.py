"""A Hugging Face model's files, from a folder or the hub. Weights are read one tensor, or a few rows, at a time."""

import functools
import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from common.console import UserError, reason
from common.files import file_digest, read_json

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
SMALL_FILES = (*TOKENIZER_FILES, "merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
SETTINGS = ("chat_template.jinja", "config.json", "generation_config.json", "adapter_config.json", INDEX)
SPEECH_FILES = ("preprocessor_config.json", "processor_config.json", "sentencepiece.model")
PICKLED = "pytorch_model.bin"


@contextmanager
def _asking_hub(flag: str, name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise UserError(
            f"{flag} {name} is gated: accept its licence on its Hugging Face page and run `hf auth login` (or set "
            "HF_TOKEN), or name a folder that holds it"
        ) from error
    except errors.RemoteEntryNotFoundError as error:
        raise UserError(f"{flag} {name} has no {SINGLE}; convert its weights to safetensors") from error
    except Exception as error:  # the client has many kinds
        raise UserError(
            f"{flag} {name} is no folder, and Hugging Face did not give it ({reason(error)}); check the name and the "
            "network, and for a private or gated model run `hf auth login`"
        ) from error


def locate(flag: str, name: str) -> Path:
    """The folder with a model's configuration and tokenizer. A cached revision stays: it cannot change under a run."""
    path = Path(name).expanduser()
    if name and path.is_dir():
        return path
    if path.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise UserError(f"{flag} {name} is no folder; name the folder that holds the files, or a Hugging Face model")
    import huggingface_hub as hub
    from huggingface_hub.utils import disable_progress_bars

    with _asking_hub(flag, name), disable_progress_bars():
        cached = hub.try_to_load_from_cache(name, "config.json")
        revision = Path(cached).parent.name if isinstance(cached, str) else None
        wanted = [*SMALL_FILES, *SETTINGS, *SPEECH_FILES]
        return Path(hub.snapshot_download(name, revision=revision, allow_patterns=wanted))


class Pretrained:
    """The weights are fetched when they are first asked about."""

    def __init__(self, name: str, flag: str = "--model") -> None:
        self.flag, self.folder = flag, locate(flag, name)
        self.on_hub = not Path(name).expanduser().is_dir()
        self.name = name if self.on_hub else str(self.folder.resolve())
        if not (self.folder / "config.json").exists():
            is_adapter = (self.folder / "adapter_config.json").exists()
            advice = "it is an adapter, so name its base or a merged model" if is_adapter else "name a model's folder"
            raise UserError(f"{self.flag} {name} has no config.json; {advice}")
        self.config = read_json(self.folder / "config.json")

    @functools.cached_property
    def files(self) -> list[Path]:
        names = [SINGLE]
        if (self.folder / INDEX).exists() and not (self.folder / SINGLE).exists():
            places = read_json(self.folder / INDEX).get("weight_map")
            if not isinstance(places, dict) or not all(Path(str(name)).name == name for name in places.values()):
                raise UserError(f"{self.folder / INDEX} has no weight_map of files beside it; fetch it again")
            names = sorted(set(places.values()))
        for name in (name for name in names if not (self.folder / name).exists()):
            if not self.on_hub:
                advice = "save its weights as safetensors" if name == SINGLE else "copy it again"
                raise UserError(f"{self.flag} {self.name} has no {name}; {advice}")
            from huggingface_hub import hf_hub_download

            with _asking_hub(self.flag, self.name):
                hf_hub_download(self.name, name, revision=self.folder.name)
        return [self.folder / name for name in names]

    def fetch_for_transformers(self) -> str:
        """Make sure of the weights, and return their fingerprint. Many older models have a PyTorch state dict only,
        which transformers reads without running its code."""
        pickled = self.folder / PICKLED
        if not any((self.folder / name).exists() for name in (SINGLE, INDEX)):
            if self.on_hub and not pickled.exists():
                from huggingface_hub import errors, hf_hub_download

                with _asking_hub(self.flag, self.name):
                    try:
                        hf_hub_download(self.name, SINGLE, revision=self.folder.name)
                    except errors.RemoteEntryNotFoundError:
                        hf_hub_download(self.name, PICKLED, revision=self.folder.name)
            if pickled.exists():
                return file_digest(pickled)[:16]
        return self.fingerprint()

    @staticmethod
    def _open(path: Path) -> Any:
        try:
            return safe_open(path, "pt")
        except (SafetensorError, OSError) as error:
            raise UserError(f"{path} is cut short or no safetensors file ({reason(error)}); fetch it again") from error

    @functools.cached_property
    def places(self) -> dict[str, Path]:
        """Each tensor's file."""
        return {name: path for path in self.files for name in self._open(path).keys()}  # noqa: SIM118

    def shape(self, name: str) -> list[int]:
        return self._open(self.places[name]).get_slice(name).get_shape()

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        """The file stays mapped only for as long as the result lives."""
        tensor = self._open(self.places[name]).get_slice(name)[rows]
        if not tensor.is_floating_point() or tensor.itemsize < 2:
            raise UserError(f"{self.flag} {self.name} is quantized ({name} is {tensor.dtype}); name its original")
        return tensor

    def fingerprint(self) -> str:
        """Tells two sets of weights apart by each tensor's first row, wherever they are kept and however sharded."""
        checksum = hashlib.sha256()
        for name in sorted(self.places):
            checksum.update(name.encode() + self.read(name, slice(1)).to(torch.float32).numpy().tobytes())
        return checksum.hexdigest()[:16]
