"""One attention layer, as an adapter presents it: its facts, and how to carry out a plan."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from kvq_plugin.ops.cache.stats import WriteStats
from kvq_plugin.profile.profile import LayerScales
from kvq_plugin.runtime.attention.layer import EngineKernels, LayerAttention
from kvq_plugin.runtime.facts import LayerFacts
from kvq_plugin.runtime.sampler import LayerSampler
from kvq_plugin.shaping.latent import LatentShaping
from kvq_plugin.shaping.tables import ShapingTables


@dataclass
class LayerHooks:
    """What kvq does in a layer's calls, and what it finds there. The engine's layer holds it."""

    warn: Callable[[str], None] = logging.getLogger("kvq").warning
    stats: WriteStats | None = None
    tables: ShapingTables | None = None
    latent: LatentShaping | None = None  # in place of those, for MLA
    has_offset: bool = False
    attention: LayerAttention | None = None  # in place of the engine's
    kernels: EngineKernels | None = None  # that it calls
    sampler: LayerSampler | None = None
    was_written: bool = False  # The engine has called kvq's write.
    was_shaped: bool = False

    @property
    def has_attended(self) -> bool:
        return self.attention is not None and self.attention.has_attended


class EngineLayer(ABC):
    facts: LayerFacts
    hooks: LayerHooks

    @abstractmethod
    def get_scales(self) -> LayerScales:
        """The scales in force, on the CPU."""

    @abstractmethod
    def set_scales(self, scales: LayerScales) -> None:
        """Put them in every place that the engine reads them from."""

    @abstractmethod
    def install(self) -> None:
        """Make the engine follow `hooks`, before anything is compiled or captured."""
