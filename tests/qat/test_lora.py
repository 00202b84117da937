import pytest
import torch
from torch import nn

from qatforge import qat
from qatforge.errors import InputError
from qatforge.qat.frozen import frozen_weights
from qatforge.qat.lora import merge_lora


def codes(model):
    return torch.cat(
        [w.codes.float().flatten() for w in frozen_weights(qat.freeze(model)).values()]
    )


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("scheme", ["w4a16", "w8a8", "nvfp4"])
def test_what_is_frozen_is_what_the_adapters_trained(scheme, calibrated, tmp_path):
    torch.manual_seed(0)
    layers = nn.Conv2d(8, 16, 3), nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
    network, x = nn.Sequential(*layers), torch.randn(32, 8, 4, 4)
    model = qat.prepare(network, scheme, calibration=[x] if calibrated else None).train()
    model(x)
    start, weights = codes(model), [model[index].weight.clone() for index in (0, 2, 4)]
    qat.add_lora(model, 4)
    assert torch.equal(codes(model), start)

    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(5):
        with torch.autocast("cpu", torch.bfloat16):
            model(x).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    unchanged = [
        torch.equal(model[i].weight, old) for i, old in zip((0, 2, 4), weights, strict=True)
    ]
    assert unchanged == [True, True, False], (
        "the head is smaller than an adapter, and trains itself"
    )

    trained, frozen = codes(model), qat.freeze(model)
    assert (trained != start).sum() > 50
    assert torch.equal(frozen[2].weight, model.eval()[2].weight_and_bias()[0])
    assert not any("adapter" in name for name in frozen.state_dict())
    qat.export(frozen, tmp_path)
    assert torch.equal(qat.load(tmp_path, model=network)(x), frozen(x))
    merge_lora(model)
    assert torch.equal(codes(model), trained)


def test_adapters_are_added_once_and_to_a_prepared_model():
    with pytest.raises(InputError, match="no quantizers"):
        qat.add_lora(nn.Linear(64, 64), 4)
    qat.add_lora(model := qat.prepare(nn.Linear(64, 64), "w4a16"), 4)
    with pytest.raises(InputError, match="has adapters already"):
        qat.add_lora(model, 4)
