"""Each layer's attention error under stock FP8 and a profile, at several places in the context.
Both have Q in FP8 and no recent window, which would hide the error of distant keys.

Usage: attention_error.py MODEL PROFILE START...

The verification text is placed at each START. Its first token stays at position 0, since attention
leans on it. Both caches round the unquantised model's Q, K and V, so no error carries over.
"""

import json
import sys

import torch
from torch import Tensor

from kvq_plugin import load_profile
from kvq_plugin.evaluate.fp8_attention import Fp8Attention, Reading
from kvq_plugin.profile.profile import Profile
from kvq_plugin.sources import text
from kvq_plugin.sources.huggingface.model import LoadedModel, load_model
from kvq_plugin.sources.protocol import Attend

TOKENS = 1024


def errors_at(model: LoadedModel, profile: Profile, start: int) -> dict[str, list[float]]:
    taps = {
        name: Fp8Attention(scales, Reading(fp8_query=True), by_layer=True)
        for name, scales in (("stock", None), ("profile", profile))
    }

    def measure(layer: int, q: Tensor, k: Tensor, v: Tensor, attend: Attend) -> Tensor:
        for tap in taps.values():
            tap(layer, q, k, v, attend)
        return attend(q, k, v)

    tokens = next(text.sequences(text.VERIFICATION_TEXT, model.tokenizer, TOKENS))
    model.run(measure, tokens, torch.tensor([0, *range(start + 1, start + len(tokens))]))
    return {name: [round(x, 5) for x in tap.layer_errors().values()] for name, tap in taps.items()}


@torch.inference_mode()
def main(name: str, path: str, *starts: str) -> None:
    model, profile = load_model(name), load_profile(path)
    errors = {start: errors_at(model, profile, int(start)) for start in starts}
    print(json.dumps({"format_version": 1, "model": name, "tokens": TOKENS, "by_start": errors}))


if __name__ == "__main__":
    main(*sys.argv[1:])
