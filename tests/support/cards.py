"""Makes the launchers take the paths of a card that is not at hand."""

import ctypes

from kvq_plugin.ops import kernels


class Traits(ctypes.Structure):
    """DeviceTraits in csrc/common/device.h."""

    _fields_ = (
        ("multiprocessors", ctypes.c_int),
        ("shared_bytes_per_block", ctypes.c_int),
        ("has_clusters", ctypes.c_bool),
        ("has_cooperative_launch", ctypes.c_bool),
        ("has_wgmma", ctypes.c_bool),
    )


CARDS = {
    "a100": Traits(108, 163 * 1024, False, True),
    "l4": Traits(58, 99 * 1024, False, True),
    "rtx5070": Traits(48, 99 * 1024, True, True),
    "no-cooperative-launch": Traits(16, 99 * 1024, False, False),
}


def simulate(name):
    """None brings the real card back."""
    assert kernels.load() is None
    library = ctypes.CDLL(str(kernels.library_path()))
    library.kvq_simulate_device(name and ctypes.byref(CARDS[name]))
