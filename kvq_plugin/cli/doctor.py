"""`kvq doctor`."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata

import torch
import typer

from kvq_plugin.engines import sglang, vllm
from kvq_plugin.engines.settings import is_disabled
from kvq_plugin.ops import kernels
from kvq_plugin.ops.cache.op import write_kv
from kvq_plugin.version import __version__, installed_version, is_among


@dataclass(frozen=True)
class Finding:
    subject: str
    found: str
    advice: str = ""
    is_fault: bool = False


def doctor() -> None:
    """Say what kvq found on this machine, and what to do about anything missing.

    Exits with 1 if something keeps kvq from serving a GPU or an engine that is here.
    """
    findings = [Finding("kvq", __version__), _torch(), *_cards(), _kernels(), *_engines()]
    for finding in findings:
        typer.echo(f"{finding.subject:<8} {finding.found}")
        if finding.advice:
            typer.echo(f"{'':<8} {'Fix' if finding.is_fault else 'Note'}: {finding.advice}")
    raise typer.Exit(int(any(finding.is_fault for finding in findings)))


def _torch() -> Finding:
    if torch.version.hip:
        return Finding("torch", f"{torch.__version__}, built for ROCm {torch.version.hip}")
    if torch.version.cuda:
        return Finding("torch", f"{torch.__version__}, built for CUDA {torch.version.cuda}")
    advice = "to use a GPU, install a CUDA build of torch; the engines bring their own"
    return Finding("torch", f"{torch.__version__}, built for the CPU", advice)


def _cards() -> Iterator[Finding]:
    if not torch.cuda.is_available():
        advice = "the ops run their PyTorch references; if there is a GPU, check `nvidia-smi`"
        yield Finding("card", "none that torch can use", advice)
        return
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        found = f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"
        yield Finding(f"card {index}", found)


def _kernels() -> Finding:
    has_nvidia_gpu = torch.cuda.is_available() and not torch.version.hip
    if obstacle := kernels.obstacle(torch.device("cuda")) if has_nvidia_gpu else kernels.load():
        return Finding("kernels", "PyTorch references only", obstacle, is_fault=has_nvidia_gpu)
    if not has_nvidia_gpu:
        return Finding("kernels", "loaded, but not run")
    try:
        agrees = torch.equal(_sample_write("cuda"), _sample_write("cpu"))
    except RuntimeError as error:
        advice = f"update the driver, or rebuild for this one: {kernels.REBUILD}"
        return Finding("kernels", f"loaded, but a test write failed: {error}", advice, True)
    if not agrees:
        advice = "set KVQ_DISABLE=1 and report this output"
        return Finding(
            "kernels", "loaded, but a test write differs from the reference", advice, True
        )
    return Finding("kernels", "loaded; a test write equals the reference")


def _sample_write(device: str) -> torch.Tensor:
    rows = torch.linspace(-20, 20, 512).bfloat16().view(2, 2, 2, 64).to(device)
    cache = torch.zeros(2, 4, 2, 64, dtype=torch.uint8, device=device)
    scale = torch.tensor([0.03], device=device)
    write_kv(
        rows[0], rows[1], cache[0], cache[1], torch.tensor([3, 1], device=device), scale, scale
    )
    return cache.cpu()


def _engine(name: str, tested: Sequence[str], group: str, allowlist: str | None) -> Finding:
    version, releases = installed_version(name.lower()), " or ".join(tested)
    if version is None:
        return Finding(name, "not installed", f"to serve, install {name} {releases} beside kvq")
    if fault := _why_not_loaded(f"{name.upper()}_PLUGINS", allowlist, group):
        return Finding(name, f"{version}, but it will not load kvq", fault, is_fault=True)
    if not is_among(version, tested):
        return Finding(name, f"{version}, untested", f"kvq was tested with {releases}")
    return Finding(name, f"{version}; an FP8 --kv-cache-dtype loads kvq")


def _engines() -> Iterator[Finding]:
    allowed = os.environ.get("VLLM_PLUGINS")
    yield _engine("vLLM", vllm.TESTED_VERSIONS, "vllm.general_plugins", allowed)
    allowed = os.environ.get("SGLANG_PLUGINS") or None  # To SGLang, an empty list means all.
    yield _engine("SGLang", sglang.TESTED_VERSIONS, "sglang.srt.plugins", allowed)


def _why_not_loaded(variable: str, allowlist: str | None, group: str) -> str | None:
    try:
        if is_disabled():
            return "unset KVQ_DISABLE"
    except ValueError as error:
        return str(error)
    if allowlist is not None and "kvq" not in map(str.strip, allowlist.split(",")):
        return f"add kvq to {variable}"
    if not metadata.entry_points(group=group, name="kvq"):
        return "install kvq-plugin with pip, so that its entry point exists"
    return None
