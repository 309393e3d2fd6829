"""Trains a small model of DeepSeek-V3's architecture on Python's own source, a byte a token.

Random weights attend too evenly to show what a cache's rounding costs.
"""

import os
import sysconfig
from pathlib import Path

import torch
import transformers

from support.architectures import DENSE_DEEPSEEK
from support.models import editing, save_model

SHAPES = {
    "num_hidden_layers": 4,
    "hidden_size": 512,  # the least that SGLang's MTP takes
    "intermediate_size": 768,
    "max_position_embeddings": 4096,
}
_HELD_OUT_BYTES = 2**16


def texts(folder):
    """The tokens to train on, and some that are held out."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    source = b"".join(path.read_bytes() for path in files).decode("ascii", "ignore")
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(source).input_ids
    return torch.tensor(tokens[:-_HELD_OUT_BYTES]), tokens[-_HELD_OUT_BYTES:]


def train(folder, *, steps, batch, length, device, **overrides):
    fields = DENSE_DEEPSEEK | SHAPES | overrides
    fields["first_k_dense_replace"] = fields["num_hidden_layers"]
    save_model(folder, "deepseek_v3", **fields)
    network = transformers.AutoModelForCausalLM.from_pretrained(folder).to(device).train()
    tokens = texts(folder)[0].to(device)
    optimizer = torch.optim.AdamW(network.parameters(), 2e-3, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, steps, cycle_momentum=False)
    for _ in range(steps):
        starts = torch.randint(len(tokens) - length, (batch, 1), device=device)
        inputs = tokens[starts + torch.arange(length, device=device)]
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = network(inputs, labels=inputs, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    network.bfloat16().save_pretrained(folder)
    return loss.item()


def on_gpu(folder):
    """KVQ_TEST_MLA_MODEL names one that was trained before."""
    if trained := os.environ.get("KVQ_TEST_MLA_MODEL"):
        return Path(trained)
    print("Loss:", train(folder, steps=1500, batch=4, length=4096, device="cuda"))
    return folder


def add_mtp_layer(folder):
    """An untrained one, so nearly all of its drafts are rejected."""
    with editing(folder) as (weights, config):
        layers, hidden = config["num_hidden_layers"], config["hidden_size"]
        own = {
            name.removeprefix("model.layers.0."): weight
            for name, weight in weights.items()
            if name.startswith("model.layers.0.")
        }
        norms = ("enorm.weight", "hnorm.weight", "shared_head.norm.weight")
        own |= dict.fromkeys(norms, weights["model.norm.weight"])
        own["embed_tokens.weight"] = weights["model.embed_tokens.weight"]
        own["shared_head.head.weight"] = weights["lm_head.weight"]
        own["eh_proj.weight"] = torch.eye(hidden, 2 * hidden).to(weights["lm_head.weight"])
        weights |= {f"model.layers.{layers}.{name}": one.clone() for name, one in own.items()}
        config |= {"num_nextn_predict_layers": 1, "first_k_dense_replace": layers + 1}
    return folder
