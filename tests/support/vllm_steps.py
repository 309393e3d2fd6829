"""Sizes a real vLLM layer's cache on the CPU, and runs one request's steps through the layer."""

from types import SimpleNamespace

import torch

from support.attention import exact_attention
from support.vllm_cpu import HEAD_SIZE, HEADS, KV_HEADS, started

# isort: split
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.v1 import kv_cache_interface
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata


def sized(config, available):
    worker = started(config)
    worker.available_bytes = available
    left = worker.determine_available_memory()
    worker.initialize_from_config(SimpleNamespace(kv_cache_tensors=[SimpleNamespace(size=left)]))
    return worker, left


def spec_of(config, layer):
    return layer.get_attn_backend().customize_spec(layer.get_kv_cache_config(config).spec)


def allocate(config, layer, layout):
    spec, layout = spec_of(config, layer), kv_cache_interface.KVCacheLayout[layout]
    page = spec.page_size_bytes
    tensor = kv_cache_interface.KVCacheTensor(
        size=3 * page, layers=[layer.layer_name], layer_stride=3 * page, block_stride=page
    )
    memory = torch.full((3 * page,), -1, dtype=torch.int8)
    (layer.kv_cache,) = kv_cache_interface.create_kv_cache_views(memory, spec, 3, layout, tensor)


def random_qkv():
    rows = torch.randn(20, HEADS + 2 * KV_HEADS, HEAD_SIZE).half()
    return rows.split([HEADS, KV_HEADS, KV_HEADS], 1)


def builder_of(config, layer):
    spec = layer.get_kv_cache_config(config).spec
    with set_current_vllm_config(config):
        builder = layer.get_attn_backend().get_builder_cls()
        return builder(spec, [layer.layer_name], config, torch.device("cpu"))


def step_between(start, end):
    starts = torch.tensor([0, end - start]).int()
    lengths = torch.tensor([end]).int()
    return CommonAttentionMetadata(
        query_start_loc=starts, query_start_loc_cpu=starts, seq_lens=lengths,
        seq_lens_cpu_upper_bound=lengths, num_reqs=1, num_actual_tokens=end - start,
        max_query_len=end - start, max_seq_len=end,
        block_table_tensor=torch.tensor([[0, 1]]).int(), slot_mapping=torch.arange(start, end),
    )  # fmt: skip


def stepper(config, worker, layer, qkv=None, **mask):
    """`step(start, end)` gives the layer's output for those positions, and the exact one."""
    spec, name = layer.get_kv_cache_config(config).spec, layer.layer_name
    builder = builder_of(config, layer)
    has_graphs = builder.get_cudagraph_support(config, spec) == AttentionCGSupport.UNIFORM_BATCH
    assert has_graphs != ("local_chunk" in mask)
    query, key, value = qkv or random_qkv()

    def step(start, end, **changes):
        worker.model_runner.prepare_attn(SimpleNamespace(req_ids=["a"]))
        common = step_between(start, end).replace(**changes)
        metadata = {name: builder.build(0, common)}
        with set_forward_context(metadata, config, slot_mapping={name: common.slot_mapping}):
            found = layer(*(x[start:end].flatten(1) for x in (query, key, value)))
        exact = exact_attention(query[start:end], key[:end], value[:end], **mask)
        return found.view(exact.shape), exact

    return step
