"""What SGLang 1.0.1 would make of its flags. This imports no SGLang."""

from dataclasses import replace

from kvq_plugin.engines.forecast.cards import Card
from kvq_plugin.engines.forecast.flags import Flags
from kvq_plugin.engines.forecast.model import LayerShape, Model
from kvq_plugin.engines.forecast.setup import GIB, Setup
from kvq_plugin.engines.sglang import limits
from kvq_plugin.engines.sglang.peers import STORES
from kvq_plugin.errors import InputError
from kvq_plugin.formats import kvq4
from kvq_plugin.runtime.facts import LOCAL_CHUNKS, LayerFacts

_STATIC_SHARE = 0.85  # about what SGLang chooses on a large card
_SLIDING_SHARE = 0.8  # its --swa-full-tokens-ratio
_DRAFT_TOKENS = 4


class EngineSetup(Setup):
    engine, overrides_flag, memory_flag = "SGLang", "json-model-override-args", "max-total-tokens"

    def __init__(self, model: Model, flags: Flags, card: Card, default_cache: str) -> None:
        super().__init__(
            model, flags, card, "fp8_e4m3" if default_cache == "fp8" else default_cache
        )
        if self.cache == "fp8":
            raise InputError("SGLang spells that --kv-cache-dtype fp8_e4m3")
        self.tensor_ranks = flags.count("tp-size", "tensor-parallel-size", "tp") or 1
        self.stages = flags.count("pp-size", "pipeline-parallel-size") or 1
        self.max_model_len = self.context_from(flags, "context-length")
        most = limits.MOST_KVQ4_REQUESTS if self.cache == kvq4.KVQ4.name else limits.MOST_REQUESTS
        self.max_requests = flags.count("max-running-requests") or most
        sizes = (flags.count("max-prefill-tokens") or 16384, flags.count("chunked-prefill-size"))
        self.batch_tokens = max(filter(None, sizes))
        algorithm = (flags.text("speculative-algorithm") or "").upper()
        drafts = flags.count("speculative-num-draft-tokens") or _DRAFT_TOKENS
        self.decode_tokens = drafts if algorithm else 1
        stores = [flags.switch(name.replace("_", "-")) for name in STORES]
        self.has_peers = flags.text("disaggregation-mode") not in (None, "null") or any(stores)
        self.most_tokens = flags.count(self.memory_flag)

        self._static_share = flags.share("mem-fraction-static") or _STATIC_SHARE
        self._sliding_share = flags.share("swa-full-tokens-ratio") or _SLIDING_SHARE
        self._has_host_cache = flags.switch("enable-hierarchical-cache")
        self._splits_context = (
            max(flags.count(f"{one}-size") or 1 for one in ("dcp", "attn-cp")) > 1
        )
        self.fit_unsupported_reason = limits.CONTEXT_PARALLELISM if self._splits_context else None
        is_tree = (flags.count("speculative-eagle-topk") or 1) > 1
        both = flags.text("attention-backend") or self._default_backend(is_tree=is_tree)
        phases = (flags.text(f"{one}-attention-backend") or both for one in ("prefill", "decode"))
        self._backends = tuple(sorted(set(phases)))
        causes = {
            limits.NEEDS_FA3: self._backends != ("fa3",),
            limits.NGRAM: algorithm == "NGRAM",
            limits.TREE: is_tree,
            limits.DETERMINISTIC: flags.switch("enable-deterministic-inference"),
            limits.TWO_BATCHES: flags.switch("enable-two-batch-overlap"),
            limits.DATA_PARALLEL: flags.switch("enable-dp-attention"),
            limits.COMPILED: flags.switch("enable-torch-compile"),
            limits.UNIFIED_MEMORY: flags.switch("enable-unified-memory"),
        }
        self._attention_unsupported_reason = next(
            (cause for cause, holds in causes.items() if holds), None
        )

    def facts_of(self, shape: LayerShape) -> LayerFacts:
        backend = limits.backend_facts(
            self._backends, shape.head_size, splits_context=self._splits_context
        )
        leaves_the_gpu = self.has_peers or self._has_host_cache
        return replace(
            self.plain_facts(shape, backend),
            layout_unsupported_reason=limits.KVQ4_STAYS_ON_THE_GPU if leaves_the_gpu else None,
            attention_unsupported_reason=self._attention_unsupported_reason,
            extra_mask=LOCAL_CHUNKS if shape.is_chunked else None,
        )

    def usable_bytes(self) -> float:
        return self.card.gibibytes * GIB * self._static_share

    def share_kept(self, sliding_window: int) -> float:
        is_hybrid = any(layer.sliding_window is None for layer in self.model.layers)
        return self._sliding_share if is_hybrid else 1

    def _default_backend(self, *, is_tree: bool) -> str:
        layers, is_blackwell = self.model.layers, self.card.capability == 100
        if any(layer.is_mla for layer in layers):
            return "fa3" if self.card.is_hopper else "flashinfer" if is_blackwell else "triton"
        if is_blackwell and not is_tree:
            return "trtllm_mha"
        if (self.model.identity.model_type or "").startswith("gemma4"):
            return "triton"
        if self.card.is_hopper and not is_tree:
            return "fa3"
        return "triton" if any(layer.has_sinks for layer in layers) else "flashinfer"
