"""Trained models under torch: a run's, a LoRA run's, and any that transformers loads."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import checkpoints, pretrained
from common.allocator import keep_freed_memory
from common.console import UserError, reason
from common.devices import fastest_fp32, pick_device
from common.files import read_json
from common.state import Saved, check_shapes, load_weights, model_tensors
from data import tokenizer as tokenizers
from data.chat import load_tokenizer
from tools import _source
from tools._trained import RECORD, RunFolder, Trained, speech_refusal


class TorchModel(Trained):
    module: Any
    device: torch.device
    original_tokenizer: Any = None  # transformers' tokenizer, for a model that came with one
    _seen: list[int]  # the ids whose keys and values are in `_cache`
    _cache: Any = None

    def forward(self, ids: Tensor) -> Tensor:
        return self.module(ids)

    @contextmanager
    def at_full_speed(self) -> Iterator[None]:
        if self.device.type == "cpu":
            keep_freed_memory()
        with fastest_fp32(self.device):
            yield

    @torch.no_grad()
    def _logits(self, ids: np.ndarray) -> Tensor:
        return self.forward(torch.from_numpy(ids).to(self.device, torch.long)).float()

    def logits(self, ids: np.ndarray) -> np.ndarray:
        return self._logits(ids).cpu().numpy()

    def nats(self, inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        wanted = torch.from_numpy(targets.clip(0)).to(self.device, torch.long).flatten()
        losses = F.cross_entropy(self._logits(inputs).flatten(0, 1), wanted, reduction="none")
        return losses.view(targets.shape).cpu().numpy()

    def extend(self, ids: Tensor, seen: int) -> Tensor:
        """The logits after `ids`, which follow `seen` tokens. A model that keeps no `_cache` is given all each time."""
        return self.forward(ids[None])[0, -1]

    @torch.no_grad()
    def next_logits(self, ids: list[int]) -> np.ndarray:
        ids = ids[-self.context :]
        if not (self._cache is not None and self._seen == ids[:-1]):
            self._cache, self._seen = None, []
        seen, self._seen = len(self._seen), ids
        return self.extend(torch.tensor(ids[seen:], device=self.device), seen).float().cpu().numpy()

    def adopt_tokenizer(self, theirs: Any, name: str) -> None:
        markers = {"bos_token": theirs.bos_token, "eos_token": theirs.eos_token}
        self.tokenizer = tokenizers.HuggingFace(name, theirs.backend_tokenizer.to_str().encode(), markers)
        self.original_tokenizer, self.chat = theirs, theirs if theirs.chat_template else None
        self.opening = tuple(i for i in theirs.encode("a")[:1] if i == theirs.bos_token_id)

    @property
    def stop_ids(self) -> list[int]:
        """A chat template ends a turn with a special token of its own choice."""
        if not self.original_tokenizer:
            return super().stop_ids
        ends = [self.original_tokenizer.eos_token_id]
        if self.chat:
            turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "ANSWER"}]
            rest = self.chat.apply_chat_template(turns, tokenize=False).rpartition("ANSWER")[2]
            special = {i for i, token in self.chat.added_tokens_decoder.items() if token.special}
            ends += [i for i in self.chat.encode(rest, add_special_tokens=False) if i in special][:1]
        return [i for i in dict.fromkeys(ends) if i is not None]


class TorchRun(TorchModel):
    run: RunFolder

    def __init__(self, run: RunFolder, device: str) -> None:
        self.run, self.device, self.context = run, pick_device(device), run.context
        self.checkpoint = checkpoints.find(run.named)
        self.notes = read_json(self.checkpoint / checkpoints.MANIFEST)
        with run.running_its_code():
            self.script, self.config = run.script_and_config()
            self.build()
            self.module.to(self.device)
            self.vocab_size = self.logits(np.zeros((1, 2), np.int64)).shape[2]

    def build(self) -> None:
        self.module = _source.build_torch(self.script, self.config)
        load_weights(self.module, self.checkpoint)


class LoraRun(TorchRun):
    """The checkpoint holds the adapters, and the script finds the model under them."""

    def build(self) -> None:
        script, config, export = self.script, self.config, self.run.path / "export"
        if (export / "adapter_config.json").exists() and config.model != script.TINY:
            whole = read_json(export / "adapter_config.json")["base_model_name_or_path"]
            config.model = whole if Path(whole).is_dir() else config.model  # which may have been a relative path
        self.base, shape = script.find_base(config)
        for key, value in script.identify(config, self.base, script.check_weights(self.base, shape, config)).items():
            if key.startswith("--model") and self.run.record["identity"].get(key, value) != value:
                raise UserError(f"{config.model} is no longer the model that {self.run.path} tuned; put that one back")
        self.module = _source.build_torch(script, config)
        saved, tensors = Saved(self.checkpoint, "model/"), model_tensors(self.module)
        live = {name: t for name, t in tensors.items() if t.requires_grad or not isinstance(t, nn.Parameter)}
        check_shapes(self.checkpoint, saved.shapes, {name: list(tensor.shape) for name, tensor in live.items()})
        for name, tensor in live.items():
            saved.copy_into(name, tensor)
        if (export / "tokenizer.json").exists():
            self.adopt_tokenizer(load_tokenizer(str(export)), config.tokenizer or config.model)
        elif chat := script.load_chat(config, self.base):
            self.adopt_tokenizer(chat.tokenizer, config.tokenizer or config.model)
        log = self.run.path / "log.txt"  # which alone tells it for a checkpoint that lacks the note
        is_plain = log.exists() and b"with its targets in [[ ]]:" in log.read_bytes()
        self.chats = bool(self.chat) and self.notes["notes"].get("templated", not is_plain)

    def extend(self, ids: Tensor, seen: int) -> Tensor:
        pack = self.script.Pack(ids, [len(ids)], ids.new_tensor([len(ids) - 1]))
        self._cache = self._cache if seen else {}
        pack.positions, pack.cache = pack.positions + seen, self._cache
        return self.module(pack)[0]


class HuggingFaceModel(TorchModel):
    """The only code of a model's that is run is that of a bundled export on this disk."""

    def __init__(self, name: str, device: str) -> None:
        import transformers

        self.device = pick_device(device)
        files = pretrained.Pretrained("openai-community/gpt2" if name == "gpt2" else name, "the model")
        if any(kind.endswith("ForCTC") for kind in files.config.get("architectures") or ()):
            raise speech_refusal(name)
        is_ours = files.config.get("model_type") == "trainsheet" and not files.on_hub
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.checkpoint = files.files[0].parent
        try:
            self.module, report = transformers.AutoModelForCausalLM.from_pretrained(
                self.checkpoint, dtype=torch.float32, trust_remote_code=is_ours, output_loading_info=True,
                use_kernels=False,
            )  # fmt: skip
        except Exception as error:  # transformers has many kinds
            raise UserError(f"transformers cannot load {name} as a causal language model: {reason(error)}") from error
        if missing := sorted(report["missing_keys"]):
            raise UserError(f"{name} lacks {missing[0]} ({len(missing)} tensors in all); name a whole language model")
        self.module.to(self.device).eval()
        settings = self.module.config.get_text_config()
        self.context, self.vocab_size = getattr(settings, "max_position_embeddings", 2048), settings.vocab_size
        if (files.folder / tokenizers.INFO).exists():
            self.tokenizer = tokenizers.load(str(files.folder.resolve()))
        elif any((files.folder / file).exists() for file in pretrained.TOKENIZER_FILES):
            self.adopt_tokenizer(load_tokenizer(str(files.folder.resolve())), name)
        record = read_json(files.folder / RECORD) if (files.folder / RECORD).exists() else {}
        self.chats = bool(self.chat) and record.get("chats", True)

    def forward(self, ids: Tensor) -> Tensor:
        return self.module(ids, use_cache=False).logits

    def extend(self, ids: Tensor, seen: int) -> Tensor:
        output = self.module(ids[None], past_key_values=self._cache, use_cache=True)
        self._cache = output.get("past_key_values")
        return output.logits[0, -1]
