"""One attention layer, as an adapter presents it."""

from abc import ABC, abstractmethod

from kvq_plugin.ops.shaping_tables import ShapingTables
from kvq_plugin.ops.write_stats import WriteStats
from kvq_plugin.profile.channel_order import EngineChannels
from kvq_plugin.profile.profile import LayerScales
from kvq_plugin.runtime.worker_report import LayerState


class EngineLayer(ABC):
    def __init__(
        self,
        state: LayerState,
        *,
        head_size: int,
        channels: EngineChannels,
        reads_per_head: bool,
        refusal: str | None,
        keeps_shaped_keys: bool = False,
    ) -> None:
        self.state = state
        self.head_size = head_size
        self.channels = channels
        self.reads_per_head = reads_per_head
        self.refusal = refusal  # why a profile would give wrong results here
        self.keeps_shaped_keys = keeps_shaped_keys  # even where the engine does the write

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
    def shaping_obstacle(self) -> str | None:
        """Why a raw Q or K could meet a shaped one here."""

    @abstractmethod
    def level_of_logits_matters(self) -> bool:
        """Whether it caps its logits or has sinks, so that an offset would change its result."""

    @abstractmethod
    def shape_with(self, tables: ShapingTables) -> None:
        """Shape Q and K in every later call. `state.steps` and the counters are set by then."""

    @abstractmethod
    def was_shaped(self) -> bool:
        """Whether the engine's Q and K have come to kvq."""
