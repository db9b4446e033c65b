"""Is a difference between two groups of seeds more than their noise?"""

import math
import statistics
from collections.abc import Sequence


def two_sided(t: float, freedom: float) -> float:
    """Student's P(|T| > t). With t = sqrt(freedom) tan(a), the density of a goes as cos(a)^(freedom - 1)."""
    start, pieces = math.atan(abs(t) / math.sqrt(freedom)), 2000
    step = (math.pi / 2 - start) / pieces
    tail = step * sum(math.cos(start + (i + 0.5) * step) ** (freedom - 1) for i in range(pieces))
    return min(1.0, 2 * tail * math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2)) / math.sqrt(math.pi))


def p_value(a: Sequence[float], b: Sequence[float]) -> float | None:
    """Of Welch's t-test. A lone run is taken to have the other group's spread; two lone runs tell nothing."""
    a, b = sorted((a, b), key=len)
    if len(b) < 2:
        return None
    gap = statistics.fmean(a) - statistics.fmean(b)
    error_a, error_b = statistics.variance(a if len(a) > 1 else b) / len(a), statistics.variance(b) / len(b)
    if not (error := error_a + error_b):
        return 0.0 if gap else 1.0
    if len(a) == 1:
        return two_sided(gap / math.sqrt(error), len(b) - 1)
    return two_sided(gap / math.sqrt(error), error**2 / (error_a**2 / (len(a) - 1) + error_b**2 / (len(b) - 1)))
