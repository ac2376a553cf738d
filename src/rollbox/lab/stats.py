"""Percentiles, 95% intervals, the knee, and whether a difference is noise. Pure functions."""

import math
import statistics
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

Floats = NDArray[np.float64]

KNEE_SHARE = 0.9
_TAIL = 0.025
_STUDENT = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)


class Estimate(Struct, frozen=True):
    """A value, and its 95% interval where there is one."""

    value: float
    low: float | None = None
    high: float | None = None


def student(freedom: float) -> float:
    """The 97.5th percentile of Student's t. Beyond the table it is a series in 1/freedom."""
    whole = max(int(freedom), 1)
    if whole <= len(_STUDENT):
        return _STUDENT[whole - 1]
    return 1.95996 + 2.3723 / whole + 2.8225 / whole**2 + 2.556 / whole**3


def samples_needed(percentile: float) -> int:
    """With fewer, not even the most extreme sample bounds the percentile, whatever their distribution."""
    share = max(percentile, 100 - percentile) / 100
    return math.ceil(math.log(_TAIL) / math.log(share))


def nearest_rank(ordered: Floats, percentile: float) -> float:
    return float(ordered[max(math.ceil(round(len(ordered) * percentile / 100, 6)), 1) - 1])


def _ranks(count: int, share: float) -> tuple[int, int]:
    """Indexes of the two samples that hold the percentile between them, by the binomial distribution."""
    reach = 10 * math.sqrt(count * share * (1 - share)) + 10
    below = np.arange(max(int(count * share - reach), 0), min(int(count * share + reach), count))
    logs = np.concatenate(([0], np.cumsum(np.log((count - below) / (below + 1) * share / (1 - share)))))
    sums = np.cumsum(np.exp(logs - logs.max()))
    low, high = below[0] + np.searchsorted(sums / sums[-1], (_TAIL, 1 - _TAIL))
    return max(int(low) - 1, 0), min(int(high), count - 1)


def _margin(values: Sequence[float]) -> float:
    return student(len(values) - 1) * statistics.stdev(values) / math.sqrt(len(values))


def percentile(ordered: Floats, repeats: Sequence[Floats], which: float) -> Estimate | None:
    """Of all repeats' samples together, which `ordered` holds. None if they are too few.

    Rollouts of one trial share its luck, so the interval is widened to the spread between repeats.
    """
    if len(ordered) < samples_needed(which):
        return None
    value = nearest_rank(ordered, which)
    low, high = (float(ordered[rank]) for rank in _ranks(len(ordered), which / 100))
    each = [nearest_rank(repeat, which) for repeat in repeats]
    if len(each) > 1 and all(0 < one < math.inf for one in each):
        factor = math.exp(_margin([math.log(one) for one in each]))
        low, high = min(low, value / factor), max(high, value * factor)
    elif math.inf in each:
        high = math.inf
    return Estimate(value, low, high)


def mean(values: Sequence[float]) -> Estimate:
    """Of a quantity that cannot be negative, with one value from each repeat."""
    value = statistics.fmean(values)
    if len(values) < 2:
        return Estimate(value)
    return Estimate(value, max(value - _margin(values), 0), value + _margin(values))


def growth(values: Sequence[float]) -> float:
    """By how much each is larger than the one before, or 0 if that may be noise."""
    if len(values) < 3:
        return 0.0
    steps, heights = np.arange(len(values)) - (len(values) - 1) / 2, np.array(values) - np.mean(values)
    slope = float((steps * heights).sum() / (steps**2).sum())
    error = math.sqrt(((heights - slope * steps) ** 2).sum() / (len(values) - 2) / (steps**2).sum())
    # Twice the usual margin: a real backlog is plain, and a false one would rule its cell out.
    return slope if slope > 2 * student(len(values) - 2) * error else 0.0


def knee(throughputs: Mapping[int, float]) -> int | None:
    """The lowest density that gives nearly the best throughput. None if that is the highest: it may rise on."""
    best = max(throughputs.values(), default=0)
    if not best:
        return None
    density = min(each for each, value in throughputs.items() if value >= KNEE_SHARE * best)
    return density if density < max(throughputs) else None


def ratio(new: Sequence[float], old: Sequence[float]) -> Estimate | None:
    """Of the geometric means of two runs' repeats, with Welch's interval. None if either has a zero."""
    if not (new and old) or min(*new, *old) <= 0:
        return None
    logs = [[math.log(value) for value in values] for values in (new, old)]
    gap = statistics.fmean(logs[0]) - statistics.fmean(logs[1])
    if min(len(new), len(old)) < 2:
        return Estimate(math.exp(gap))
    spreads = [statistics.variance(each) / len(each) for each in logs]
    weight = sum(spread**2 / (len(each) - 1) for spread, each in zip(spreads, logs, strict=True))
    margin = student(sum(spreads) ** 2 / weight + 1e-9) * math.sqrt(sum(spreads)) if weight else 0
    return Estimate(math.exp(gap), math.exp(gap - margin), math.exp(gap + margin))
