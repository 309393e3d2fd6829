"""Servers whose ranks share one card, and pairs of servers that pass a cache between them."""

import contextlib

import torch
import transformers

from kvq_plugin.profile.digest import digest
from kvq_plugin.profile.load import load_profile
from support.commands import succeed
from support.models import save_model_with_key_offsets
from support.scoring import BASE_MODEL, TEXT, tokens_of
from support.servers import running

# Each rank is a node of its own, so NCCL joins them by sockets. That is too slow to time.
_NCCL = {
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
}


@contextlib.contextmanager
def on_two_nodes(command, folder, environment, *, second=()):
    """The first node's server, which may not be ready yet. `second` has the other's own flags."""
    with contextlib.ExitStack() as stack:
        first, _ = (
            stack.enter_context(
                running(
                    [*command, "--nnodes=2", f"--node-rank={rank}", *(second if rank else ())],
                    folder / f"node{rank}.log",
                    environment | _NCCL | {"NCCL_HOSTID": f"node{rank}"},
                )
            )
            for rank in range(2)
        )
        yield first


def shared_profile(model, folder, cache):
    """The environment of each peer."""
    succeed("calibrate", model, "--recipe=precise", f"--cache={cache}", "-o", folder / "profile")
    return {
        "KVQ_PROFILE": str(folder / "profile"),
        "KVQ_PEERS_PROFILE": digest(load_profile(folder / "profile")),
        "UCX_NET_DEVICES": "lo",
    }


def model_for(parallelism, folder):
    """With its prompts. SmolLM2's three KV heads do not divide between two ranks."""
    if parallelism == "pipeline":
        tokens = tokens_of(BASE_MODEL, TEXT, 8128)
        return _untied(BASE_MODEL, folder / "model"), [
            tokens[:end] for end in range(254, 8129, 254)
        ]
    model = save_model_with_key_offsets(folder / "model", eos_token_id=0)
    tokens = tokens_of(model, TEXT, 960)
    return model, [tokens[:end] for end in range(30, 961, 30)]


def _untied(model, folder):
    """SGLang's Llama cannot share its embeddings between two pipeline stages."""
    network = transformers.AutoModelForCausalLM.from_pretrained(model, use_kernels=False)
    network.config.tie_word_embeddings = False
    network.lm_head.weight = torch.nn.Parameter(network.lm_head.weight.clone())
    network.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return folder
