"""Adds stock vLLM's caches to `vllm_on_cpu`: PyTorch does what two more CUDA kernels would."""

import torch

from support import vllm_on_cpu
from support.serving import plain_flash_attention

FP8 = torch.float8_e4m3fn


def write(key, value, key_cache, value_cache, slots, cache_dtype, k_scale, v_scale):
    tokens = (slots >= 0).nonzero()[:, 0]
    pages, offsets = slots[tokens] // key_cache.shape[1], slots[tokens] % key_cache.shape[1]
    for rows, cache, scale in ((key, key_cache, k_scale), (value, value_cache, v_scale)):
        if cache_dtype == "fp8":
            rows = (rows.float() / scale).clamp(-448, 448).to(FP8).view(torch.uint8)
        cache.view(rows.dtype)[pages, offsets] = rows[tokens]


def attend(q, k, v, **options):
    if (table := options.get("block_table")) is not None and k.element_size() == 2:
        lengths = options["seqused_k"]
        pages = list(zip(table, lengths, strict=True))
        k, v = (torch.cat([x[row].flatten(0, 1)[:end] for row, end in pages]) for x in (k, v))
        starts = torch.cat([lengths[:1] * 0, lengths.cumsum(0)])
        options |= {"block_table": None, "cu_seqlens_k": starts}
    return plain_flash_attention(q, k, v, **options)


vllm_on_cpu.flash_attn.reshape_and_cache_flash = write
vllm_on_cpu.flash_attn.flash_attn_varlen_func = attend
