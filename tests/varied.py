"""Each family's tiny model, with seeded microbatches that never repeat, as real data's do not.

A microbatch has two samples and two or more images or clips. Any four seeds in a row cover
padding on the right, on the left, and none.
"""

import functools
import random

import families
import torch
from families import MEDIA_TOKEN
from models import IMAGE_TOKENS, Plain, llava
from transformers.image_processing_utils import select_best_resolution
from transformers.models.llava_next.modeling_llava_next import unpad_image

VIDEO_TOKEN, VISION_START, VISION_END = 62, 61, 60
PADDINGS = "right", "left", "none", "right"
SENSES = "sight", "sound"


class Draw(random.Random):
    """Draws the parts of one microbatch."""

    def __init__(self, seed):
        super().__init__(seed)
        self.padding = PADDINGS[seed % len(PADDINGS)]
        self.generator = torch.Generator().manual_seed(seed)

    def normal(self, *sizes):
        return torch.randn(*sizes, generator=self.generator)

    def words(self, least, most):
        return [self.randrange(3, 60) for _ in range(self.randint(least, most))]

    def counts(self):
        """How many images or clips each sample has. One of them may have none."""
        return self.choice([(a, b) for a in range(4) for b in range(4) if 2 <= a + b <= 5])

    def sample(self, spans, longest_answer):
        """The tokens and labels of a prompt with `spans` among its words, and of its answer."""
        prompt = self.words(1, 4)
        for span in spans:
            prompt += span + self.words(1, 4)
        answer = self.words(2, longest_answer)
        return prompt + answer, [-100] * len(prompt) + answer

    def text(self, counts, spans, longest_answer=12):
        """`spans` has each image's or clip's tokens, and each sample takes its count of them."""
        shares = spans[: counts[0]], spans[counts[0] :]
        samples = [self.sample(share, longest_answer) for share in shares]
        length = max(len(tokens) for tokens, _ in samples)
        rows = []
        for tokens, labels in samples:
            missing = length - len(tokens)
            if self.padding == "none":
                more = self.words(missing, missing)
                tokens, labels, missing = tokens + more, labels + more, 0
            row = torch.tensor([tokens, labels, [1] * len(tokens)])
            padding = torch.tensor([[0], [-100], [0]]).expand(3, missing)
            rows.append(torch.cat([padding, row] if self.padding == "left" else [row, padding], 1))
        names = "input_ids", "labels", "attention_mask"
        return {name: torch.stack([row[i] for row in rows]) for i, name in enumerate(names)}


def llava_microbatch(seed):
    draw = Draw(seed)
    counts = draw.counts()
    batch = draw.text(counts, [[MEDIA_TOKEN] * IMAGE_TOKENS] * sum(counts))
    return {**batch, "pixel_values": draw.normal(sum(counts), 3, 8, 8)}


