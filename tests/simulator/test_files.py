"""Job and plan files, as people save them."""

import codecs
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from mixtures import qwen3_5_moe

from optimus_fx import OptimusError, Parallel, Plan, PlanError
from optimus_fx.simulator.job_file import read_job
from optimus_fx.simulator.simulation import simulate

EXAMPLES = Path(__file__).parents[2] / "examples" / "jobs"
JOB = """\
[cluster]
gpu = "h100-80gb"
gpus = 16
network_bandwidth = 50e9
[llm]
layers = 8
hidden = 1024
heads = 8
[[encoders]]
preset = "vit-3b"
tokens = 256
[batch]
global = 32
microbatch = 2
[plan]
llm = { pp = 2, tp = 2 }
encoder = { vit-3b = { pp = 2 } }
schedule = "zero-bubble"
sequence_parallel = true
memory_limit = 85899345920
"""


@pytest.fixture
def read(tmp_path):
    def read(content, reader=read_job):
        path = tmp_path / "job.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return reader(path)

    return read


def test_a_job_reads_as_written(read):
    job = read(JOB)
    assert (job.cluster.gpus, job.cluster.network_bandwidth, job.batch) == (16, 50e9, 32)
    assert (job.llm.mlp, job.llm.tokens, job.encoders["vit-3b"].hidden) == (4096, 2048, 2304)
    assert job.plan == Plan(
        llm=Parallel(pp=2, tp=2),
        encoder={"vit-3b": Parallel(pp=2)},
        schedule="zero-bubble",
        sequence_parallel=True,
        memory_limit=80 << 30,
    )


