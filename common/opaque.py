"""Lets a compiled graph call a function as it is, with no graph break."""

import hashlib
import linecache
from collections import Counter
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

Kernel = Callable[..., list[Tensor]]
DEFINED: Counter[str] = Counter()


def opaque(function: Kernel) -> Kernel:
    """For code that would compile slowly, or to something slower. Its arguments need annotations, and its results must
    be new tensors. It has no gradient: call it within an `autograd.Function`, or on what needs none.
    """
    # Two scripts in one process may use one name, and the compiler's cache knows an operator by its name alone.
    version = hashlib.sha256("".join(linecache.getlines(function.__code__.co_filename)).encode()).hexdigest()[:8]
    name = f"trainsheet::{function.__name__}_{version}"
    # A script may also be loaded twice. Given a name again, torch frees the first operator while it is still in use.
    DEFINED[name] += 1
    operator = torch.library.custom_op(f"{name}_{DEFINED[name]}", function, mutates_args=())
    operator.register_fake(function)

    @wraps(function)
    def call(*args: Any) -> list[Tensor]:
        return (operator if torch.compiler.is_compiling() else function)(*args)  # an operator imports the compiler

    return call
