import pytest
import tiny
import torch
import transformers
from torch import nn

from qatforge import InputError
from qatforge.client.modules import save_module
from qatforge.qat.graph import from_program


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.drop = nn.Linear(4, 3), nn.Dropout(0.5)

    def forward(self, left, right):
        return self.drop(self.fc(left + right))


@pytest.mark.parametrize("names", [None, ("left", "right")])
def test_a_module_becomes_a_program_for_any_batch_and_is_left_as_it_was(names, tmp_path):
    module, rows = Pair(), torch.randn(2, 5, 4)
    one_row = tuple(rows[:, :1])
    examples = dict(zip(names, one_row, strict=True)) if names else one_row

    program, _ = from_program(save_module(module, examples, None, tmp_path))

    assert module.training
    torch.testing.assert_close(program(left=rows[0], right=rows[1]), module.eval()(*rows))


def test_a_module_that_fixes_its_batch_is_refused(tmp_path):
    with pytest.raises(InputError, match="free batch size"):
        save_module(nn.Unflatten(0, (2, 1)), torch.zeros(2, 4), None, tmp_path)


def test_modules_reach_a_job(client, tmp_path):
    job = client.submit(nn.Linear(4, 2), example_inputs=torch.zeros(1, 4)).wait()
    assert "input Linear.pt2" in job.log()

    folder = tiny.classifier(tmp_path / "bert")
    bert = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    job = client.submit(bert, tokenizer=tiny.word_tokenizer()).wait()
    assert "'model.safetensors', 'tokenizer.json'" in job.log()
