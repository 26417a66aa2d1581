"""Data files: their forms, their labels, and what is said of a bad one."""

import base64
import functools
import http.server
import io
import json
import threading
import tracemalloc

import chats
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from chats import QUESTION, sample
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from optimus_fx.data import images, rows
from optimus_fx.data.affinity import AffinitySampler
from optimus_fx.data.encoding import Encoder
from optimus_fx.data.table import open_table, report, try_samples, write_table
from optimus_fx.errors import DataError

PROCESSOR = chats.processor()


@pytest.fixture
def folder(tmp_path):
    chats.picture(0)[0].save(tmp_path / "a.png")
    return tmp_path


def encoded(path, max_length=64, may_fetch=False, processor=PROCESSOR):
    encoder, target = Encoder(processor, max_length), path.with_suffix(".arrow")
    problems = write_table(path, target, path.parent, may_fetch)
    table = open_table(target)
    report([problems, try_samples(table, range(len(table)), encoder, workers=0)])
    return encoder(list(table))


def saved(folder, *samples):
    (path := folder / "data.jsonl").write_text("\n".join(map(json.dumps, samples)))
    return path


def labelled(batch, row=0):
    return PROCESSOR.decode([label for label in batch["labels"][row].tolist() if label >= 0])


def messages(*contents):
    roles = ["user", "assistant"] * len(contents)
    return {"messages": [{"role": x, "content": y} for x, y in zip(roles, contents, strict=False)]}


def typed(image):
    return messages([image, {"type": "text", "text": QUESTION}], [{"type": "text", "text": "red"}])


FORMS = {
    "LLaVA": sample("a.png", "red"),
    "tags": messages(f"<image>{QUESTION}", "red") | {"images": ["a.png"]},
    "typed": typed({"type": "image", "image": "a.png"}),
    "typed, with a list": typed({"type": "image"}) | {"images": ["a.png"]},
    "OpenAI": typed({"type": "image_url", "image_url": {"url": ".\\a.png"}}),
}
WRITERS = {
    "JSONL": lambda path, x: path.write_text("\r\n\r\n".join(map(json.dumps, x)), "utf-8-sig"),
    "JSON": lambda path, x: path.write_text(json.dumps(x, indent=2), "utf-16"),
    "Parquet": lambda path, x: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(x), path),
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_and_format_gives_the_processors_own_batch(form, writer, folder):
    WRITERS[writer](folder / "data", [FORMS[form]] * 2)
    batch = encoded(folder / "data")
    text = f"<user> <image> {QUESTION} <end> <assistant> red <end>"
    expected = PROCESSOR(text=[text] * 2, images=[chats.picture(0)[0]] * 2, return_tensors="pt")
    assert all(batch[name].equal(field) for name, field in expected.items())
    assert labelled(batch, 1) == "red <end>"


def test_images_may_lie_in_the_file(folder):
    data = (folder / "a.png").read_bytes()
    WRITERS["Parquet"](folder / "data", [sample({"bytes": data, "path": "gone.png"}, "red")])
    inline = saved(
        folder, sample(f"data:image/png;base64,{base64.b64encode(data).decode()}", "red")
    )
    assert encoded(folder / "data")["pixel_values"].equal(encoded(inline)["pixel_values"])


def test_only_the_assistants_turns_have_labels(folder):
    long = messages("say red <image>", "red", "<image>and red <end> ?", " blue é ", "say 7", 7)
    path = saved(folder, long | {"images": ["a.png"] * 2, "system": "red"}, messages("say", "yes"))
    batch = encoded(path)
    assert [labelled(batch), labelled(batch, 1)] == ["red <end> blue é <end> 7 <end>", "yes <end>"]
    before = batch["input_ids"][0, :-1][
        (batch["labels"][0] >= 0).diff() & (batch["labels"][0, 1:] >= 0)
    ]
    assert PROCESSOR.decode(before) == " ".join(["<assistant>"] * 3)
    assert labelled(encoded(path, max_length=26)) == "red <end> blue"
    endless = chats.processor(chats.TEMPLATE.replace("<end>", ""))
    assert labelled(encoded(path, processor=endless), 1) == "yes </s>"


