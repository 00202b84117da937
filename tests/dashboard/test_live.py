from qatforge.events import Event
from qatforge.service.dashboard.live import KEPT_POINTS, Live


def train(live, steps, total):
    for step in steps:
        kl = 0.5 if step % 1001 == 0 else None
        live.add(Event(stage="train", step=step, total=total, loss=1.0, kl=kl))


def test_a_job_that_goes_back_to_its_checkpoint_has_one_curve():
    live = Live()
    train(live, [1, 2, 3, 4, 3], total=10)
    assert [point.step for point in live.curve] == [1, 2, 3]


def test_a_long_job_keeps_few_points_but_every_judgement():
    live = Live()
    train(live, range(1, 10_001), total=10_000)
    assert len(live.curve) <= KEPT_POINTS + 10
    assert sum(point.kl is not None for point in live.curve) == 9
