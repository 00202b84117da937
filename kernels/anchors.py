"""Learned scales that leave the codes where they are."""

from qatforge.schemes import Format


class Anchored(Format):
    """A format in training whose codes are found under `base` alone, and not `base * |gain|`.

    A gain then moves its block's values and changes no code. LSQ's gradient assumes the opposite,
    and is zero for a weight that lies on its grid, as every weight does after a calibrated start.
    """
