import os
import tempfile

import pytest
import torch

# Both are read on import, before any fixture could set them.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
_datasets_cache = tempfile.TemporaryDirectory()
os.environ["HF_DATASETS_CACHE"] = _datasets_cache.name


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


def pytest_unconfigure():
    _datasets_cache.cleanup()
