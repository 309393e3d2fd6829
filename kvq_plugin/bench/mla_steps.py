"""vLLM's decode and prefill rates with and without kvq, for one rank's share of DeepSeek-V3.

The model has the attention of one of eight ranks. A dense MLP stands for that rank's share of the
experts that a token uses, and there are fewer layers, so that both contenders fit on one card.
"""

from collections.abc import Iterator

from kvq_plugin.bench.contenders import DEFAULT, STOCK, Contender, loaded, prefill
from kvq_plugin.bench.models import DEEPSEEK_RANK
from kvq_plugin.bench.results import KVQ, VLLM, Throughput
from kvq_plugin.bench.steps import LONG_BATCH, SHORT_BATCHES, decodes

_ENGINE = {"kv_cache_memory_bytes": 8 * 2**30}
_TARGETS = {LONG_BATCH: 1.15} | dict.fromkeys(SHORT_BATCHES, 0.95)


def measure() -> Iterator[Throughput]:
    contenders = {VLLM: Contender(STOCK, _ENGINE), KVQ: Contender(DEFAULT, _ENGINE, is_shaped=True)}
    with loaded(DEEPSEEK_RANK, contenders) as engines:
        yield from decodes(engines, _TARGETS, ", MLA")
        yield prefill(engines, 2, 0, 8192, ", MLA", required=0.96)
