"""The real launcher and the real transport."""

import pytest
import torchrun
import varied
from torchrun_cases import CASES
from torchrun_families import plans_of


@pytest.mark.parametrize("ranks", CASES)
def test_every_case_passes_on_every_rank(ranks, tmp_path):
    torchrun.run(ranks, "tests/torchrun_cases.py", tmp_path)
    expected = {f"{name} on rank {rank}" for name in CASES[ranks] for rank in range(ranks)}
    assert {path.name for path in tmp_path.glob("* on rank *")} == expected


@pytest.mark.parametrize("half", [0, 1])
def test_every_family_matches_eager_on_batches_that_never_repeat(half):
    names = list(varied.FAMILIES)[half::2]
    output = torchrun.run(2, "tests/torchrun_families.py", *names)
    assert output.splitlines() == [
        f"{name} under {plan}" for name in names for plan in plans_of(name)
    ]
