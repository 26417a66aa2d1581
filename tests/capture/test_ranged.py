"""Attention in which each query has its own range of keys."""

import attention_cases
import pytest
import torch

from optimus_fx.capture.ranged import CAUSAL, FULL, cut_windows


@pytest.mark.parametrize("dtype", attention_cases.TOLERANCES, ids=str)
@pytest.mark.parametrize("name", attention_cases.RANGES)
def test_it_matches_float64(name, dtype):
    attention_cases.check_ranges(name, torch.device("cpu"), dtype)


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("the end of a causal sample", [CAUSAL]),
        ("two runs of a causal sample", [CAUSAL, CAUSAL]),
        ("an image whose tokens see each other", [CAUSAL, FULL, CAUSAL]),
    ],
)
def test_long_runs_need_no_mask(name, kinds):
    assert [window.kind for window in cut_windows(*attention_cases.RANGES[name])] == kinds
