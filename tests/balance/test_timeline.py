import json

import numpy as np
import pytest
from matplotlib.colors import to_rgb

from odc.balance import Span, Timeline, draw_timelines
from odc.balance.simulate.drawing import IDLE, STOLEN, WORK

TIMELINE = Timeline(3, (Span(0, 0, 2, "first", 500), Span(1, 0, 1), Span(1, 1, 1.5, "late", 70, stolen=True)))


def test_a_rank_without_spans_counts_as_idle():
    assert (TIMELINE.duration, TIMELINE.busy) == (2, (2, 1.5, 0))
    assert TIMELINE.idle == pytest.approx(2.5 / 6)


def test_trace_events_are_json_in_microseconds_from_the_offset():
    events = json.loads(json.dumps(TIMELINE.trace_events(offset=10, step=4)))
    assert [event["args"]["name"] for event in events if event["ph"] == "M"] == ["rank 0", "rank 1", "rank 2"]
    assert [(e["name"], e["pid"], e["ts"], e["dur"]) for e in events if e["ph"] == "X"] == [
        ("first", 0, 10_000_000, 2_000_000),
        ("microbatch", 1, 10_000_000, 1_000_000),
        ("late", 1, 11_000_000, 500_000),
    ]
    assert events[-1]["args"] == {"tokens": 70, "stolen": True, "step": 4}


def test_timelines_are_drawn_on_one_time_axis():
    figure = draw_timelines({"after": TIMELINE, "before": Timeline(1, (Span(0, 0, 4),))})
    figure.canvas.draw()
    pixels = np.asarray(figure.canvas.buffer_rgba())[::-1, :, :3] / 255
    axes = figure.axes[0]
    assert axes.get_xlim() == pytest.approx((0, 4), abs=0.02)
    for point, color in [((0.3, 0), WORK), ((1.05, 1), STOLEN), ((1.8, 1), IDLE), ((3, 1), "white")]:
        x, y = axes.transData.transform(point).astype(int)
        assert tuple(pixels[y, x]) == pytest.approx(to_rgb(color), abs=0.01)


def test_empty_and_very_wide_timelines_make_a_picture_of_ordinary_size():
    wide = Timeline(1024, tuple(Span(rank, 0, 1 + rank, tokens=9) for rank in range(1024)))
    for timeline in (Timeline(2, ()), wide):
        figure = draw_timelines({"step": timeline})
        figure.canvas.draw()
        assert max(figure.canvas.get_width_height()) < 1500
