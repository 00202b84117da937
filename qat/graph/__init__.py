"""Graph mode: passes over a torch.export graph that leave a float module for `prepare`."""

from qatforge.qat.graph.conversion import from_program, to_graph
from qatforge.qat.graph.drawing import draw
from qatforge.qat.graph.files import check_savable, load_graph, save_graph
from qatforge.qat.graph.folding import fold_batch_norms
from qatforge.qat.graph.module import Graph
from qatforge.qat.graph.points import POINT_KINDS, Points, default_points

__all__ = [
    "POINT_KINDS",
    "Graph",
    "Points",
    "check_savable",
    "default_points",
    "draw",
    "fold_batch_norms",
    "from_program",
    "load_graph",
    "save_graph",
    "to_graph",
]
