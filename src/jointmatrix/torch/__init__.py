"""PyTorch models on jointmatrix's ops. See docs/guide/pytorch.md."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "jointmatrix.torch needs PyTorch; install it with: pip install torch", name="torch"
    ) from None

from jointmatrix.torch import dispatch  # noqa: F401  (an exported program needs the ops that it registers)
from jointmatrix.torch.checkpoints.loading import load_checkpoint
from jointmatrix.torch.conversion import convert
from jointmatrix.torch.faults import Fault, inject, random_faults

__all__ = ["Fault", "convert", "inject", "load_checkpoint", "random_faults"]
