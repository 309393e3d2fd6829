"""KV transfer and offloading, where another engine may read this one's bytes."""

import os
import subprocess
import sys

import pytest

from support.vllm_cpu import add_layer, make_config, snapshot, started

# isort: split
from vllm.config import KVTransferConfig

from support.models import make_profile, make_shaped_profile

OTHER = "0123456789abcdef"
NIXL = {"kv_connector": "NixlConnector"}
OFFLOADING = {"kv_connector": "OffloadingConnector"}


def start(model, connector=NIXL, cache_dtype="fp8"):
    config = make_config(cache_dtype, model)
    config.kv_transfer_config = KVTransferConfig(kv_role="kv_both", **connector)
    add_layer(config, "FLASHINFER")
    return snapshot(started(config)).status


def both(*connectors):
    return {
        "kv_connector": "MultiConnector",
        "kv_connector_extra_config": {"connectors": connectors},
    }


@pytest.mark.parametrize("named", ["", OTHER])
def test_shaped_keys_need_the_operators_word(model, use_profile, monkeypatch, named):
    use_profile(make_shaped_profile())
    monkeypatch.setenv("KVQ_PEERS_PROFILE", named)
    with pytest.raises(ValueError, match=r"set KVQ_PEERS_PROFILE=\w{16} on each") as refusal:
        start(model)
    monkeypatch.setenv("KVQ_PEERS_PROFILE", str(refusal.value).split("=")[1][:16])
    assert start(model).warnings == []


def test_a_peer_without_the_named_profile_is_refused(model, use_profile, monkeypatch):
    monkeypatch.setenv("KVQ_PEERS_PROFILE", OTHER)
    with pytest.raises(ValueError, match="this engine uses none"):
        start(model)
    use_profile(make_profile())
    with pytest.raises(ValueError, match=f"names profile {OTHER}"):
        start(model)
    with pytest.raises(ValueError, match="this engine uses none"):
        start(model, cache_dtype="bfloat16")


@pytest.mark.newest
def test_so_is_one_whose_kvq_is_turned_off():
    script = (
        "from support.vllm_cpu import Worker, make_config; import vllm.config as c\n"
        "config = make_config(); Worker(config); print('alone')\n"
        "config.kv_transfer_config = c.KVTransferConfig('NixlConnector', kv_role='kv_both')\n"
        "Worker(config)"
    )
    variables = {"KVQ_DISABLE": "1", "KVQ_PEERS_PROFILE": OTHER, "PYTHONPATH": ":".join(sys.path)}
    command = [sys.executable, "-c", script]
    run = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert "alone" in run.stdout
    assert "cannot read under KVQ_DISABLE" in run.stderr


def test_scales_alone_only_warn(model, use_profile):
    use_profile(make_profile())
    assert "give every peer this profile" in start(model).warnings[0]


@pytest.mark.parametrize("connector", [OFFLOADING, both(OFFLOADING)])
def test_offloading_to_its_own_memory_has_no_peers(model, use_profile, connector):
    use_profile(make_shaped_profile())
    assert start(model, connector).warnings == []


@pytest.mark.parametrize(
    "connector",
    [
        both(OFFLOADING, NIXL),
        OFFLOADING | {"kv_connector_extra_config": {"secondary_tiers": [{"type": "fs"}]}},
        OFFLOADING | {"kv_connector_extra_config": {"spec_name": "SharedStorageOffloadingSpec"}},
    ],
)
def test_offloading_to_a_store_has_peers(model, use_profile, connector):
    use_profile(make_shaped_profile())
    with pytest.raises(ValueError, match="KVQ_PEERS_PROFILE"):
        start(model, connector)
