import pytest
import torch
import torch.nn.functional as F
from torch import nn

from qatforge.qat import Stub


class Residual(nn.Module):
    """Declared out of running order. `marked` puts stubs where graph mode is to put its own."""

    def __init__(self, marked=False):
        super().__init__()
        self.norm2, self.norm1 = nn.BatchNorm2d(8), nn.BatchNorm2d(8, eps=1e-3)
        self.stem = nn.Conv2d(3, 8, 3, padding=1, bias=False)
        self.depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.head = nn.Linear(8, 4)
        self.points = nn.ModuleList(Stub() if marked else nn.Identity() for _ in range(4))
        if marked:
            self.depthwise.fed_by = "points.0"
        for norm in (self.norm1, self.norm2):
            for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)

    def forward(self, x):
        x = self.points[0](F.relu(self.norm1(self.stem(x)), inplace=True))
        y = self.points[1](self.norm2(self.depthwise(x)))
        x = self.points[2](F.relu(x + y))
        return self.head(self.points[3](F.adaptive_avg_pool2d(x, 1)).flatten(1))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def residual():
    def make(marked=False):
        torch.manual_seed(0)
        return Residual(marked).eval()

    return make


@pytest.fixture
def images():
    return torch.randn(6, 3, 12, 12, generator=torch.Generator().manual_seed(1))


@pytest.fixture
def stubs():
    return lambda graph: [
        name for name, module in graph.named_modules() if isinstance(module, Stub)
    ]
