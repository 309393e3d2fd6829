"""Lets vLLM's real engine, worker and model runner serve with FLASH_ATTN on a plain CPU.

Import this before vLLM, in a process of its own: vLLM's CPU worker changes torch. Triton interprets
the runner's kernels, and PyTorch computes what FlashAttention would.
"""

import os

os.environ |= {
    "CUDA_VISIBLE_DEVICES": "",  # vLLM then accepts a Triton with no driver.
    "TRITON_INTERPRET": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_TARGET_DEVICE": "cpu",
}

import torch
import vllm.v1.worker.cpu.shm  # noqa: F401
from vllm import LLM, SamplingParams
from vllm.platforms import current_platform
from vllm.v1.attention.backends import flash_attn
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from kvq_plugin.runtime.merge import merge_reports
from support import hopper
from support.serving import plain_flash_attention
from support.sglang_scoring import TOKENS, TOP, Reply, errors_of

ENGINE = {
    "dtype": "float16",
    "kv_cache_dtype": "fp8",
    "enforce_eager": True,
    "kv_cache_memory_bytes": 2**25,
    "block_size": 32,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 256,
    "compilation_config": {"custom_ops": ["none"]},
}


def start(model, **changes):
    return LLM(str(model), **ENGINE | changes)


def status_of(engine):
    return merge_reports(engine.collective_rpc("kvq_report")).status


def error_over_stock(engine, model):
    """Of tokens decoded after a chunked prefill, against `model` in transformers."""
    sampling = SamplingParams(temperature=0, max_tokens=12, logprobs=TOP, detokenize=False)
    prompts = [TOKENS[:150], TOKENS[150:]]
    replies = []
    for prompt, found in zip(prompts, engine.generate(prompts, sampling), strict=True):
        (output,) = found.outputs
        top = torch.tensor(
            [[(token, one.logprob) for token, one in row.items()] for row in output.logprobs[1:]]
        )
        replies.append(Reply([*prompt, *output.token_ids], top[..., 0].long(), top[..., 1], {}))
    served, stock = errors_of(model, *replies)
    return served / stock


hopper.simulate()
flash_attn.flash_attn_varlen_func = plain_flash_attention
type(current_platform).get_attn_backend_cls = classmethod(
    lambda *_, **__: AttentionBackendEnum.FLASH_ATTN.get_path()
)
torch.ops._C.init_cpu_memory_env = lambda _: None
