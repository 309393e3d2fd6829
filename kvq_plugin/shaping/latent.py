"""How an MLA layer's rotary part is fitted to the scale of the latent that shares its row."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvq_plugin.errors import InputError


@dataclass(frozen=True)
class LatentShaping:
    """K's rotary part x becomes `x * gain + bias`, and Q's becomes `x / gain`.

    A logit then changes only by the bias's share, which is the same for every key. The methods
    work in place on a tensor's last channels, so Q may be absorbed or not.
    """

    bias: Tensor  # fp32 [rotary size]
    gain: Tensor  # fp32 [1], as are both scales
    key_scale: Tensor  # of the shaped row
    query_scale: Tensor  # of shaped, absorbed Q, for a kernel that rounds it

    @property
    def transforms(self) -> list[str]:
        return ["offset", "smoothing"] if self.bias.any() else ["smoothing"]

    def to(self, device: torch.device) -> "LatentShaping":
        return LatentShaping(*(table.to(device, copy=True) for table in vars(self).values()))

    def shape_query(self, query: Tensor) -> Tensor:
        query[..., -len(self.bias) :].div_(self.gain)
        return query

    def shape_key(self, key: Tensor) -> Tensor:
        rotary = key[..., -len(self.bias) :]
        torch.addcmul(self.bias, rotary, self.gain, out=rotary)
        return key

    def restore_key(self, key: Tensor) -> Tensor:
        key[..., -len(self.bias) :].sub_(self.bias).div_(self.gain)
        return key

    def check(self) -> None:
        for name, table in vars(self).items():
            is_bias = name == "bias"
            fits = table.dim() == 1 and (len(table) > 0 if is_bias else len(table) == 1)
            if not (fits and table.dtype == torch.float32):
                raise InputError(f"{name} must be float32 [{'rotary size' if is_bias else 1}]")
            if not table.isfinite().all():
                raise InputError(f"{name} holds NaN or infinity")
            if not (is_bias or table > 0):
                raise InputError(f"{name} must be positive")


def rows_of(latent: Tensor, rotary: Tensor, shaping: LatentShaping | None) -> Tensor:
    """A step's rows as they are cached, but unrounded: [tokens, 1, width]."""
    rows = torch.cat([latent.flatten(1), rotary.flatten(1)], dim=1)[:, None]
    return shaping.shape_key(rows) if shaping else rows
