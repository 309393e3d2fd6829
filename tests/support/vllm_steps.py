"""Sizes a real vLLM layer's cache on the CPU, and runs one request's steps through the layer."""

from types import SimpleNamespace

import torch

from support.attention import exact_attention
from support.vllm_cpu import HEAD_SIZE, HEADS, KV_HEADS, started

# isort: split
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata


def sized(config, available):
    worker = started(config)
    worker.available_bytes = available
    left = worker.determine_available_memory()
    worker.initialize_from_config(SimpleNamespace(kv_cache_tensors=[SimpleNamespace(size=left)]))
    return worker, left


def stepper(config, worker, layer):
    """`step(start, end)` gives the layer's output for those positions, and the exact one."""
    spec, name = layer.get_kv_cache_config(config).spec, layer.layer_name
    with set_current_vllm_config(config):
        builder = layer.get_attn_backend().get_builder_cls()(
            spec, [name], config, torch.device("cpu")
        )
    assert builder.get_cudagraph_support(config, spec) == AttentionCGSupport.UNIFORM_BATCH
    rows = torch.randn(20, HEADS + 2 * KV_HEADS, HEAD_SIZE).half()
    query, key, value = rows.split([HEADS, KV_HEADS, KV_HEADS], 1)

    def step(start, end):
        worker.model_runner.prepare_attn(SimpleNamespace(req_ids=["a"]))
        starts, slots = torch.tensor([0, end - start]).int(), torch.arange(start, end)
        common = CommonAttentionMetadata(
            query_start_loc=starts, query_start_loc_cpu=starts, seq_lens=torch.tensor([end]).int(),
            num_reqs=1, num_actual_tokens=end - start, max_query_len=end - start, max_seq_len=end,
            block_table_tensor=torch.tensor([[0, 1]]).int(), slot_mapping=slots,
        )  # fmt: skip
        metadata = {name: builder.build(0, common)}
        with set_forward_context(metadata, config, slot_mapping={name: slots}):
            found = layer(*(x[start:end].flatten(1) for x in (query, key, value)))
        exact = exact_attention(query[start:end], key[:end], value[:end])
        return found.view(-1, HEADS, HEAD_SIZE), exact

    return step
