"""`tff.nn`: drop-in modules that call the built-in ops. The names in `__all__` are public."""

from .gated_mlp import GatedMLP
from .modules import CrossEntropyLoss, LayerNorm, RMSNorm, Softmax

__all__ = ["CrossEntropyLoss", "GatedMLP", "LayerNorm", "RMSNorm", "Softmax"]
