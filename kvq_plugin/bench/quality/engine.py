"""Measures one cache in a vLLM engine, which takes over this process."""

import math
import os
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from kvq_plugin.bench.quality.caches import SETUPS, Cache
from kvq_plugin.bench.quality.prompts import Passage, Prompts
from kvq_plugin.bench.quality.runs import Measured, TopTokens
from kvq_plugin.bench.quality.serving import confirm_serving
from kvq_plugin.errors import InputError
from kvq_plugin.evaluate.compare.recording import TOP_TOKENS

BATCH = 16  # few enough that each request gets one of kvq's recent windows
_OWN_TOKENS = 256  # A window holds only tokens that its request computed.
_LEAST_LOG_PROB = -100.0  # JSON has no infinity.


class FlagError(InputError):
    """Every cache would fail with it, so it ends the command."""


def measure(
    model: str, cache: Cache, longest: int, flags: Sequence[str], prompts: Sequence[Prompts]
) -> list[Measured]:
    llm = _start(model, cache, longest, flags)
    confirm_serving(llm, cache, model)  # before minutes go into the wrong cache
    return [_measure(llm, model, cache, one) for one in prompts]


def _measure(llm: Any, model: str, cache: Cache, prompts: Prompts) -> Measured:
    top_tokens = [
        [_top_tokens(position) for position in reply.logprobs[1:]]
        for text in prompts.texts
        for reply in _replies(llm, text, is_forced=True)
    ]
    answers = [
        "".join(filter(str.isdigit, llm.get_tokenizer().decode(list(reply.token_ids))))
        for reply in _replies(llm, prompts.recall, is_forced=False)
    ]
    served_by, warnings = confirm_serving(llm, cache, model)
    if sum(one.value for one in llm.get_metrics() if one.name == "vllm:num_preemptions"):
        raise RuntimeError("requests were preempted, so not all was decoded; enlarge the cache")
    return Measured(
        served_by=served_by,
        warnings=warnings,
        capacity=llm.llm_engine.vllm_config.cache_config.kv_cache_size_tokens,
        top_tokens=top_tokens,
        answers=answers,
    )


def _start(model: str, cache: Cache, longest: int, flags: Sequence[str]) -> Any:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def refuse(message: str) -> NoReturn:
        raise FlagError(f"vLLM refuses the engine flags: {message}")

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.error = refuse
    arguments = parser.parse_args(list(flags))
    vars(arguments).update(
        model=model,
        dtype=SETUPS[cache].model_dtype,
        kv_cache_dtype=SETUPS[cache].cache_dtype,
        max_model_len=longest,
        enable_trace_replay=True,
        disable_log_stats=False,
    )
    return LLM.from_engine_args(EngineArgs.from_cli_args(arguments))


def _replies(llm: Any, passage: Passage, *, is_forced: bool) -> Iterator[Any]:
    """One for each span: its own tokens if forced, and else as many greedy ones."""
    from vllm import SamplingParams

    tokens, spans = passage

    def generate(batch: Sequence[range]) -> Iterator[Any]:
        wanted = [tokens[span.start : span.stop] for span in batch]
        sampling = [
            SamplingParams(
                temperature=0,
                max_tokens=len(one),
                ignore_eos=True,
                detokenize=False,
                logprobs=TOP_TOKENS if is_forced else None,
                trace_decode_token_ids=one if is_forced else None,
            )
            for one in wanted
        ]
        requests = [{"prompt_token_ids": tokens[: span.start]} for span in batch]
        replies = llm.generate(requests, sampling, use_tqdm=False)
        for one, reply in zip(wanted, replies, strict=True):
            if is_forced and list(reply.outputs[0].token_ids) != one:
                raise RuntimeError("the engine did not decode the tokens that it was given")
            yield reply.outputs[0]

    # Fills the prefix cache, so that the long context is prefilled only once.
    shared = max(spans[0].start - _OWN_TOKENS, 1)
    next(generate([range(shared, shared + 1)]))
    for first in range(0, len(spans), BATCH):
        yield from generate(spans[first : first + BATCH])


def _top_tokens(position: dict[int, Any]) -> TopTokens:
    """vLLM lists the forced token too, however unlikely it is."""
    if any(math.isnan(one.logprob) for one in position.values()):
        raise RuntimeError("the model's log-probabilities are NaN")
    listed = sorted(position.items(), key=lambda item: -item[1].logprob)[:TOP_TOKENS]
    return [(token, round(max(one.logprob, _LEAST_LOG_PROB), 7)) for token, one in listed]
