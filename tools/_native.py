"""A run's weights as one of transformers' own architectures: GPT-2, Llama, or a LoRA run's base with the adapter in."""

import ast
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.files import ROOT
from common.state import model_tensors

Native = tuple[dict[str, Any], dict[str, Tensor]]  # config.json and the tensors


def definitions(code: str, root: str) -> dict[str, str]:
    """The top-level definitions that the class `root` stands on, as syntax: comments and layout do not count."""
    found: dict[str, list[ast.stmt]] = {}
    for node in ast.parse(code).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found.setdefault(node.name, []).append(node)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                for name in (part.id for part in ast.walk(target) if isinstance(part, ast.Name)):
                    found.setdefault(name, []).append(node)
    found.pop("Config", None)  # a new flag changes no model until the model's code reads it
    reached, waiting = {}, [root]
    while waiting:
        if (name := waiting.pop()) in found and name not in reached:
            reached[name] = "\n".join(map(ast.dump, found[name]))
            waiting += [part.id for node in found[name] for part in ast.walk(node) if isinstance(part, ast.Name)]
    return reached


def edits(code: str, script: str, root: str) -> list[str]:
    """The parts of a model's code that are not as in the project's `script`."""
    theirs, ours = definitions(code, root), definitions((ROOT / script).read_text(encoding="utf-8"), root)
    return sorted(name for name in {*theirs, *ours} if theirs.get(name) != ours.get(name))


def gpt2(model: Any) -> Native:
    """transformers' matrices are (in, out), and q, k and v are one."""
    ours, c = model_tensors(model.module), model.config
    tensors = {"wte.weight": ours["embed.weight"], "wpe.weight": ours["positions.weight"]}
    layers = {"ln_1": ["norm1"], "ln_2": ["norm2"], "mlp.c_fc": ["up"], "mlp.c_proj": ["down"]}
    layers |= {"attn.c_attn": ["attention.q", "attention.k", "attention.v"], "attn.c_proj": ["attention.out"]}
    for kind in ("weight", "bias"):
        tensors[f"ln_f.{kind}"] = ours[f"final_norm.{kind}"]
        for i in range(c.n_layer):
            for theirs, parts in layers.items():
                tensors[f"h.{i}.{theirs}.{kind}"] = torch.cat([ours[f"blocks.{i}.{p}.{kind}"] for p in parts]).t()
    settings = dict(
        model_type="gpt2", architectures=["GPT2LMHeadModel"], vocab_size=model.vocab_size, n_embd=c.n_embd,
        n_layer=c.n_layer, n_head=c.n_head, n_inner=c.mlp_width, n_positions=c.n_positions,
        activation_function="gelu_new", layer_norm_epsilon=1e-5, tie_word_embeddings=True,
        attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0,
    )  # fmt: skip
    return settings, {f"transformer.{name}": tensor for name, tensor in tensors.items()}


def jax_tensors(model: Any) -> dict[str, Tensor]:
    return {name: torch.from_numpy(np.array(weight)) for name, weight in model.weights.items()}


def llama(model: Any) -> Native:
    """The reasoning blocks follow the others. Llama has one MLP width, so the narrower MLPs are padded with zeros."""
    ours, c, V = jax_tensors(model), model.config, model.vocab_size
    stacks = [stack for stack in ("blocks", "reasoning") if f"{stack}.up" in ours]
    layers = [(stack, i) for stack in stacks for i in range(len(ours[f"{stack}.up"]))]
    width = max(ours[f"{stack}.up"].size(-1) for stack in stacks)
    tensors = {"model.embed_tokens.weight": ours["embedding"][:V], "model.norm.weight": ours["norm.gain"]}
    tensors["lm_head.weight"] = ours["head"].t()[:V]
    for n, (stack, i) in enumerate(layers):
        w = {name.removeprefix(f"{stack}."): t[i] for name, t in ours.items() if name.startswith(f"{stack}.")}
        zeros = (0, width - len(w["down"]))
        block = {f"self_attn.{x}_proj": w[f"w{x}"].flatten(1).t() for x in "qkv"}
        block |= {f"mlp.{x}_proj": F.pad(w[x], zeros).t() for x in ("gate", "up")}
        block |= {"self_attn.o_proj": w["wo"].flatten(0, 1).t(), "mlp.down_proj": F.pad(w["down"].t(), zeros)}
        block |= {"input_layernorm": w["attention_norm.gain"], "post_attention_layernorm": w["mlp_norm.gain"]}
        tensors |= {f"model.layers.{n}.{name}.weight": tensor for name, tensor in block.items()}
    scale = c.rope_scaling_factor
    rope = {"rope_type": "default"} if scale == 1 else {"rope_type": "linear", "factor": 1 / scale}
    settings = dict(
        model_type="llama", architectures=["LlamaForCausalLM"], vocab_size=V, hidden_size=c.hidden_size,
        intermediate_size=width, num_hidden_layers=len(layers), num_attention_heads=c.num_attention_heads,
        num_key_value_heads=c.num_key_value_heads, max_position_embeddings=model.context, hidden_act="silu",
        rms_norm_eps=1e-5, tie_word_embeddings=False,
        rope_theta=10000.0, rope_scaling=None if scale == 1 else rope,  # the spelling that transformers 4 reads too
    )  # fmt: skip
    return settings, tensors


def merged(model: Any) -> Native:
    """W + (alpha / r) B A."""
    pairs, scale = model.script.adapter_pairs(model.module), model.config.lora_alpha / model.config.lora_rank
    tensors = {name: weight.detach().cpu() for name, weight in model.module.frozen().items()}
    for name, (A, B) in pairs.items():
        tensors[f"{name}.weight"] = tensors[f"{name}.weight"].addmm(B, A, alpha=scale)
    settings = {key: value for key, value in model.base.config.items() if key not in ("torch_dtype", "auto_map")}
    return settings | {"tie_word_embeddings": model.module.shape.tied}, tensors


def converter(model: Any) -> Callable[[Any], Native] | str:
    """The function that makes the run's model a native one, or the reason why there is none."""
    kind = type(model.function.model if model.run.is_jax else model.module).__name__
    if model.run.is_jax:
        script, root, convert = "train_tpu_jax.py", "Llama", llama
    elif model.run.is_lora:
        script, root, convert = "train_lora.py", "Llama", merged
    else:
        script, root, convert = "train_gpt2_muon.py", "GPT2", gpt2
    if kind != root:
        return f"transformers has no {kind}"
    if changed := edits(model.run.files[model.run.script_name], script, root):
        return f"its {', '.join(changed[:4])} {'is' if len(changed) == 1 else 'are'} not as in {script}"
    return convert
