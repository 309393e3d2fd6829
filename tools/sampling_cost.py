"""What sampling the live error costs vLLM, where it costs most: on short prompts and a light model.

    python tools/sampling_cost.py OUTPUT.json

The default's cost is below the noise, so one engine samples a hundred times as much.
"""

import json
import sys
from pathlib import Path
from statistics import fmean, stdev

import torch

from kvq_plugin.bench.contenders import OURS, Contender, Engines, loaded
from kvq_plugin.bench.steps import HALF_MODEL
from kvq_plugin.runtime.sampler import DEFAULT_PERCENT

MODEL = HALF_MODEL | {"intermediate_size": 256, "vocab_size": 1024}
WORKLOAD = (512, 128, 4)  # requests, tokens in, tokens out
ROUNDS = 20
ENGINE = {"kv_cache_memory_bytes": 2**30, "max_num_seqs": 32}
CONTENDERS = {
    f"{percent}%": Contender(OURS | {"KVQ_SAMPLING_PERCENT": str(percent)}, ENGINE, is_shaped=True)
    for percent in (0, DEFAULT_PERCENT, 100 * DEFAULT_PERCENT)
}


def measure(engines: Engines, output: Path) -> None:
    rounds = [[one("serve", *WORKLOAD) for one in engines.values()] for _ in range(1 + ROUNDS)]
    rates = {
        name: {"mean": round(fmean(own), 1), "noise": round(2 * stdev(own) / ROUNDS**0.5, 1)}
        for name, own in zip(engines, zip(*rounds[1:], strict=True), strict=True)
    }
    report = {"gpu": torch.cuda.get_device_name(), "tokens_per_second": rates}
    output.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    with loaded(MODEL, CONTENDERS) as engines:
        measure(engines, Path(sys.argv[1]))
