"""`kvq verify`."""

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvq_plugin.cli import options
from kvq_plugin.cli.output import print_table, progress_bar, warn
from kvq_plugin.cli.overwrite import require_replaceable
from kvq_plugin.errors import InputError, about_file, cause_of, one_line
from kvq_plugin.files import write_atomically
from kvq_plugin.ops.attention import window
from kvq_plugin.version import installed_version

if TYPE_CHECKING:
    from kvq_plugin.profile.profile import Profile
    from kvq_plugin.sources.protocol import Source


def verify(
    model: options.Model,
    profile: Annotated[
        str | None,
        typer.Option(
            help="A profile to measure, or none. By default KVQ_PROFILE, or else auto, which "
            "fits the engines' default profile in memory."
        ),
    ] = None,
    text: options.Text = None,
    length: Annotated[int, typer.Option(min=2, help="Tokens in a sequence.")] = 512,
    tokens: Annotated[int, typer.Option(min=128, help="Stop after about this many.")] = 4096,
    fp8_query: Annotated[
        bool, typer.Option(help="Stock attention rounds Q to FP8, as FlashAttention-3 does.")
    ] = True,
    as_json: options.Json = False,
    report: Annotated[Path | None, typer.Option(help="Write an HTML page with plots.")] = None,
    device: options.Device = "auto",
    trust_remote_code: options.TrustRemoteCode = False,
    dtype: options.Dtype = "auto",
    attention: Annotated[
        options.Attention, typer.Option(case_sensitive=False, help="Whose attention will serve.")
    ] = options.Attention.KVQ,
    recent_tokens: Annotated[
        int,
        typer.Option(
            min=0, max=window.MAX_TOKENS, envvar="KVQ_RECENT_TOKENS", help="The recent window."
        ),
    ] = window.DEFAULT_TOKENS,
    recall: Annotated[bool, typer.Option(help="Also test copying codes from far back.")] = True,
    cache: Annotated[
        options.Cache | None,
        typer.Option(
            case_sensitive=False, help="The format to measure. By default, the profile's, or fp8."
        ),
    ] = None,
    max_kl: Annotated[
        float | None,
        typer.Option(help="Exit with 1 if the KL of the setup that would serve is higher."),
    ] = None,
    draft_tokens: Annotated[
        int, typer.Option(min=0, help="Tokens that the server drafts in a step, if it speculates.")
    ] = 0,
) -> None:
    """Measure what FP8 costs a model: as the engines ship it, and with kvq and its profile.

    Exits with 1 if the profile is worse than stock FP8 or than no profile, or above --max-kl.
    """
    from kvq_plugin.engines.settings import attention_mode
    from kvq_plugin.profile.load import load_profile
    from kvq_plugin.profile.locate import locate
    from kvq_plugin.sources import text as texts

    named = (profile or os.environ.get("KVQ_PROFILE", "")).strip()
    is_default, is_none = named.lower() in ("", "auto"), named.lower() == "none"
    if attention == options.Attention.STOCK and is_none:
        raise InputError("--attention stock leaves nothing to compare; give a --profile")
    if max_kl is not None and not 0 <= max_kl < math.inf:
        raise InputError(f"--max-kl must be a number of nats, 0 or more, not {max_kl}")
    mode = attention_mode()
    path = None if is_default or is_none else locate(Path(named), model)
    scales = load_profile(path) if path else None
    wanted = cache if is_default else scales and scales.recipe.cache
    fitted = options.Cache(wanted or options.Cache.FP8)
    if cache and cache != fitted:
        flag = f"--cache {cache.value}"
        raise InputError(f"{flag} needs a --profile made with `kvq calibrate {flag}`")
    if fitted != options.Cache.FP8 and attention == options.Attention.STOCK:
        raise InputError(f"only kvq's attention reads {fitted.value}; leave out --attention")
    text = text or texts.VERIFICATION_TEXT
    texts.check(text)
    if report:
        require_replaceable(report, path, text)
        if not installed_version("matplotlib"):
            raise InputError("--report needs matplotlib; install it with `pip install matplotlib`")

    from kvq_plugin.evaluate import report as reporting
    from kvq_plugin.evaluate import verdict
    from kvq_plugin.evaluate.verify import select_sequences
    from kvq_plugin.evaluate.verify import verify as measure
    from kvq_plugin.sources.huggingface.model import load_model

    loaded = load_model(model, device=device, dtype=dtype, trust_remote_code=trust_remote_code)
    for omission in texts.omissions(text, loaded.tokenizer):
        warn(f"{text}: {omission}")
    fit_failure = None
    if is_default:
        select_sequences(loaded, text, length, tokens)  # Bad input should not cost a fit.
        try:
            scales = _fit_default(loaded, fitted, length)
        except Exception as error:  # An engine serves FP8 without a profile, whatever the cause.
            if fitted != options.Cache.FP8 or attention == options.Attention.STOCK:
                raise  # Nothing would be left to measure.
            fit_failure = one_line(cause_of(error))
    if scales and scales.recipe.text_sha256 == texts.digest(text):
        warn("the profile was calibrated on this text, which flatters it")
    with progress_bar("Verifying") as advance:
        result = measure(
            loaded,
            scales,
            text,
            length=length,
            max_tokens=tokens,
            attention=attention.value,
            mode=mode,
            draft_tokens=draft_tokens,
            recent_tokens=recent_tokens,
            tests_recall=recall,
            fp8_query=fp8_query,
            by_layer=report is not None,
            max_kl=max_kl,
            on_progress=advance,
        )
    result.is_default_profile, result.fit_failure = is_default and not fit_failure, fit_failure
    if result.length < length:
        warn(f"the text's longest sequence has only {result.length} tokens")
    if recall and not result.recall:
        warn(f"recall was not tested: no codes fit in {length} tokens")
    if as_json:
        typer.echo(result.model_dump_json(indent=2))
        for caveat in verdict.caveats(result):
            warn(caveat)
    else:
        header = [title.replace(" ", "\n") for title in reporting.HEADER]  # for 80 columns
        print_table(header, reporting.rows(result))
        typer.echo(reporting.summary(result))
    if report:
        with about_file(report):
            write_atomically(report, reporting.page(result).encode())
    *_, kl = result.kl.values()
    is_over = max_kl is not None and kl > max_kl
    is_unproven = max_kl is not None and result.is_inside_window
    if is_over:
        warn(f"the KL, {kl:.3g}, is above --max-kl {max_kl:g}")
    elif is_unproven:
        warn("--max-kl cannot be checked on sequences that lie mostly inside the recent window")
    is_worse = scales is not None and result.verdict == "worse"
    raise typer.Exit(int(is_over or is_unproven or is_worse))


def _fit_default(model: "Source", cache: options.Cache, length: int) -> "Profile":
    """As an engine does at its first start, for the model's whole context."""
    from kvq_plugin.fit import precise
    from kvq_plugin.fit.settings import Settings

    settings, context = Settings(recipe="precise", cache=cache.value), model.context or length
    with progress_bar("Calibrating") as advance:
        return precise.calibrate(
            model, settings, max_model_len=context, on_progress=advance, on_warning=warn
        )
