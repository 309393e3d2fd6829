"""Every cache format, by name and by id."""

from kvq_plugin.formats.cache_format import CacheFormat
from kvq_plugin.formats.fp8 import DEFAULT_FORMAT, FORMATS
from kvq_plugin.formats.kvq4 import KVQ4

BY_NAME: dict[str, CacheFormat] = {one.name: one for one in (*FORMATS.values(), KVQ4)}
BY_ID = {one.id: one for one in BY_NAME.values()}
# Those that kvq adds to the engines' choices of --kv-cache-dtype.
ADDED = {name: one for name, one in BY_NAME.items() if not one.is_native}
# Those that a profile can be fitted for, by the name that --cache takes.
FITTED: dict[str, CacheFormat] = {"fp8": DEFAULT_FORMAT, **ADDED}
