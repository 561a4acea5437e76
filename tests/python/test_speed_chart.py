"""The README's chart shows the figures of the manual."""

from xml.etree import ElementTree

import pytest

import speed_chart

PAGE = """The card is an NVIDIA H200 unless another is named.

| bf16, eager | 40.0 | 1.00 | 3139 |
| a <peer> `row`, eager | 80.0 | 0.50 | 3139 |
| Octavo, compiled | 20.0 | 2.00 | 1668 |
| 4096, 4096, 4096 | 594 | 1.35 | 1.30 |
"""


def test_the_chart_is_that_of_the_page():
    drawn = speed_chart.chart(speed_chart.PAGE.read_text(encoding="utf-8"))
    assert speed_chart.CHART.read_text(encoding="utf-8") == drawn, "run scripts/speed_chart.py"


def test_bars_are_as_long_as_their_ratios_in_both_panels():
    chart = ElementTree.fromstring(speed_chart.chart(PAGE))
    _, *bars = (rect.get("width") for rect in chart.findall("{*}rect"))
    assert [int(bar) / int(bars[0]) for bar in bars] == pytest.approx([1, 0.5, 2], rel=0.02)
    texts = [each.text for each in chart.findall("{*}text")]
    assert "H200" in texts[0]
    assert {"a <peer> row", "0.50×"} <= set(texts)


def test_a_page_without_the_table_is_refused():
    with pytest.raises(SystemExit, match="has no table"):
        speed_chart.chart("The card is an NVIDIA H200")
