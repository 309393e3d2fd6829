"""The vLLM adapter. vLLM calls `register` in each of its processes."""

from kvq_plugin.engines.settings import is_disabled

TESTED_VERSIONS = ("0.26", "0.35")
REPORT_METHOD = "kvq_report"  # what the server calls on each worker

# Named by path, so that vLLM imports only the backends that it considers.
BACKENDS = {
    "FLASH_ATTN": f"{__name__}.flash_attn.KvqFlashAttentionBackend",
    "TRITON_ATTN": f"{__name__}.triton_attn.KvqTritonAttentionBackend",
    "FLASHINFER": f"{__name__}.flashinfer.KvqFlashInferBackend",
}


def register() -> None:
    if is_disabled():
        return
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    from kvq_plugin.engines.vllm import worker

    for name, path in BACKENDS.items():
        # Another plugin's backend stays; the start-up line then names it.
        if not AttentionBackendEnum[name].is_overridden():
            register_backend(AttentionBackendEnum[name], path)
    worker.install_hooks()
