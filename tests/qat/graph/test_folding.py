import pytest
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.testing import assert_close

from qatforge.qat.graph import fold_batch_norms, to_graph


def by_graph(model, x):
    return to_graph(model, x)


def in_place(model, x):
    fold_batch_norms(model, x)
    return model


def settled(model):
    for norm in norms(model):
        for tensor in (*norm.parameters(), norm.running_mean, norm.running_var):
            if tensor is not None:
                nn.init.uniform_(tensor, 0.5, 1.5)
    return model.eval()


def norms(model):
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]


def test_pairs_follow_the_data_and_not_the_declarations(residual, images):
    model = residual().train()
    assert fold_batch_norms(model, images) == [("stem", "norm1"), ("depthwise", "norm2")]
    assert model.training
    assert_close(model(images), residual()(images))


@pytest.mark.parametrize("fold", [by_graph, in_place])
def test_each_layout_folds_to_the_same_outputs(fold, images):
    from timm.layers import BatchNormAct2d

    layers = [nn.Conv2d(3, 4, 3), BatchNormAct2d(4)]
    layers += [nn.ConvTranspose2d(4, 6, 2, groups=2), nn.BatchNorm2d(6, affine=False)]
    model = settled(nn.Sequential(*layers, nn.Flatten(), nn.Linear(726, 5), nn.BatchNorm1d(5)))
    expected = model(images)
    folded = fold(model, images)
    assert norms(folded) == []
    assert_close(folded(images), expected)


class Unfoldable(nn.Module):
    def __init__(self, reason):
        super().__init__()
        self.reason, self.linear = reason, nn.Linear(4, 4)
        self.norm = nn.BatchNorm1d(4, track_running_stats=reason != "batch statistics")
        self.twin = nn.Linear(4, 4)
        self.twin.weight = self.linear.weight if reason == "tied" else self.twin.weight

    def forward(self, x):
        y = self.linear(x[:, None].expand(-1, 4, -1) if self.reason == "other axis" else x)
        other = {"second reader": lambda: y, "called twice": lambda: self.linear(2 * x)}
        return self.norm(y), other.get(self.reason, lambda: self.twin(x))()


@pytest.mark.parametrize("fold", [by_graph, in_place])
@pytest.mark.parametrize(
    "reason", ["second reader", "called twice", "tied", "other axis", "batch statistics"]
)
def test_what_would_change_the_outputs_is_not_folded(fold, reason):
    model, x = settled(Unfoldable(reason)), torch.randn(5, 4)
    expected = model(x)
    folded = fold(model, x)
    assert len(norms(folded)) == 1
    assert_close(folded(x), expected)
