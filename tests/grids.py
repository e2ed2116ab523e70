"""Chooses which cases of a parametrised test to run, where the whole grid would show little more than a part of it."""

import itertools
from collections import Counter, defaultdict

# Each marker, and the number of parameters whose values must all meet in some case.
MARKERS = {"pairwise": 2, "each_value": 1}


def needless_cases(items):
    """Returns the cases that can be left out of the tests that have one of `MARKERS`.

    Each `way` of running a kernel is separate code, so its grid is covered by itself. GPU cases are quick, and all run.
    """
    grids = defaultdict(list)
    for item, (marker, size) in itertools.product(items, MARKERS.items()):
        if item.get_closest_marker(marker) and not item.get_closest_marker("gpu"):
            grids[item.function, item.callspec.params.get("way"), size].append(item)
    return {item for (*_, size), cases in grids.items() for item in _left_over(cases, size)}


def _left_over(cases, size):
    """Picks cases until every combination of `size` values has been seen, and returns the other cases."""
    left = {case: set(itertools.combinations(_values(case), size)) for case in cases}
    seen = Counter()

    def worth(case):
        """The most new combinations, and then the fewest repeats of old ones."""
        return len(left[case] - seen.keys()), -sum(seen[each] for each in left[case])

    while left and worth(best := max(left, key=worth))[0]:
        seen.update(left.pop(best))
    return list(left)


def _values(case):
    return [(name, repr(value)) for name, value in case.callspec.params.items()]