def test_every_bad_sample_is_reported_by_its_line(folder, monkeypatch):
    monkeypatch.setattr(images, "MAX_IMAGE_PIXELS", 10_000)
    Image.new("RGB", (101, 100)).save(folder / "large.png")
    Image.effect_noise((64, 64), 50).save(cut := io.BytesIO(), "JPEG")
    (folder / "cut.jpg").write_bytes(cut.getvalue()[:-500])
    (folder / "page.png").write_text("<html>")
    bad = {
        "gone.png is missing": sample("gone.png", "red"),
        "cut.jpg is broken": sample("cut.jpg", "red"),
        "page.png is broken": sample("page.png", "red"),
        "101x100, is over 10,000 pixels": sample("large.png", "red"),
        "0 <image> tags or places for an image, and 1 images": sample("a.png", "red", "what"),
        "1 <image> tags or places for an image, and 0 images": sample(None, "red"),
        "too many to keep its images": sample("a.png", "red", "it " * 62 + "<image>"),
        "too many to keep an answer": sample("a.png", "red", "<image>" + "it " * 62),
        "pass --fetch-urls": sample("http://127.0.0.1:9/a.png", "red"),
        "the assistant says nothing": sample("a.png", " "),
        "the role 'judge'": {"messages": [{"role": "judge", "content": "yes"}]},
        '"video"': sample("a.png", "red") | {"video": "a.mp4"},
        "the limit is 1,048,576": sample("a.png", "red " * 300_000),
        "must be an object": "red",
    }
    with pytest.raises(DataError) as refusal:
        encoded(saved(folder, sample("a.png", "red"), *bad.values()))
    heading, *lines = str(refusal.value).splitlines()
    assert heading == f"{len(bad)} samples cannot be trained on:"
    for number, (line, cause) in enumerate(zip(lines, bad, strict=True), start=2):
        assert f"data.jsonl, line {number}: " in line and cause in line


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "has no samples"),
        (b'{"a": 1}\n{"a": 1,,}\n{"a": 1}', "line 2: not valid JSON"),
        (b'[\n{"a": 1},\n', "line 3: the file ends before"),
        (b'{"a": "caf\xe9"}', "Save it as JSON or JSONL in UTF-8"),
        (b"PAR1 and no more", "damaged Parquet"),
        (b'\n{"a": "' + b"x" * 300_000, "line 2: the sample is over 100,000 characters"),
        (b'{"a":' * 10_000, "line 1: not readable as JSON"),
    ],
    ids=range(7),
)
def test_a_bad_file_names_its_cause(content, complaint, folder, monkeypatch):
    monkeypatch.setattr(rows, "MAX_ROW_CHARACTERS", 100_000)
    (folder / "data").write_bytes(content)
    with pytest.raises(DataError, match=complaint):
        encoded(folder / "data")


VALUES = st.recursive(st.text() | st.floats(allow_nan=False) | st.booleans(), st.lists)


@given(st.lists(st.dictionaries(st.text(), VALUES, max_size=2), max_size=4), st.integers(1, 9))
def test_rows_are_the_same_wherever_a_read_stops(values, chunk):
    text = json.dumps(values, indent=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows, "_READ_AHEAD", chunk)
        read = list(rows._JsonRows(io.StringIO(text), "data"))
    assert [row for _, row in read] == values
    assert all(text.split("\n")[int(place.split()[1]) - 1].startswith(" {") for place, _ in read)


def test_memory_does_not_grow_with_a_json_array(folder):
    def peak(count):
        (folder / "data").write_text(json.dumps([sample(None, "red " * 100, "what")] * count))
        tracemalloc.start()
        write_table(folder / "data", folder / "table", folder, False)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(9000) < 1.2 * peak(3000)


def test_a_url_is_fetched_only_if_asked(folder):
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    handler = functools.partial(Handler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        path = saved(folder, sample(f"http://127.0.0.1:{server.server_port}/a.png", "red"))
        with pytest.raises(DataError, match="is a URL"):
            encoded(path)
        assert not asked
        assert len(encoded(path, may_fetch=True)["pixel_values"]) == 1 and asked == ["/a.png"]
        server.shutdown()


@given(st.lists(st.integers(0, 9), min_size=1, max_size=60), st.integers(1, 3), st.integers(1, 3))
def test_the_caches_order_has_every_sample_once(keys, lanes, width):
    sampler = AffinitySampler(np.array(keys), lanes * width, width, seed=0)
    assert sorted(sampler) == list(range(len(keys)))


def test_an_image_stays_in_its_lane_and_no_step_repeats_it():
    keys = np.repeat(np.arange(1, 25), 5)
    sampler, lanes, orders = AffinitySampler(keys, 6, 2, seed=0), set(), []
    for epoch in range(2):
        sampler.set_epoch(epoch)
        orders.append(list(sampler))
        steps = keys[orders[-1]].reshape(-1, 3, 2)
        assert all(len(set(step.ravel())) == 6 for step in steps)
        lanes |= {(lane, *pair) for step in steps for lane, pair in enumerate(step)}
    assert len(lanes) == 12 and orders[0] != orders[1]


def test_a_setting_outranks_the_processors_own_default_for_each_call(folder, monkeypatch):
    processor = chats.processor()
    processor.image_processor.do_normalize = False
    call = type(processor).__call__
    monkeypatch.setattr(
        type(processor), "__call__", lambda self, **x: call(self, **{"do_normalize": True} | x)
    )
    write_table(saved(folder, FORMS["LLaVA"]), folder / "table", folder, False)
    batch = Encoder(processor, 64, ["do_normalize"])(list(open_table(folder / "table")))
    assert batch["pixel_values"].min() >= 0
