import pathlib

import hypothesis
import hypothesis.strategies as st

from lmscale.launch.job import LaunchJob
from lmscale.parallel.hardware import parse_target


@hypothesis.given(st.lists(st.integers(0, 100), min_size=1, max_size=12), st.integers(1, 6))
def test_each_group_goes_whole_to_one_slice_and_the_loads_are_even(costs, slices):
    groups = tuple(((f"run{n}", f"run{n}-decay"), cost) for n, cost in enumerate(costs))
    job = LaunchJob(parse_target("v5e-8"), "gs://b/w", pathlib.Path("c.py"), None, (), groups, ())
    shares = job.shares(slices)
    assert len(shares) == min(slices, len(groups))
    assert all(shares)
    assert sorted(run for share in shares for run in share) == sorted(r for runs, _ in groups for r in runs)
    loads = [sum(cost for runs, cost in groups if set(runs) <= set(share)) for share in shares]
    assert sum(loads) == sum(costs)
    assert max(loads) - min(loads) <= max(costs)
