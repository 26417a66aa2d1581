import re

import pytest
import torchrun


def test_the_demo_learns_to_name_digits():
    output = torchrun.run(2, "examples/digits.py")
    assert "PP warm-up" in output
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", output)[1]) > 90


def smolvlm_losses(ranks, *arguments):
    output = torchrun.run(ranks, "examples/smolvlm.py", *arguments, timeout=3600)
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]


@pytest.mark.pretrained
def test_smolvlm_has_eagers_first_five_losses():
    eager = smolvlm_losses(None, "--eager")
    assert len(eager) == 5
    assert smolvlm_losses(2, "--pp", 2) == pytest.approx(eager, rel=1e-4)
    assert smolvlm_losses(3, "--tp", 3) == pytest.approx(eager, rel=1e-4)
