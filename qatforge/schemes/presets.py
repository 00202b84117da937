"""Scheme names, and the methods that each stands for before a target constrains them."""

import re
from dataclasses import dataclass, replace

from qatforge.errors import InputError
from qatforge.schemes.formats import Format
from qatforge.schemes.methods import Method

DEFAULT_GROUP_SIZE = 32


@dataclass(frozen=True)
class Scheme:
    """Methods for a layer's weight and input, and for embedding tables. None stays float.

    A weight's axis is left open: the plan sets it from the layer's own layout.
    """

    name: str
    weight: Method | None
    activation: Method | None = None
    embedding: Method | None = None


_FP8 = Format(8, "e4m3", granularity="channel")
_NVFP4 = Format(4, "e2m1", granularity="group", group_size=16, scale_type="e4m3")
_MXFP4 = Format(4, "e2m1", granularity="group", group_size=32, scale_type="pow2")
_Q8_0 = Format(8, granularity="group", group_size=32, scale_type="fp16", ties="away")
_Q4_0 = replace(_Q8_0, bits=4, span="full", ties="even", signed_scale=True)

_NAMED = {
    scheme.name: scheme
    for scheme in (
        Scheme("fp8", Method(_FP8), Method(replace(_FP8, granularity="token"))),
        Scheme("nvfp4", Method(_NVFP4), Method(_NVFP4)),
        Scheme("mxfp4", Method(_MXFP4), Method(_MXFP4)),
        Scheme("q4_0", Method(_Q4_0), embedding=Method(_Q8_0)),
        Scheme("q8_0", Method(_Q8_0), embedding=Method(_Q8_0)),
    )
}


def parse_scheme(name: str, group_size: int | None = None) -> Scheme:
    """Read `wNaM` or a named scheme. In `wNaM`, 16-bit activations stay float."""
    key = name.strip().lower()
    if scheme := _NAMED.get(key):
        if scheme.weight and group_size not in (None, scheme.weight.format.group_size):
            raise InputError(f"{key} fixes its own group size. Leave out --group-size.")
        return scheme
    widths = re.fullmatch(r"w(\d{1,2})a(\d{1,2})", key)
    if not widths:
        raise InputError(
            f'There is no scheme "{name}". Choose wNaM with widths from 2 to 16, such as w8a8 '
            f"or w4a16, or one of {', '.join(_NAMED)}."
        )
    weight_bits, activation_bits = map(int, widths.groups())
    if group_size is None and weight_bits < 8 and activation_bits == 16:
        group_size = DEFAULT_GROUP_SIZE
    weight = Format(
        weight_bits,
        span="narrow" if weight_bits >= 8 else "full",
        granularity="channel" if group_size is None else "group",
        group_size=group_size,
        # It lets a group's largest value use the one extra negative code, for 8% less error.
        signed_scale=weight_bits < 8 and activation_bits != 8,
    )
    # A zero point doubles the levels of a one-sided activation, which pays below 8 bits.
    activation = Format(activation_bits, granularity="token")
    if activation_bits < 8:
        activation = replace(activation, span="unsigned", zero_point=True)
    embedding = Format(max(weight_bits, 8), granularity="channel")
    return Scheme(
        key,
        Method(weight),
        None if activation_bits == 16 else Method(activation),
        Method(embedding),
    )
