"""The real launcher and the real transport."""

import pytest
import torchrun
from torchrun_cases import CASES


@pytest.mark.parametrize("ranks", CASES)
def test_every_case_passes_on_every_rank(ranks, tmp_path):
    torchrun.run(ranks, "tests/torchrun_cases.py", tmp_path)
    expected = {f"{name} on rank {rank}" for name in CASES[ranks] for rank in range(ranks)}
    assert {path.name for path in tmp_path.glob("* on rank *")} == expected
