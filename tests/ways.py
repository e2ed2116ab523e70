"""The ways that a kernel can run on this machine, as test parameters."""

from importlib.metadata import version

import numpy as np
import pytest
import torch

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# With a GPU, Triton compiles its kernels. Version 3.6's interpreter cannot run loops under NumPy 2.4.
HAS_INTERPRETER = not torch.cuda.is_available() and not (
    version("triton").startswith("3.6") and np.lib.NumpyVersion(np.__version__) >= "2.4.0"
)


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
