"""The ways that a kernel can run on this machine, as test parameters."""

import dataclasses
from importlib.metadata import version

import numpy as np
import pytest
import torch

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# With a GPU, Triton compiles its kernels. Version 3.6's interpreter cannot run loops under NumPy 2.4.
HAS_INTERPRETER = not torch.cuda.is_available() and not (
    version("triton").startswith("3.6") and np.lib.NumpyVersion(np.__version__) >= "2.4.0"
)


def speed_up_interpreter():
    """Spares Triton's interpreter two kinds of idle work, which are half of its time in the releases named here."""
    if not HAS_INTERPRETER or not version("triton").startswith(("3.8.", "3.9.")):
        return
    from triton.runtime import interpreter

    # It checks every integer operation for overflow, and then ignores the result unless it is debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches triton.language again whenever a kernel calls a function. Once for each module and launch is enough.
    patched, patch, launch = set(), interpreter._patch_lang, interpreter.GridExecutor.__call__

    def patch_once(function):
        if id(function.__globals__) not in patched:
            patched.add(id(function.__globals__))
            return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def on(*ways, dtypes=DTYPES):
    """Runs a test for each `way` of "torch", "interpreter", "cuda" and "hopper", and each `dtype` that it has.

    By default these are the first three. With `dtypes=None`, the test takes no dtype.
    """
    cases = []
    for way in ways or ("torch", "interpreter", "cuda"):
        marks = {"cuda": [pytest.mark.gpu], "hopper": [pytest.mark.gpu, pytest.mark.hopper]}.get(way, [])
        for dtype in dtypes or [None]:
            # The interpreter has no bfloat16, and the kernels for Hopper no float32.
            if (way, dtype) not in [("interpreter", torch.bfloat16), ("hopper", torch.float32)]:
                values = [way, dtype] if dtypes else [way]
                if way != "interpreter" or HAS_INTERPRETER:
                    cases.append(pytest.param(*values, marks=marks, id="-".join(map(str, values))))
    return pytest.mark.parametrize("way, dtype" if dtypes else "way", cases)


def device_of(way):
    return "cuda" if way in ("cuda", "hopper") else "cpu"
