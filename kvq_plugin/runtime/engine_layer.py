"""One attention layer, as an adapter presents it: its facts, and how to carry out a plan."""

from abc import ABC, abstractmethod

from kvq_plugin.ops.cache.stats import WriteStats
from kvq_plugin.profile.profile import LayerScales
from kvq_plugin.runtime.attention.layer import LayerAttention
from kvq_plugin.runtime.facts import LayerFacts
from kvq_plugin.runtime.sampler import LayerSampler
from kvq_plugin.shaping.tables import ShapingTables


class EngineLayer(ABC):
    facts: LayerFacts

    @abstractmethod
    def get_scales(self) -> LayerScales:
        """The scales in force, on the CPU."""

    @abstractmethod
    def set_scales(self, scales: LayerScales) -> None:
        """Put them in every place that the engine reads them from."""

    @abstractmethod
    def count_into(self, stats: WriteStats) -> None:
        """Accumulate this layer's write statistics into `stats`."""

    @abstractmethod
    def was_written(self) -> bool:
        """Whether the engine has called kvq's write for this layer."""

    @abstractmethod
    def shape_with(self, tables: ShapingTables, *, has_offset: bool) -> None:
        """Shape Q and K in every later call. `count_into` has been called by then."""

    @abstractmethod
    def was_shaped(self) -> bool:
        """Whether the engine's Q and K have come to kvq."""

    @abstractmethod
    def attend_with(self, attention: LayerAttention) -> None:
        """Use it in place of the engine's. It has the layer's statistics and shaping."""

    @abstractmethod
    def stop_attending(self) -> None:
        """Undo `attend_with`, before anything is compiled or captured."""

    @abstractmethod
    def sample_with(self, sampler: LayerSampler) -> None:
        """Offer each step's Q, K and V to `sampler`."""
