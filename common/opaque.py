"""Lets a compiled graph call a function as it is, with no graph break."""

import hashlib
import itertools
import linecache
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

Kernel = Callable[..., list[Tensor]]


def opaque(function: Kernel) -> Kernel:
    """For code that would compile slowly, or to something slower. Its arguments need annotations, and its results must
    be new tensors. Where a tensor argument needs a gradient, outside an `autograd.Function`, it is compiled
    after all.
    """
    # Two scripts in one process may use one name, and the compiler's cache knows an operator by its name alone.
    version = hashlib.sha256("".join(linecache.getlines(function.__code__.co_filename)).encode()).hexdigest()[:8]
    # Given a name again, torch frees the first operator while it is still in use. A script may be loaded twice, and a
    # loaded run brings its own copy of this module, so only torch knows which names are taken.
    names = (f"{function.__name__}_{version}_{number}" for number in itertools.count())
    name = next(name for name in names if not hasattr(torch.ops.trainsheet, name))
    operator = torch.library.custom_op(f"trainsheet::{name}", function, mutates_args=())
    operator.register_fake(function)

    @wraps(function)
    def call(*args: Any) -> list[Tensor]:
        if not torch.compiler.is_compiling():  # an operator imports the compiler
            return function(*args)
        needs_gradient = torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in args)
        return (function if needs_gradient else operator)(*args)

    return call
