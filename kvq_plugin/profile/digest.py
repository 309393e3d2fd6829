"""What identifies a profile's numbers. Peers and dashboards store it, so it never changes."""

import hashlib
import json

from kvq_plugin.profile.profile import Profile
from kvq_plugin.profile.versions import v2, v4


def digest(profile: Profile) -> str:
    """The same in every format that holds those numbers."""
    scales = {
        index: {name: scale.tolist() for name, scale in layer.items()}
        for index, layer in profile.layers.items()
    }
    checksum = hashlib.sha256(json.dumps(scales).encode())
    for index, shaping in sorted(profile.shaping.items()):
        checksum.update(f"layer {index}".encode())
        for table in v4.TABLES if index in profile.latent_layers else v2.TABLES:
            checksum.update(getattr(shaping, table).cpu().numpy().tobytes())
    if layout := profile.recipe.format.layout_version:  # So peers agree on the layout too.
        checksum.update(f"{profile.recipe.cache} layout {layout}".encode())
    return checksum.hexdigest()
