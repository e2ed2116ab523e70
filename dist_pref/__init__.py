"""Fast preference training (DPO and its family) whose update equals plain PyTorch's."""

from dist_pref.kernels.logps import token_logps

__version__ = "0.1.0"
__all__ = ["token_logps"]
