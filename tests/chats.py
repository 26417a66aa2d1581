"""A tiny chat model with its processor, and conversations about coloured images."""

import json
import random

import tokenizers
import torch
import transformers as hf
from models import IMAGE_TOKEN, llava
from PIL import Image, ImageDraw

COLOURS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220)}
_SPECIAL = ["<pad>", "<s>", "</s>", "<unk>", "<user>", "<assistant>", "<system>", "<end>"]
_WORDS = [*COLOURS, "what", "colour", "is", "it", "and", "say", "yes", "?", "7", "é"]
TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}> {% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text | trim }} {% endfor %}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
QUESTION = "what colour is it ?"
SIGN_QUESTION = "Which sign is this?"


def processor(template=TEMPLATE):
    known = [*_SPECIAL, *_WORDS]
    words = [*known, *(f"word{at}" for at in range(len(known), IMAGE_TOKEN)), "<image>"]
    vocabulary = {word: at for at, word in enumerate(words)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens([*_SPECIAL, "<image>"])
    roles = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), _SPECIAL, strict=False))
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=backend, **roles)
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
    features = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return hf.LlavaProcessor(images, tokenizer, patch_size=4, chat_template=template, **features)


def save_model(folder):
    llava(layers=2, vision_layers=2, initializer_range=0.05).save_pretrained(folder)
    processor().save_pretrained(folder)
    return folder


def picture(seed):
    """Returns an image of any size, and its colour."""
    draw = random.Random(seed)
    colour = draw.choice(list(COLOURS))
    shade = tuple(channel + draw.randint(-30, 30) for channel in COLOURS[colour])
    return Image.new("RGB", (draw.randint(8, 40), draw.randint(8, 40)), shade), colour


def sign(seed):
    """Returns a shape on a ground of any size, and a name for it that no model knows yet."""
    draw = random.Random(seed)
    name, corners = draw.choice([("yield", 3), ("parking", 4), ("roundabout", 60)])
    image = Image.new("RGB", (draw.randint(120, 900), draw.randint(120, 900)), "white")
    circle = image.width / 2, image.height / 2, min(image.size) * draw.uniform(0.3, 0.45)
    ImageDraw.Draw(image).regular_polygon(
        circle, corners, fill=picture(seed + 1)[0].getpixel((0, 0))
    )
    return image, name


def sample(image, answer, question=f"<image>\n{QUESTION}"):
    turns = [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]
    return {"conversations": turns} | ({"image": image} if image else {})


def save_data(folder, count, repeats=1, draw=picture, question=QUESTION):
    """Every eighth sample has no image."""
    (folder / "images").mkdir(parents=True)
    rows = []
    for seed in range(count):
        image, name = draw(seed)
        image.save(folder / f"images/{seed}.png")
        row = sample(f"images/{seed}.png", name, f"<image>\n{question}")
        rows += [sample(None, "yes", "say yes") if seed % 8 == 7 else row] * repeats
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "data.jsonl"


@torch.no_grad()
def accuracy(model, processor, seeds=range(1000, 1012)):
    question = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    messages = [{"role": "user", "content": question}]
    prompt, right = processor.apply_chat_template(messages, add_generation_prompt=True), 0
    for image, colour in map(picture, seeds):
        inputs = processor(text=prompt, images=image, return_tensors="pt")
        answer = model.generate(**inputs, max_new_tokens=1)[0, -1:]
        right += processor.decode(answer) == colour
    return right / len(seeds)
