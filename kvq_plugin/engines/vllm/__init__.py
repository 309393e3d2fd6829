"""The vLLM adapter. vLLM calls `register` in each of its processes."""

from kvq_plugin.engines.settings import is_disabled, peers_profile

TESTED_VERSIONS = ("0.35", "0.36")
REPORT_METHOD = "kvq_report"  # what the server calls on each worker
# What the engine's core calls on each.
NEED_METHOD, PROBE_METHOD, REFIT_METHOD = "kvq_refit_need", "kvq_probe", "kvq_refit"
LIMIT_METHOD = "kvq_most_requests"

# Named by path, so that vLLM imports only the backends that it considers.
BACKENDS = {
    "FLASH_ATTN": f"{__name__}.flash_attn.KvqFlashAttentionBackend",
    "TRITON_ATTN": f"{__name__}.triton_attn.KvqTritonAttentionBackend",
    "FLASHINFER": f"{__name__}.flashinfer.KvqFlashInferBackend",
}
# A model chooses these, for its images or for V heads of another size than K's.
MODEL_BACKENDS = {
    "FLASH_ATTN_DIFFKV": f"{__name__}.diffkv.KvqFlashAttentionDiffKVBackend",
    "TRITON_ATTN_DIFFKV": f"{__name__}.diffkv.KvqTritonAttentionDiffKVBackend",
    "TRITON_FLASH_ATTN": f"{__name__}.triton_flash_attn.KvqTritonFlashAttentionBackend",
    "TRITON_FLASHINFER": f"{__name__}.triton_flashinfer.KvqTritonFlashInferBackend",
}
LATENT_BACKENDS = {
    "FLASHMLA": f"{__name__}.flashmla.KvqFlashMLABackend",
    "TRITON_MLA": f"{__name__}.triton_mla.KvqTritonMLABackend",
}


def register() -> None:
    if is_disabled():
        if peers_profile():
            from kvq_plugin.engines.vllm.peers import refuse_peers

            refuse_peers()
        return
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    from kvq_plugin.engines.vllm import admission, engine_core, formats, worker

    for name, path in (BACKENDS | MODEL_BACKENDS | LATENT_BACKENDS).items():
        backend = AttentionBackendEnum.__members__.get(name)
        # Another plugin's backend stays; the start-up line then names it.
        if backend is not None and not backend.is_overridden():
            register_backend(backend, path)
    formats.register()
    worker.install_hooks()
    engine_core.install_hooks()
    admission.install_hooks()
