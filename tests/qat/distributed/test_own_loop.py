"""A user's own loop on two real ranks, against one process with the same batches."""

import pytest
import rank_programs
import torch
from processes import on_ranks
from rank_programs import LOOPS

ENGINES = ["ddp", "fsdp", "tensor"]


def assert_matches_one_process(name, results):
    (state, frozen, trained), *others = results
    for other in others:
        torch.testing.assert_close(other[0], state, rtol=0, atol=0)
    torch.testing.assert_close(frozen, trained, rtol=1e-4, atol=1e-4)

    alone, start = rank_programs.own_loop(name)[0], untrained_codes(name)
    assert alone.keys() == state.keys()
    codes = [key for key in alone if key.endswith("codes")]
    differing = sum(int((alone[key] != state[key]).sum()) for key in codes)
    moved = sum(int((alone[key] != start[key]).sum()) for key in codes)
    assert differing <= 2 and moved > 20
    for key in alone.keys() - codes:
        torch.testing.assert_close(state[key], alone[key], rtol=1e-4, atol=1e-6, msg=key)


def untrained_codes(name):
    model = rank_programs.prepared(name)
    model(rank_programs.inputs(0))
    return rank_programs.qat.freeze(model).state_dict()


def test_each_engine_trains_and_freezes_as_one_process_does(tmp_path, subtests):
    ranks = on_ranks(2, rank_programs.library, tmp_path)
    for name in LOOPS:
        for engine in ENGINES:
            with subtests.test(name=name, engine=engine):
                assert_matches_one_process(name, [loops[name, engine] for loops, _ in ranks])

    for _, found in ranks:
        assert found["collectives"] == 1
        assert found["unmoved"], "a NaN on one rank must drop the record on all"
        assert "groups of 128 do not divide a rank's 64 values" in found["groups"]
        assert "use torch.autocast" in found["cast"]
        torch.testing.assert_close(*found["manual"], rtol=0, atol=0)
    assert (tmp_path / "out/model.safetensors").exists()


@pytest.mark.slow
def test_fsdp_and_tensor_parallelism_compose_on_four_ranks():
    ranks = on_ranks(4, rank_programs.own_loops, ["both"])
    for name in LOOPS:
        assert_matches_one_process(name, [loops[name, "both"] for loops in ranks])
