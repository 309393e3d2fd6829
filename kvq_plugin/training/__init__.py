"""FP8 and FP4 tools for training. Nothing on the serving path imports this package."""

from kvq_plugin.training.adamw import FP8AdamW
from kvq_plugin.training.fp4 import fake_quantize_fp4, fp4_dge_derivative, quantize_fp4

__all__ = ["FP8AdamW", "fake_quantize_fp4", "fp4_dge_derivative", "quantize_fp4"]
