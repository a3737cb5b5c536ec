"""The kind of device and the type that an audit's `device` and `dtype` come to on this machine.

Only torch knows whether there is an accelerator, and an audit with nothing to do should not wait for its import. So
its answer is noted in the store, under all that can be seen of the machine without it.
"""

import os
import platform
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from ...errors import InputError
from .settings import Settings
from .store import Store, digest

DEVICE_FILES = ("nvidia*", "kfd", "dxg", "dri/*", "accel/*")
DEVICE_VARIABLES = ("_VISIBLE_DEVICES", "ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR")


class Placement(NamedTuple):
    device: str
    """A kind, such as "cpu" or "cuda"."""
    dtype: str | None
    """None for the checkpoint's own, which its files decide."""


def resolve(settings: Settings, store: Store) -> Placement:
    """By the rule of `load`: any accelerator as the checkpoint is stored, or else the CPU in float32."""
    if settings.remote:
        return Placement("remote", None)
    device = _default_device(store) if settings.device in (None, "auto") else settings.device.partition(":")[0]
    return Placement(device, settings.dtype or ("float32" if device == "cpu" else None))


def _default_device(store: Store) -> str:
    note = store.note("machines", _machine())
    noted = note.facts()
    if noted and "torch" not in sys.modules:
        return noted["device"]
    import torch

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    found = {"device": "cpu" if accelerator is None else accelerator.type}
    if found != noted:
        with suppress(OSError, InputError):  # An output that is read-only can still be read.
            note.replace(found)
    return found["device"]


def _machine() -> str:
    files = sorted(str(path) for pattern in DEVICE_FILES for path in Path("/dev").glob(pattern))
    variables = {name: value for name, value in os.environ.items() if name.endswith(DEVICE_VARIABLES)}
    return digest(platform.node(), sys.prefix, version("torch"), files, variables)
