"""A training script's model as a transformers model. An export has this file as modeling_trainsheet.py.

The model is built by the script's own `build_model`, from the code in _bundled.py. It keeps no cache, so `generate`
reads the whole context again for each token.
"""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from ._bundled import FILES
from ._source import JaxFunction, build_torch, import_script, make_config

HALVES = torch.bfloat16, torch.float16


class TrainsheetConfig(PretrainedConfig):
    """`trainsheet` holds the script's name and the run's flags."""

    model_type = "trainsheet"


class FromJax(nn.Module):
    """Holds a Flax model's weights, and has JAX compute with them. No gradient passes through."""

    def __init__(self, function: JaxFunction) -> None:
        super().__init__()
        self.function = function
        for name, like in function.shapes.items():
            owner: nn.Module = self
            for word in name.split(".")[:-1]:
                if word not in owner._modules:
                    owner.add_module(word, nn.Module())
                owner = owner.get_submodule(word)
            weight = torch.empty(like.shape, dtype=torch.float32)
            owner.register_parameter(name.rpartition(".")[2], nn.Parameter(weight, False))

    def forward(self, ids: Tensor) -> Tensor:
        weights = {name: weight.detach().float().cpu().numpy() for name, weight in self.named_parameters()}
        return torch.tensor(self.function(weights, ids.cpu().numpy()), device=ids.device)


class TrainsheetForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = TrainsheetConfig

    def __init__(self, config: TrainsheetConfig) -> None:
        super().__init__(config)
        run = config.trainsheet
        self.precision = config.dtype  # of the products, as in training. The weights stay in fp32
        with torch.device("cpu"):  # transformers builds on the meta device, where a script's constants would be lost
            script = import_script(FILES, run["script"], Path(__file__).with_name("source"))
        settings = make_config(script, run["flags"], run["typed"])
        if run["framework"] == "jax":
            inner: nn.Module = FromJax(JaxFunction(script, settings, config.max_position_embeddings))
        else:
            inner = build_torch(script, settings)
        # The two share their tables of tensors and layers, so each tensor has the name that it had in training.
        tables = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
        self.__dict__.update({name: vars(inner)[name] for name in tables}, inner=inner)
        saved = inner.state_dict(keep_vars=True)
        self._unsaved = {
            name: buffer for name, buffer in inner.named_buffers(remove_duplicate=False) if name not in saved
        }
        first = {id(tensor): name for name, tensor in reversed(saved.items())}
        self._tied_weights_keys = {name: first[id(t)] for name, t in saved.items() if first[id(t)] != name}
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """`build_model` has done that."""

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        """Loading leaves uninitialised memory in the buffers that are not saved, so put their values back."""
        loaded = super().from_pretrained(*args, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        for name, buffer in model._unsaved.items():
            owner, _, leaf = name.rpartition(".")
            model.get_submodule(owner)._buffers[leaf] = buffer.to(model.get_buffer(name).device)
        return loaded

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`.to(dtype)` and `.half()` act as `dtype=` does: routers, rotary rates and the like need their fp32."""
        kind, other = (fn(torch.empty(0, dtype=given)).dtype for given in HALVES)
        if kind == other:  # a cast
            self.precision = kind
            if kind in HALVES:
                return super()._apply(lambda x: x.to(fn(x.new_empty(0)).device), recurse)
        return super()._apply(fn, recurse)

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        last = slice(-self.config.max_position_embeddings, None)
        mask = None if attention_mask is None else attention_mask[:, last]
        return {"input_ids": input_ids[:, last], "attention_mask": mask}

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, **kwargs: Any
    ) -> CausalLMOutputWithPast:
        """The model knows no padding, but it is causal: each row's padding is moved to its end, where it is unseen."""
        for name in ("inputs_embeds", "past_key_values"):
            if kwargs.get(name) is not None:
                raise ValueError(f"this model takes no {name}; pass all the ids as input_ids")
        order = None
        if attention_mask is not None and not attention_mask.all():
            order = (attention_mask == 0).to(torch.uint8).argsort(dim=1, stable=True)
            input_ids = input_ids.gather(1, order)
        self.inner.training, halved = self.training, self.precision in HALVES
        with torch.autocast(input_ids.device.type, self.precision) if halved else nullcontext():
            logits = self.inner(input_ids.long())
        if order is not None:
            logits = logits.take_along_dim(order.argsort(1)[..., None], 1)
        loss = (
            None if labels is None else F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())
        )
        return CausalLMOutputWithPast(loss=loss, logits=logits)
