"""An RL trainer's way with a real vLLM engine: a dummy start, and then new weights under load."""

import itertools

import safetensors.torch
import torch
from vllm import SamplingParams

from kvq_plugin.runtime.merge import merge_reports
from support.other_weights import fine_tuned_copy, other_keys_copy
from support.sglang_scoring import TOKENS, TOP, Reply, errors_of


class Trainer:
    def __init__(self, engine):
        self.engine, self._names = engine, map(str, itertools.count())

    def status(self):
        return merge_reports(self.engine.collective_rpc("kvq_report")).status

    def push(self, weights):
        self.engine.collective_rpc("reload_weights", kwargs={"weights_path": str(weights)})
        status = self.status()
        return status.refits, status.refit_waiting

    def start_request(self, prompt, tokens):
        """It shares no prefix, since those of other weights would spoil it."""
        name = next(self._names)
        sampling = SamplingParams(
            temperature=0, max_tokens=tokens, logprobs=TOP, detokenize=False, ignore_eos=True
        )
        self.engine.llm_engine.add_request(
            name, {"prompt_token_ids": prompt, "cache_salt": name}, sampling
        )
        return name

    def reply_to(self, name):
        while True:
            for found in self.engine.llm_engine.step():
                if found.request_id == name and found.finished:
                    return found

    def error_over_stock(self, weights, name=None, after=1):
        """Of a request's tokens from `after` on."""
        found = self.reply_to(name or self.start_request(TOKENS[:150], 12))
        (output,) = found.outputs
        rows = output.logprobs[after:]
        top = torch.tensor(
            [[(token, one.logprob) for token, one in row.items()][:TOP] for row in rows]
        )
        tokens = [*found.prompt_token_ids, *output.token_ids]
        served, stock = errors_of(weights, Reply(tokens, top[..., 0].long(), top[..., 1], {}))
        return served / stock


def follow_updates(engine, model, folder, *, updates, most=0.3):
    """Returns the GPU's allocated bytes after each of the small updates."""
    trainer, memory = Trainer(engine), []
    engine.collective_rpc("update_config", args=({"load_config": {"load_format": "auto"}},))
    trainer.reply_to(trainer.start_request(TOKENS[:70], 2))
    assert trainer.status().profile.recipe.name == "neutral"

    # A cached prefix keeps the old tables in force, unless they harm the weights.
    if engine.llm_engine.vllm_config.cache_config.cache_dtype == "fp8":
        assert trainer.push(model) == (0, True)
        assert "A refit is waiting" in trainer.status().warnings[0]
        assert trainer.error_over_stock(model) < 1.3
        engine.reset_prefix_cache()
    else:
        trainer.push(model)
    # With asynchronous scheduling, the refit waits for the engine's next step.
    assert trainer.error_over_stock(model) < most
    status = trainer.status()
    assert (status.refits, status.refit_waiting, status.warnings) == (1, False, [])

    for update in range(updates):
        trainer.start_request(TOKENS[200:], 14)
        engine.llm_engine.step()
        weights = fine_tuned_copy(model, folder / str(update), change=1e-4 * (1 + update))
        assert trainer.push(weights) == (1, False)
        assert trainer.error_over_stock(weights) < most
        memory.append(torch.cuda.memory_allocated())

    # A request in flight starts again, with its tokens so far as the prompt.
    running, other = (
        trainer.start_request(TOKENS[200:], 20),
        other_keys_copy(model, folder / "other", size=300),
    )
    for _ in range(4):
        engine.llm_engine.step()
    trainer.push(other)
    # With every channel biased, one reply gains 2 to 5 times. The old profile would lose.
    assert trainer.error_over_stock(other, running, after=6) < max(most, 1 / 1.5)
    assert (trainer.status().refits, trainer.status().warnings) == (2, [])

    # Some trainers write into the model, and tell the engine nothing.
    tensors = safetensors.torch.load_file(model / "model.safetensors")
    engine.collective_rpc(lambda worker: worker.get_model().load_weights(tensors.items()))
    assert trainer.error_over_stock(model) < most
    assert (trainer.status().refits, trainer.status().warnings) == (3, [])
    return [*memory, torch.cuda.memory_allocated()]
