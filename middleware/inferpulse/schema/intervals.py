"""Short lists of the times at which one request was held up."""

Interval = tuple[float, float]
Intervals = tuple[Interval, ...]

MAX_INTERVALS = 64
# A gap between outputs is kept from this length on, and a send that waited for the client.
LONG_GAP_S = 0.25
SLOW_SEND_S = 0.05


def keeping_longest(intervals: Intervals, start: float, end: float) -> Intervals:
    """With one more. Past the limit the shortest is dropped."""
    if len(intervals) < MAX_INTERVALS:
        return (*intervals, (start, end))
    longest = sorted((*intervals, (start, end)), key=lambda one: one[0] - one[1])
    return tuple(sorted(longest[:MAX_INTERVALS]))


def keeping_total(intervals: Intervals, start: float, end: float) -> Intervals:
    """With one more. Past the limit the two oldest become one, as long as both."""
    if len(intervals) < MAX_INTERVALS:
        return (*intervals, (start, end))
    first, second, *rest = intervals
    return (first[0], first[1] + second[1] - second[0]), *rest, (start, end)
