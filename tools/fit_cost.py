"""What `--profile auto` adds to vLLM's start, on random weights of Llama-8B's shapes.

    python tools/fit_cost.py TOKENIZER OUTPUT.json

The engine is eager, because the time to compile varies by more than a second start adds.
"""

import json
import re
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

from kvq_plugin.bench.server import running
from kvq_plugin.bench.serving import LLAMA_8B

ROUNDS = 2
FLAGS = ["--enforce-eager", "--gpu-memory-utilization=0.3", f"--kv-cache-memory-bytes={2**32}"]


def save_model(folder: Path, tokenizer: str) -> None:
    config = transformers.AutoConfig.for_model(**LLAMA_8B)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="5GB")
    transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)


def start(scratch: Path, profile: str) -> tuple[float, str]:
    """The seconds until the server is ready, and its log."""
    command = [sys.executable, "-m", "kvq_plugin", "serve", scratch / "model", *FLAGS]
    environment = {"KVQ_PROFILE": profile, "KVQ_PROFILE_DIR": str(scratch / "store")}
    began = time.monotonic()
    with running(command, scratch / "log", environment) as server:
        server.wait_until_ready()
        seconds = round(time.monotonic() - began, 1)
    log = server.log.read_text()
    print(f"{profile or 'no profile'}: {seconds} s", *re.findall("kvq [fr].*", log), sep="\n  ")
    return seconds, log


def main(tokenizer: str, output: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        save_model(scratch / "model", tokenizer)
        torch.cuda.empty_cache()
        _, log = start(scratch, "auto")
        ((seconds, gigabytes),) = re.findall(r"fitted the profile in (\S+) s and (\S+) GB", log)
        rounds = [[start(scratch, profile)[0] for profile in ("", "auto")] for _ in range(ROUNDS)]
    plain, stored = zip(*rounds, strict=True)
    report = {
        "gpu": torch.cuda.get_device_name(),
        "fit_seconds": float(seconds),
        "fit_gigabytes": float(gigabytes),
        "start_seconds": {"no profile": plain, "a stored profile": stored},
    }
    output.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
