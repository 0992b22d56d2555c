"""`scale`, `mean` and `std`, as a factor and an offset for each channel of each input."""

import numpy as np
from numpy.typing import NDArray

from nntcli.config.data_sets import DataSpec
from nntcli.data.ports import Port, Ports

Affine = NDArray[np.float32]
"""[2, channels], or [2, 1] for all channels."""


def affines(spec: DataSpec, ports: Ports) -> list[Affine | None]:
    """Indices and masks are never scaled."""
    scaling, section = spec.scaling, spec.scaling_section
    if (scaling.scale, {*scaling.mean}, {*scaling.std}) == (1, {0}, {1}):
        return [None] * len(ports.inputs)
    is_mixed = any(port.limits is not None and np.isnan(port.limits).any() for port in ports.inputs)
    if is_mixed or all(port.limits is not None for port in ports.inputs):
        hint = "Remove 'scale', 'mean' and 'std', or give the other values an input of their own."
        raise section.error(
            "scale", "scaling would change values that the model uses as indices", hint
        )
    return [_affine(spec, port) if port.limits is None else None for port in ports.inputs]


def _affine(spec: DataSpec, port: Port) -> Affine:
    scaling, section = spec.scaling, spec.scaling_section
    for key, values in (("mean", scaling.mean), ("std", scaling.std)):
        if len(values) not in (1, port.shape.channels):
            cause = f"'{key}' has {len(values)} values, but [{port.layer}] takes {port.shape}"
            hint = "Give one value, or one for each channel. Write decimals with a point."
            raise section.error(key, cause, hint)
    mean, std = np.broadcast_arrays(scaling.mean, scaling.std)
    with np.errstate(over="ignore"):
        affine = np.array([scaling.scale / std, -mean / std]).astype(np.float32)
    if not np.isfinite(affine).all():
        raise section.error("std", "'std' is too small to divide by")
    return affine
