"""Lets fla-core's kernels run on a CPU, in a process that has TRITON_INTERPRET=1 from its start."""

import sys

import triton.language as tl
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpreterBuilder


def first_config(self, *args, **kwargs):
    """There is nothing to benchmark on."""
    return self.fn.run(*args, **kwargs, **self.configs[0].all_kwargs())


def triton_range(*bounds):
    """A compiled kernel's loop variable is a Triton scalar, and the kernels call its methods."""
    return (tl.full((), i, tl.int32) for i in range(*bounds))


class KernelRange:
    def __call__(self, *bounds):
        frame = sys._getframe()
        while frame := frame.f_back:
            if frame.f_code.co_filename.endswith("interpreter.py"):
                return triton_range(*bounds)
        return range(*bounds)


def load_with_boolean_mask(self, pointers, mask, *rest, load=InterpreterBuilder.create_masked_load):
    """The interpreter broadcasts a comparison of two scalars in their type, and then refuses it as a mask."""
    mask.data = mask.data.astype(bool)
    return load(self, pointers, mask, *rest)


def install():
    """Call after importing the `fla.ops` modules to be run."""
    InterpreterBuilder.create_masked_load = load_with_boolean_mask
    Autotuner.run = first_config
    for name, module in list(sys.modules.items()):
        if name.startswith("fla.ops."):
            for value in list(vars(module).values()):
                if isinstance(value, Autotuner) and type(value).run is not first_config:
                    type(value).run = first_config
            module.range = KernelRange()
