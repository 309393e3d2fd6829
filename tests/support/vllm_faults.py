"""Faults for the self-test to catch. Each is like a change in vLLM that keeps every signature."""

import functools
import math
from unittest import mock


def plant(fault):
    from kvq_plugin.engines.vllm import kernels, metadata
    from kvq_plugin.runtime.attention.leases import Leases

    describe = metadata.batch_of
    prefill, paged = kernels.flash_attention, kernels.paged_flash_attention
    patch_batch = functools.partial(mock.patch.object, metadata, "batch_of")

    def changed(**changes):
        def batch(*args):
            found = describe(*args)
            vars(found).update({name: change(found) for name, change in changes.items()})
            return found

        return patch_batch(batch)

    def unmasked(version, query, key, value, output, varlen, softmax):
        return prefill(
            version, query, key, value, output, varlen._replace(is_causal=False), softmax
        )

    def in_base_two(*args):
        return paged(*args) / math.log(2)

    return {
        "joined": mock.patch.object(kernels, "paged_flash_attention", in_base_two),
        "pages": changed(block_table=lambda batch: (batch.block_table - 1).clamp_min(0)),
        "lengths": changed(seq_lens=lambda batch: batch.seq_lens - 1),
        "mask": mock.patch.object(kernels, "flash_attention", unmasked),
        "requests": mock.patch.object(Leases, "release"),
        "metadata": patch_batch(return_value=None),
    }[fault]
