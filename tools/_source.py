"""Builds a run's model from the run's own code, beside whatever else is imported.

The code lives in a package that is named after its hash, and its imports of `common` and `data` are led there. So it
meets neither a user's modules of those names nor another run's. Exports carry a copy of this file, which therefore
imports nothing of the project.
"""

import builtins
import dataclasses
import hashlib
import importlib
import json
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

SCRIPT = "_script"  # a script's own name need not be one that Python can import


class Importer:
    """`files` is code by relative path. `folder` is only where tracebacks and `__file__` say that it lies."""

    def __init__(self, package: str, files: Mapping[str, str], script: str, folder: Path) -> None:
        self.package, self.files, self.folder = package, files, folder
        self.paths: dict[str, str | None] = {package: None}  # by module; None for a folder without __init__.py
        for path in files:
            parts = [SCRIPT] if path == script else path.removesuffix(".py").removesuffix("/__init__").split("/")
            self.paths[".".join([package, *parts])] = path
            for end in range(1, len(parts)):
                self.paths.setdefault(".".join([package, *parts[:end]]), None)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.paths:
            return None
        is_package = (self.paths[name] or "__init__.py").endswith("__init__.py")
        return ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def get_source(self, name: str) -> str:
        return self.files.get(self.paths[name] or "", "")

    def exec_module(self, module: ModuleType) -> None:
        module.__file__ = str(self.folder / (self.paths[module.__name__] or "__init__.py"))
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self.lead}
        exec(compile(self.get_source(module.__name__), module.__file__, "exec"), vars(module))

    def lead(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        """The `import` statement, as the run's code sees it."""
        top = f"{self.package}.{name.partition('.')[0]}"
        if level or top not in self.paths:
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self.package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[top]


def import_script(files: Mapping[str, str], script: str, folder: Path) -> Any:
    package = "trainsheet_" + hashlib.sha256(json.dumps([script, files], sort_keys=True).encode()).hexdigest()[:16]
    if package not in sys.modules:
        sys.meta_path.insert(0, Importer(package, files, script, folder))
    return importlib.import_module(f"{package}.{SCRIPT}")


def make_config(script: Any, flags: Mapping[str, Any], typed: list[str]) -> Any:
    """The run's config as it was settled, but for a CPU."""
    types = {field.name: str(field.type) for field in dataclasses.fields(script.Config)}
    values = {
        name: tuple(value) if isinstance(value, list) and "tuple" in types[name] else value
        for name, value in {**flags, "device": "cpu"}.items()
        if name in types
    }
    config = script.Config(**{name: value for name, value in values.items() if name in typed})
    config.choose(**values)
    return config


def build_torch(script: Any, config: Any) -> Any:
    """In fp32 on the CPU. Seeded as in training, for what is drawn once and never saved."""
    import torch

    usual = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)
            return script.build_model(config).eval()
    finally:
        torch.set_default_dtype(usual)


class JaxFunction:
    """A Flax model as a compiled function of its weights, which go by names like `blocks.wq`."""

    def __init__(self, script: Any, config: Any, context: int) -> None:
        # An import statement would make transformers demand JAX of every export.
        jax, nnx = importlib.import_module("jax"), importlib.import_module("flax.nnx")
        self.model = nnx.eval_shape(lambda: script.build_model(config))  # without its weights
        graph, state = nnx.split(self.model)
        self.like = nnx.to_pure_dict(state)
        leaves, tree = jax.tree.flatten_with_path(self.like)
        self.shapes = {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}

        def logits(weights: Mapping[str, Any], *inputs: Any) -> Any:
            with jax.default_matmul_precision("highest"):
                return nnx.merge(graph, tree.unflatten([weights[name] for name in self.shapes]))(*inputs)

        self._logits, self.context = jax.jit(logits), context

    def __call__(self, weights: Mapping[str, Any], *inputs: Any) -> Any:
        """Inputs are (B, T). T is rounded up to a power of two or the context, as each shape is compiled anew."""
        import numpy as np

        T = inputs[0].shape[1]
        filler = (0, 0), (0, max(T, min(self.context, max(64, 1 << (T - 1).bit_length()))) - T)
        return np.asarray(self._logits(weights, *(np.pad(x, filler, "edge").astype(np.int32) for x in inputs)))[:, :T]
