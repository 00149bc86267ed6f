"""A short run of the random work-group kernels. `python -m hunt --of work_groups` makes a long one."""

import pytest

from hunt.work_group_trial import WorkGroupTrial


@pytest.mark.parametrize(
    ("on", "seeds"),
    [
        ("check:sm_90", range(1, 13)),
        ("check:sm_90", [1013]),  # it moves one row of a B between sub-groups
        ("check:sm_80", range(13, 19)),
        ("check:gfx942", range(19, 23)),
        ("cpu", range(26, 28)),
        *(
            pytest.param(x, range(100, 130), marks=pytest.mark.thorough)
            for x in ("cpu", "gfx942", "ptxas:sm_90", "check:sm_75")
        ),
        pytest.param("gpu", range(1, 25), marks=pytest.mark.gpu),
    ],
)
def test_random_work_group_kernels_agree_with_numpy(on, seeds):
    for seed in seeds:
        print("seed", seed)
        WorkGroupTrial(seed).check(on)
