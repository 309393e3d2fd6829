"""Lets vLLM's real MLA layer and backends serve on a CPU. PyTorch computes their CUDA kernels."""

from types import SimpleNamespace

from support import vllm_on_cpu

# isort: split
import torch
from vllm.model_executor.layers.attention import mla_attention
from vllm.platforms import current_platform
from vllm.v1.attention.backends.mla import flashmla, triton_mla
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from support.attention import exact_attention


class _Platform(SimpleNamespace):
    def __getattr__(self, name):
        return getattr(current_platform, name)


def start(model, backend, *, capability=90, **changes):
    platform = type(current_platform)
    configure = platform.check_and_update_config

    def as_for_a_gpu(config):
        """It would turn off chunked prefill and prefix caching."""
        chosen = [(one, dict(vars(one))) for one in (config.cache_config, config.scheduler_config)]
        configure(config)
        for settings, fields in chosen:
            vars(settings).update(fields)

    platform.check_and_update_config = staticmethod(as_for_a_gpu)
    platform.get_attn_backend_cls = lambda *_, **__: AttentionBackendEnum[backend].get_path()
    mla_attention.current_platform = _Platform(is_cpu=bool)
    mla_attention.ops.gather_and_maybe_dequant_cache = _gather
    triton_mla.current_platform = _Platform(
        is_cuda=lambda: True,
        has_device_capability=lambda least: capability >= least,
        get_device_name=str,
        num_compute_units=lambda: 1,
    )
    flashmla.is_flashmla_dense_supported = lambda: (True, None)
    flashmla.num_compute_units = lambda _: 1
    flashmla.get_mla_metadata = lambda *_, **__: (SimpleNamespace(), None)
    flashmla.get_mla_metadata_dense_fp8 = lambda lengths, rows, _: (lengths.clone(), rows)
    flashmla.flash_mla_with_kvcache_fp8 = _flash_mla
    return vllm_on_cpu.start(model, block_size=64, **changes)


def _rows(cache, pages, scale):
    return cache.view(torch.uint8)[pages].view(torch.float8_e4m3fn).flatten(0, 1).float() * scale


def _gather(src_cache, dst, block_table, cu_seq_lens, scale, seq_starts, **_):
    for index, pages in enumerate(block_table):
        start, end = cu_seq_lens[index : index + 2]
        dst[start:end] = _rows(src_cache, pages, scale)[seq_starts[index] :][: end - start]


def _flash_mla(
    q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, num_splits,
    softmax_scale, causal, descale_q, descale_k,
):  # fmt: skip
    assert (q.dtype, causal, num_splits) == (k_cache.dtype, True, q.shape[1] * q.shape[2])
    assert torch.equal(tile_scheduler_metadata, cache_seqlens), "another step's schedule"
    assert cache_seqlens[0] > 0, "FlashMLA would read the entry before the block table"
    outputs, totals = [], []
    for query, pages, length in zip(q.float() * descale_q, block_table, cache_seqlens, strict=True):
        rows = _rows(k_cache, pages, descale_k)[:length]
        outputs.append(exact_attention(query, rows, rows[..., :head_dim_v], softmax_scale))
        is_seen = torch.ones(len(query), length).tril(int(length) - len(query)).bool()
        logits = query.transpose(0, 1) @ rows[:, 0].T * softmax_scale
        totals.append(logits.masked_fill(~is_seen, -torch.inf).logsumexp(-1))
    return torch.stack(outputs).to(torch.float16), torch.stack(totals)
