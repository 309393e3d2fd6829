"""What vLLM would make of its flags. This imports no vLLM."""

import os
from dataclasses import replace

from kvq_plugin.engines.forecast.cards import Card
from kvq_plugin.engines.forecast.flags import Flags
from kvq_plugin.engines.forecast.model import LayerShape, Model
from kvq_plugin.engines.forecast.setup import GIB, Setup
from kvq_plugin.engines.vllm import limits
from kvq_plugin.errors import InputError
from kvq_plugin.formats import kvq4
from kvq_plugin.formats.fp8 import E4M3, E5M2
from kvq_plugin.ops.attention.checks import MAX_HEAD_SIZE
from kvq_plugin.runtime.facts import BIDIRECTIONAL_SPANS, BackendFacts, LayerFacts

# Their image tokens attend to each other in both directions.
_PREFIX_MODELS = ("bagel", "gemma3", "molmo2", "moondream3", "paligemma", "shieldgemma2")
_ACTIVATION_BYTES = 3 * GIB  # with the CUDA context and graphs; vLLM measures its own


class EngineSetup(Setup):
    engine, overrides_flag, memory_flag = "vLLM", "hf-overrides", "kv-cache-memory-bytes"
    cache_dtypes = Setup.cache_dtypes | {"fp8": E4M3.dtype}

    def __init__(self, model: Model, flags: Flags, card: Card, default_cache: str) -> None:
        super().__init__(model, flags, card, default_cache)
        self.tensor_ranks = flags.count("tensor-parallel-size", "tp") or 1
        self.stages = flags.count("pipeline-parallel-size", "pp") or 1
        self.max_model_len = self.context_from(flags, "max-model-len")
        is_large = card.gibibytes >= 70 and card.capability >= 90
        self.max_requests = flags.count("max-num-seqs") or (1024 if is_large else 256)
        self.batch_tokens = flags.count("max-num-batched-tokens") or (8192 if is_large else 2048)
        drafts = flags.mapping("speculative-config", "sc").get("num_speculative_tokens")
        self.decode_tokens = 1 + (drafts if isinstance(drafts, int) else 0)
        self._connector = flags.mapping("kv-transfer-config")
        self.has_peers = not limits.is_private(self._connector)
        self.cache_bytes = flags.count(self.memory_flag)

        self._utilisation = flags.share("gpu-memory-utilization") or 1
        chosen = flags.text("attention-backend") or flags.mapping("attention-config").get("backend")
        self._backend = None if str(chosen).lower() in ("none", "auto") else str(chosen).upper()
        sizes = (("decode-context-parallel-size", "dcp"), ("prefill-context-parallel-size", "pcp"))
        self._splits_context = max(flags.count(*names) or 1 for names in sizes) > 1
        self._microbatches = flags.switch("enable-dbo")
        self._fixes_page_size = flags.count("block-size") is not None
        is_text_only = flags.switch("language-model-only")
        self._has_spans = model.config.get("model_type") in _PREFIX_MODELS and not is_text_only
        if self._splits_context or self._microbatches:
            self.fit_unsupported_reason = (
                limits.CONTEXT_PARALLELISM if self._splits_context else limits.MICROBATCHING
            )

    def facts_of(self, shape: LayerShape) -> LayerFacts:
        name = self._backend or self._default_backend(shape)
        if name == "FLASH_ATTN" and not self._flash_attention_reads_it():
            raise InputError(f"vLLM's FLASH_ATTN cannot read a {self.cache} cache on this card")
        backend = BackendFacts(
            names=(name,),
            scaling_backends=limits.SCALING_BACKENDS,
            reads_per_head_scales=name == "FLASH_ATTN" and self.card.is_hopper,
            reads_latent_scale=name in limits.LATENT_SCALING_BACKENDS,
            splits_context=self._splits_context,
        )
        facts = self.plain_facts(shape, backend)
        unserved = None if shape.is_mla else limits.unserved(name)
        spans = BIDIRECTIONAL_SPANS if self._has_spans else None
        return replace(
            facts,
            layout_unsupported_reason=limits.PEERS_BLOCK_SIZE
            if self.has_peers and self._fixes_page_size
            else limits.permuted_pages(self._connector),
            write_unsupported_reason=facts.write_unsupported_reason or unserved,
            attention_unsupported_reason=self._attention_unsupported_reason(name, shape),
            extra_mask="ALiBi" if shape.has_alibi else spans,
        )

    def usable_bytes(self) -> float:
        return self.card.gibibytes * GIB * self._utilisation - _ACTIVATION_BYTES

    def share_kept(self, sliding_window: int) -> float:
        return min((sliding_window + self.batch_tokens) / self.max_model_len, 1)

    def _flash_attention_reads_it(self) -> bool:
        dtype = self.cache_dtypes.get(self.cache)
        is_e4m3_read = self.card.capability in (90, 100) or self.cache == kvq4.KVQ4.name
        return dtype is None or (dtype != E5M2.dtype and is_e4m3_read)

    def _default_backend(self, shape: LayerShape) -> str:
        capability, is_fp8 = self.card.capability, self.cache in self.cache_dtypes
        if shape.is_mla:
            on_hopper = "FLASHMLA" if is_fp8 else "FLASH_ATTN_MLA"
            return {90: on_hopper, 100: "FLASHINFER_MLA"}.get(capability, "TRITON_MLA")
        if self.cache == kvq4.KVQ4.name:
            return "FLASH_ATTN"
        if self._has_spans:
            return {90: "TRITON_FLASH_ATTN", 100: "TRITON_FLASHINFER"}.get(
                capability, "TRITON_ATTN"
            )
        if capability != 100 and self._flash_attention_reads_it():
            return "FLASH_ATTN"
        return "TRITON_ATTN" if shape.has_sinks and capability != 100 else "FLASHINFER"

    def _attention_unsupported_reason(self, backend: str, shape: LayerShape) -> str | None:
        if backend != "FLASH_ATTN" or not self.card.is_hopper or shape.head_size > MAX_HEAD_SIZE:
            return limits.NEEDS_FA3
        if shape.is_chunked:
            return "chunked attention rearranges each step"
        if os.environ.get("VLLM_BATCH_INVARIANT", "0") != "0":
            return limits.BATCH_INVARIANT
        return limits.MICROBATCHING if self._microbatches else None
