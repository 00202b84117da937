from unittest.mock import Mock

import pytest
import tiny
import torch

from qatforge import qat
from qatforge.qat import frozen as frozen_module
from qatforge.qat.models import load_model
from qatforge.qat.tasks.samples import write_samples


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_weight_cache_dequantizes_once_and_keeps_samples(tmp_path, monkeypatch, model_type):
    loaded = load_model(tiny.llama(tmp_path, model_type))
    student = qat.prepare(loaded.model, "w4a16", skip=["lm_head"])
    expected = write_samples(student, loaded.tokenizer, torch.device("cpu"))
    frozen = qat.freeze(student)
    dequantize = Mock(wraps=frozen_module.dequantize)
    monkeypatch.setattr(frozen_module, "dequantize", dequantize)

    with frozen_module.cache_dequantized_weights(frozen):
        assert write_samples(frozen, loaded.tokenizer, torch.device("cpu")) == expected
    full_weight_count = len(frozen_module.frozen_weights(frozen))
    embedding_lookup_count = 2 * 32
    assert 0 < dequantize.call_count <= full_weight_count + embedding_lookup_count
    assert not any("forward" in vars(module) for module in frozen.modules())
