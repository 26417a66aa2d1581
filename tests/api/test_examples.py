import re

import pytest
import torchrun


def test_the_demo_learns_to_name_digits():
    output = torchrun.run(2, "examples/digits.py")
    assert "PP warm-up" in output
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", output)[1]) > 90


def test_a_graph_encoder_is_found_and_learns_graphs_of_any_size():
    output = torchrun.run(2, "examples/graphs.py")
    # Measured times choose between two copies of the encoder and two stages of one.
    assert re.search(r"^encoder +(2 +1|1 +2) +1 ", output, re.M) and "opaque" not in output
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", output)[1]) > 90


def losses_in(output):
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]


@pytest.mark.pretrained
def test_three_joined_models_have_eagers_losses_with_their_encoders_cached():
    eager = losses_in(torchrun.run(None, "examples/see_and_hear.py", "--eager"))
    output = torchrun.run(2, "examples/see_and_hear.py", "--pp", 2)
    assert len(eager) == 6 and max(eager[-2:]) < min(eager[:2])
    assert losses_in(output) == pytest.approx(eager, rel=1e-4)
    assert int(re.search(r"Encoder cache: (\d+)%", output)[1]) >= 67


@pytest.mark.pretrained
def test_smolvlm_has_eagers_first_five_losses_and_generates_from_its_export(tmp_path):
    def run(ranks, *arguments):
        return torchrun.run(ranks, "examples/smolvlm.py", "--output", tmp_path, *arguments)

    eager = losses_in(run(None, "--eager"))
    assert len(eager) == 5
    saving = "--checkpoint", tmp_path / "run", "--save-every", 3
    output = run(2, "--pp", 2, *saving)
    assert losses_in(output) == pytest.approx(eager, rel=1e-4)
    assert output.partition("and answers:")[2].strip()
    assert losses_in(run(3, "--tp", 3, *saving)) == pytest.approx(eager[3:], rel=1e-4)
