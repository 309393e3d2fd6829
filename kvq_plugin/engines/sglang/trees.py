"""Follows speculation whose drafts form a tree: its mask, and the path that is accepted."""

from typing import Any

import torch
from sglang.srt.speculative.eagle_utils import TreeMaskMode, default_tree_mask_mode
from torch import Tensor

from kvq_plugin.runtime.attention.memory import AttentionMemory
from kvq_plugin.runtime.facts import WorkerFacts


class DraftTrees:
    def __init__(self, runner: Any, worker: WorkerFacts, memory: AttentionMemory) -> None:
        self._runner, self._memory = runner, memory
        # For each token of a step, as the decode op takes it. Captured graphs hold the address.
        tokens = worker.max_requests * worker.decode_tokens
        self.ancestors = torch.ones(tokens, dtype=torch.int32, device=runner.device)
        self._verified: tuple[Tensor, int] | None = None  # the contexts, and the drafts of each

    def begin(self, step: Any) -> None:
        if self._verified:  # SGLang has moved its cache's tokens without a word.
            self._memory.clear_windows()
        self._verified = None
        if not step.forward_mode.is_target_verify():
            return
        contexts, drafts = step.seq_lens.clone(), step.spec_info.draft_token_num
        nodes = torch.arange(drafts, device=contexts.device)
        # Each of a request's tokens has a row, which may begin with the request's context.
        widths = contexts * self._lists_context() + drafts
        row_ends = widths[:, None].expand(-1, drafts).flatten().cumsum(0)
        is_seen = step.spec_info.custom_mask[row_ends[:, None] + (nodes - drafts)]
        self.ancestors[: len(is_seen)] = (is_seen.long() << nodes).sum(1)
        self._verified = contexts, drafts

    def keep(self, accept_index: Tensor) -> None:
        """`accept_index` is [requests, depth], of the step's tokens, and -1 after a path's end."""
        if self._verified:
            (contexts, drafts), self._verified = self._verified, None
            self._memory.keep_drafts(contexts, accept_index % drafts, drafts)

    def _lists_context(self) -> bool:
        own = (
            None
            if self._runner.spec_algorithm.is_ngram()
            else self._runner.attn_backend.verify_mask
        )
        return bool((own.mode if own else default_tree_mask_mode()) == TreeMaskMode.FULL_MASK)