def llava_next_microbatch(seed):
    """An image has an overview, and tiles of 2 by 2 patches with a newline after each row."""
    draw = Draw(seed)
    counts = draw.counts()
    sizes = [(draw.randint(6, 16), draw.randint(6, 16)) for _ in range(sum(counts))]
    spans, tiles = [], []
    for size in sizes:
        height, width = select_best_resolution(size, [(8, 16), (16, 8), (16, 16)])
        _, rows, columns = unpad_image(torch.empty(1, height // 4, width // 4), size).shape
        spans.append([MEDIA_TOKEN] * (4 + rows * (columns + 1)))
        tiles.append(draw.normal(1 + height * width // 64, 3, 8, 8))
    pixels = torch.nn.utils.rnn.pad_sequence(tiles, batch_first=True)
    return {**draw.text(counts, spans), "pixel_values": pixels, "image_sizes": torch.tensor(sizes)}


def smolvlm_microbatch(seed):
    """Small images are padded, and the sample with fewer of them gets blank ones."""
    draw = Draw(seed)
    counts = draw.counts()
    mask = torch.zeros(2, max(counts), 16, 16, dtype=torch.bool)
    for row, count in enumerate(counts):
        for index in range(count):
            mask[row, index, : 4 * draw.randint(2, 4), : 4 * draw.randint(2, 4)] = True
    pixels = draw.normal(2, max(counts), 3, 16, 16).masked_fill(~mask[:, :, None], 0)
    batch = draw.text(counts, [[MEDIA_TOKEN] * 4] * sum(counts))
    return {**batch, "pixel_values": pixels, "pixel_attention_mask": mask}


def qwen_microbatch(seed, kinds=("image",), timestamps=True, longest_answer=12):
    """With `timestamps`, words stand before each frame of a video, as from Qwen3-VL on."""
    draw = Draw(seed)
    counts = [count * len(kinds) for count in draw.counts()]
    order = list(kinds) * (sum(counts) // len(kinds))
    draw.shuffle(order)
    spans, grids = [], {kind: [] for kind in kinds}
    for kind in order:
        frames = draw.randint(1, 3) if kind == "video" else 1
        rows, columns = draw.randint(1, 4), draw.randint(2, 4)
        grids[kind].append((frames, 2 * rows, 2 * columns))
        frame = [VIDEO_TOKEN if kind == "video" else MEDIA_TOKEN] * (rows * columns)
        if kind == "video" and timestamps:
            stamped = ([*draw.words(1, 2), VISION_START, *frame, VISION_END] for _ in range(frames))
            spans.append([token for piece in stamped for token in piece])
        else:
            spans.append([VISION_START, *frame * frames, VISION_END])

    batch = draw.text(counts, spans, longest_answer)
    is_image, is_video = (batch["input_ids"] == token for token in (MEDIA_TOKEN, VIDEO_TOKEN))
    batch["mm_token_type_ids"] = is_image.int() + 2 * is_video.int()
    for kind in kinds:
        grid = batch[f"{kind}_grid_thw"] = torch.tensor(grids[kind])
        name = "pixel_values_videos" if kind == "video" else "pixel_values"
        batch[name] = draw.normal(int(grid.prod(1).sum()), 3 * 2 * 2 * 2)
    if "video" in kinds and not timestamps:
        seconds = draw.choices([0.5, 1.0, 2.0], k=len(grids["video"]))
        batch["second_per_grid_ts"] = torch.tensor(seconds)
    return batch


def gemma3_microbatch(seed):
    """Its images have LLaVA's size, and as many tokens."""
    batch = llava_microbatch(seed)
    return {**batch, "token_type_ids": (batch["input_ids"] == MEDIA_TOKEN).long()}


def qwen_audio_microbatch(seed):
    """A convolution and a pooling each halve a clip's frames."""
    draw = Draw(seed)
    counts = draw.counts()
    # The first clip is always padded, since a mask that hides nothing is another kind of call.
    frames = [draw.randint(8, 24 if clip else 20) for clip in range(sum(counts))]
    batch = draw.text(counts, [[MEDIA_TOKEN] * ((count + 1) // 4) for count in frames])
    mask = (torch.arange(24) < torch.tensor(frames)[:, None]).long()
    features = draw.normal(len(frames), 6, 24)
    return {**batch, "input_features": features, "feature_attention_mask": mask}


def vit_gpt2_microbatch(seed):
    """The model takes one image of one size for each sample, so only the text varies."""
    return families.vit_gpt2_microbatch(seed, length=Draw(seed).randint(6, 40))


def plain_microbatch(seed):
    """The model has no mask, so padding shows only in the labels."""
    draw = Draw(seed)
    length = draw.randint(6, 30)
    text = torch.randint(0, 20, (2, length), generator=draw.generator)
    labels = text.clone()
    labels[:, : draw.randint(1, 3)], labels[0, length - draw.randint(0, 2) :] = -100, -100
    media = {name: draw.normal(2, draw.randint(2, 12), 6) for name in SENSES}
    return {"text": text, "labels": labels, **media}


def _qwen(*kinds, **options):
    return functools.partial(qwen_microbatch, kinds=kinds, **options)


FAMILIES = {
    "LLaVA": (llava, llava_microbatch),
    "LLaVA-NeXT": (families.llava_next, llava_next_microbatch),
    "SmolVLM": (families.smolvlm, smolvlm_microbatch),
    "Qwen2.5-VL": (families.qwen_vl, _qwen("image")),
    "Qwen2.5-VL video": (families.qwen_vl, _qwen("video", timestamps=False)),
    "Qwen3-VL": (families.qwen3_vl, _qwen("image")),
    "Qwen3-VL video": (families.qwen3_vl, _qwen("video")),
    "Qwen3-VL images and video": (families.qwen3_vl, _qwen("image", "video")),
    "Qwen3.5": (families.qwen3_5, _qwen("image", longest_answer=230)),
    "Gemma 3": (families.gemma3, gemma3_microbatch),
    "Qwen2-Audio": (families.qwen_audio, qwen_audio_microbatch),
    "ViT and GPT-2": (families.vit_gpt2, vit_gpt2_microbatch),
    "plain": (functools.partial(Plain, SENSES), plain_microbatch),
}
