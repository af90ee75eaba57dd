"""Stops timing the settings of a system that clearly are not its fastest."""

from .results import Series

# The share of a rival's rate below which a setting is dropped. Less evidence asks for a wider gap.
_IN_THE_HEAT, _AFTER_ONE_ROUND, _LATER = 0.4, 0.75, 0.85


def drop_in_heat(heat: list[tuple[Series, float]], finalists: int | None) -> None:
    """`heat` has each setting's rate on a short call."""
    ranked = sorted(heat, key=lambda pair: -pair[1])
    for place, (series, rate) in enumerate(ranked):
        series.dropped = rate < _IN_THE_HEAT * ranked[0][1] or place >= (finalists or len(ranked))


def drop_outrun(rivals: list[Series]) -> None:
    """A setting's best round is held against the worst round of another."""
    timed = [series for series in rivals if series.running and series.rates]
    for series in timed:
        share = _AFTER_ONE_ROUND if len(series.rates) == 1 else _LATER
        series.dropped = max(series.rates) < share * max(min(other.rates) for other in timed)