@pytest.mark.parametrize(
    "variant",
    [
        codecs.BOM_UTF8 + JOB.encode(),
        JOB.replace("\n", "\r\n"),
        JOB.replace("\n", "\r"),
        JOB.encode("utf-16"),
        f"# café\n{JOB}".encode("cp1252"),
        JOB.upper(),
        JOB.replace("zero-bubble", "Zero_Bubble").replace("sequence_parallel", "Sequence-Parallel"),
        JOB.replace("true", "True"),
        JOB.replace("gpus = 16", 'gpus = "16"').replace("layers = 8", "layers = 8.0"),
        JOB.replace("[[encoders]]", "[encoders]"),
        *(
            JOB.replace("85899345920", size)
            for size in ('"80GB"', '"80 GiB"', '"80gb"', "80GB", "80 GiB # each")
        ),
        *(
            JOB.replace("50e9", rate)
            for rate in ('"50 GB/s"', '"400 Gb/s"', '"400Gbps"', '"400 Gbit/s"')
        ),
    ],
    ids=lambda _: "",
)
def test_a_job_as_people_save_it_reads_the_same(read, variant):
    assert read(variant) == read(JOB)
    assert read(variant, Plan.load).memory_limit == 80 << 30


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("hidden =", "hiden =", "llm.hiden is not a known key. Did you mean 'hidden'"),
        ("[batch]", "[bacth]", "Did you mean 'batch'"),
        ("tp = 2 }", "tp = 2, xp = 2 }", "plan.llm.xp is not a known key"),
        ("h100-80gb", "h100", "Did you mean 'h100-80gb'"),
        ("vit-3b = {", "vit-3 = {", "Did you mean 'vit-3b'"),
        ("gpus = 16", "gpus = 16\nGPUs = 8", "cluster.gpus is given twice"),
        ("gpus = 16", "", "cluster.gpus is missing"),
        ("gpus = 16", "gpus = 1.5", "whole number"),
        ("gpus = 16", "gpus = true", "whole number"),
        ("gpus = 16", "gpus = nan", "whole number"),
        ("gpus = 16", "gpus = 18", "multiple of 4 ranks.*Change cluster.gpus"),
        ("gpus = 16", "gpus = 2_000_000", "the limit is 1,048,576"),
        ("layers = 8", "layers = 100000", "the limit is 2,048"),
        ("global = 32", "global = 16000000", "the limit is 140,000"),
        ("global = 32", "global = 30", "not a multiple of 4 replicas"),
        ("heads = 8", "heads = 7", "does not divide hidden"),
        ("heads = 8", "heads = 1", r"Use tp in \[1\]"),
        ("layers = 8", "layers = 1", "Use pp=1 or less"),
        ("85899345920", "80", 'such as "80 GiB"'),
        ("85899345920", '"1 GiB"', "needs .* of encoder gradients.*larger pp or tp for an encoder"),
        ("50e9", "50", "400 Gbit/s"),
        ("[cluster]", "version = 2\n[cluster]", "format version 2"),
        ("[llm]", "[llm", "not valid TOML.*line 5"),
        ("[plan]", "[plan]\nmicrobatches = 3", "must be batch.global"),
        ("[plan]", "[plan]\n" + "#" * 2**20, "larger than the limit"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_job_is_refused_with_its_cause(read, right, wrong, message):
    with pytest.raises(OptimusError, match=message):
        simulate(read(JOB.replace(right, wrong)))


def test_a_profile_replaces_only_the_rates_that_it_has(tmp_path):
    job, profile = EXAMPLES / "llava-7b.toml", tmp_path / "profile.toml"
    profile.write_text('version = 1\n[cluster]\ngpu = "mine"\nmemory_bandwidth = "2 TB/s"')
    expected = replace(read_job(job).cluster, gpu="mine", memory_bandwidth=2e12)
    assert read_job(job, profile=profile).cluster == expected
    for text, message in [
        ("version = 2\n[cluster]", "version"),
        ("[cluster]\npeak_flop = 1e12", "Did you mean 'peak_flops'"),
        ("[cluster]\npeak_flops = -1", "peak_flops"),
        ("", "cluster"),
    ]:
        profile.write_text(text)
        with pytest.raises(OptimusError, match=message) as refusal:
            read_job(job, profile=profile)
        assert "profile.toml" in str(refusal.value)


def test_shapes_come_from_a_hugging_face_folder(read, tmp_path):
    text = hf.LlamaConfig(
        num_hidden_layers=3,
        hidden_size=64,
        num_attention_heads=4,
        num_key_value_heads=2,
        intermediate_size=96,
        vocab_size=100,
    )
    hf.LlavaConfig(text_config=text).save_pretrained(tmp_path / "llava")
    job = read(
        '[cluster]\ngpu = "a100-80gb"\ngpus = 8\n[llm]\nmodel = "llava"\n'
        '[[encoders]]\nmodel = "llava"\nlayers = 23\n[batch]\nglobal = 8'
    )
    with torch.device("meta"):
        layer = hf.LlamaModel(text).layers[0]
    assert job.llm.layer_parameters == sum(p.numel() for p in layer.parameters() if p.dim() > 1)
    tower = job.encoders["encoder"]
    assert (job.llm.layers, tower.layers, tower.hidden, tower.tokens) == (3, 23, 1024, 576)


def test_the_examples_read():
    jobs = {path.stem: read_job(path) for path in EXAMPLES.glob("*.toml")}
    assert len(jobs) == 14
    assert jobs["strong-3072"].llm.layer_parameters * 96 == pytest.approx(175e9, rel=0.01)
    assert jobs["weak-64"].llm.layer_parameters * 80 == pytest.approx(70e9, rel=0.03)
    assert jobs["qwen3-vl-235b-a22b"].llm.layer_parameters * 94 == pytest.approx(21e9, rel=0.02)


def test_experts_come_from_a_hugging_face_folder(read, tmp_path):
    (model := qwen3_5_moe()).config.save_pretrained(tmp_path / "mixture")
    text = '[cluster]\ngpu = "a100-80gb"\ngpus = 8\n[batch]\nglobal = 8\n[llm]\nmodel = "mixture"\n'
    llm, mlp = read(text).llm, model.model.language_model.layers[0].mlp
    assert (llm.experts, llm.hidden, llm.mlp) == mlp.experts.down_proj.shape
    assert (llm.experts_per_token, llm.shared_mlp, llm.head_dim) == (2, 16, 8)
    with pytest.raises(OptimusError, match="experts_per_token must be given, from 1 to 4"):
        read(text + "experts_per_token = 5")
    with pytest.raises(OptimusError, match=r"has 4 experts. Use ep in \[1, 2, 4\]"):
        simulate(read(text + "[plan]\nllm = { ep = 8 }"))


parallels = st.builds(Parallel, st.none() | st.integers(1, 9), st.integers(1, 9), st.integers(1, 9))
paths = st.sampled_from(["model.Vision_Tower", "model.vision_tower", "tp", "dp", "é.0"])


@given(
    st.builds(
        Plan,
        llm=st.none() | parallels,
        encoder=st.none() | parallels | st.dictionaries(paths, st.none() | parallels, min_size=1),
        encoder_modules=st.none() | st.lists(paths),
        microbatches=st.integers(1, 99),
        schedule=st.sampled_from(["auto", "interleaved", "zero-bubble"]),
        chunks=st.none() | st.integers(1, 9),
        recompute=st.sampled_from(["auto", "none", "full"]),
        sequence_parallel=st.booleans(),
        dtype=st.sampled_from([None, torch.bfloat16, torch.float32]),
        memory_limit=st.none() | st.integers(1, 2**40) | st.just(80 << 30),
    )
)
def test_a_saved_plan_loads_equal(tmp_path_factory, plan):
    path = tmp_path_factory.mktemp("plans") / "plan.toml"
    plan.save(path)
    assert Plan.load(path) == plan


def test_a_plan_file_of_version_1_loads(read):
    content = """version = 1
        [plan]
        llm = { dp = 48, pp = 16, tp = 4 }
        encoder.model.vision_tower = { tp = 4 }
        chunks = "auto"
    """
    encoder = {"model.vision_tower": Parallel(tp=4)}
    assert read(content, Plan.load) == Plan(llm=Parallel(48, 16, 4), encoder=encoder)


def test_a_plan_that_cannot_be_read_or_written_is_refused(tmp_path):
    with pytest.raises(PlanError, match="cannot be read"):
        Plan.load(tmp_path / "none.toml")
    with pytest.raises(PlanError, match="cannot be written"):
        Plan().save(tmp_path / "none" / "plan.toml")


@given(st.text(st.characters(categories=["L", "N", "S"]), min_size=1, max_size=12))
def test_a_name_in_utf_8_is_never_taken_for_another_encoding(tmp_path_factory, name):
    path, plan = tmp_path_factory.mktemp("plans") / "plan.toml", Plan(encoder_modules=[name])
    plan.save(path)
    assert Plan.load(path) == plan
