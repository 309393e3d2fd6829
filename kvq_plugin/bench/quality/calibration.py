"""A checkpoint with FP8 scales as llm-compressor makes them, which stock vLLM loads."""

from pathlib import Path

import torch

from kvq_plugin.bench.quality.plan import folder_of
from kvq_plugin.fit.absmax import SEQUENCE_TOKENS, Maxima
from kvq_plugin.formats.fp8 import E4M3
from kvq_plugin.profile.overlay import export_overlay
from kvq_plugin.profile.profile import LayerScales, Profile, Recipe
from kvq_plugin.sources import text
from kvq_plugin.sources.huggingface.model import load_model
from kvq_plugin.sources.protocol import require_attention


@torch.inference_mode()
def export_calibrated(name: str, target: Path, *, trust_remote_code: bool) -> None:
    """K and V each get absmax / 448. kvq's own absmax recipe would round that to a power of two."""
    model = load_model(name, dtype="bfloat16", trust_remote_code=trust_remote_code)
    maxima, length = Maxima(), min(SEQUENCE_TOKENS, model.context or SEQUENCE_TOKENS)
    for sequence in text.sequences(text.CALIBRATION_TEXT, model.tokenizer, length):
        model.run(maxima, sequence)
    require_attention(model, maxima.layers)
    maxima.require_finite()
    layers = {
        index: LayerScales(*(one.amax(0, keepdim=True).cpu() / E4M3.max for one in (k, v)))
        for index, (_, k, v) in maxima.layers.items()
    }
    profile = Profile(layers, Recipe(name="absmax", per="tensor"), model.identity)
    export_overlay(profile, folder_of(name), target, per_head=False)
