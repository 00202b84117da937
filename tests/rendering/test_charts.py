from hypothesis import given, settings
from hypothesis import strategies as st

from qatforge.rendering import charts
from qatforge.report import Point

VALUES = st.lists(st.floats(-1, 2.0**100, width=32), min_size=1, max_size=8)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(VALUES)
def test_every_point_lies_inside_a_few_distinct_ticks(values):
    curve = [Point(step=step, loss=value) for step, value in enumerate(values)]
    drawn = [
        *charts.training_charts(curve),
        charts.size_chart("", [(1000 * step, v) for step, v in enumerate(values)], shares=False),
    ]
    for chart in drawn:
        assert 2 <= len({chart.y.label(tick) for tick in chart.y.ticks}) == len(chart.y.ticks) <= 8
        for x, y in chart.positions:
            assert charts.LEFT <= x <= charts.RIGHT and charts.TOP <= y <= charts.BOTTOM


def test_a_long_curve_is_averaged_and_keeps_its_end():
    curve = [Point(step=step, loss=step % 2) for step in range(1, 4801)]
    (chart,) = charts.training_charts(curve)
    assert len(chart.points) == charts.MAX_POINTS
    assert chart.points[-1] == (4800, 0.5)
