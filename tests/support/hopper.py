"""Tells vLLM that it has a Hopper, so that its own code chooses FlashAttention's version."""

import sys
from types import SimpleNamespace

from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends import fa_utils, flash_attn


def simulate():
    fa_utils.current_platform = SimpleNamespace(
        is_cuda=bool,
        is_xpu=bool,
        is_rocm=bool,
        get_device_capability=lambda: DeviceCapability(9, 0),
        is_device_capability_family=lambda family: family == 90,
    )
    # The real module needs the CUDA extensions.
    sys.modules["vllm.vllm_flash_attn.flash_attn_interface"] = SimpleNamespace(
        is_fa_version_supported=lambda _: True, fa_version_unsupported_reason=str
    )
    flash_attn.get_scheduler_metadata = lambda **_: None
