"""Small images and clips, and processors loaded or put together by transformers alone."""

import base64
import functools
import io
import json
from unittest import mock

import numpy as np
import soundfile
from PIL import Image

from harness.models import ON_OLDEST_TRANSFORMERS, SMOL
from harness.old_packages import pillow_processor

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
VIT = "google/vit-base-patch16-224"
WAV2VEC = "facebook/wav2vec2-base-960h"
WHISPER = "openai/whisper-tiny"

# Tiles of the model's own size, but at most five of them an image.
FEW_TILES = {"size": {"longest_edge": 1024}}
ONE_TILE = {"do_image_splitting": False, "size": {"longest_edge": 512}}

_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}{{ part.text if part.type == 'text' else 'MEDIA' }}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
)


@functools.cache
def processor(name):
    """Shared between tests, so do not change it."""
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(name)


def _tokenizer(tokens, base=SMOL, **options):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(base, extra_special_tokens=tokens, **options)


def _saved(kind, folder, *parts, media, **options):
    """Without torchvision there is no video processor, so its place stays empty."""
    with mock.patch.object(kind, "check_argument_for_proper_class"):
        made = kind(*parts, chat_template=_TEMPLATE.replace("MEDIA", media), **options)
    made.tokenizer.save_pretrained(folder)
    (folder / "processor_config.json").write_text(made.to_json_string())
    (folder / "chat_template.jinja").write_text(made.chat_template)
    return made


def qwen_vl(folder, base=SMOL):
    """It concatenates patches, and has a tensor with a value for each token."""
    from transformers import Qwen2VLProcessor

    tokens = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
    parts = (
        pillow_processor("Qwen2VLImageProcessor")(),
        _tokenizer(tokens, base, padding_side="left"),
        None,
    )
    return _saved(Qwen2VLProcessor, folder, *parts, media="".join(tokens[:3]))


def gemma(folder):
    """Its placeholder is not its image token, and it marks those in token_type_ids."""
    from transformers import Gemma3Processor

    tokens = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>"}
    parts = (
        pillow_processor("Gemma3ImageProcessor")(size={"height": 64, "width": 64}),
        _tokenizer(tokens),
    )
    return _saved(Gemma3Processor, folder, *parts, media="<boi>", image_seq_length=16)


def llava_next(folder):
    """It concatenates images and pads their patches."""
    from transformers import LlavaNextProcessor

    images = pillow_processor("LlavaNextImageProcessor")(
        size={"shortest_edge": 56},
        crop_size={"height": 56, "width": 56},
        image_grid_pinpoints=[[56, 112], [112, 56], [112, 112], [168, 56], [56, 168]],
    )
    parts = (
        images,
        _tokenizer({"image_token": "<image>"}, add_bos_token=True, bos_token="<repo_name>"),
    )
    options = {"patch_size": 14, "vision_feature_select_strategy": "full"}
    return _saved(LlavaNextProcessor, folder, *parts, media="<image>", **options)


def mllama(folder):
    """It pads with more than one value."""
    from transformers import MllamaProcessor

    parts = (
        pillow_processor("MllamaImageProcessor")(size={"height": 28, "width": 28}),
        _tokenizer(["<|image|>"]),
    )
    return _saved(MllamaProcessor, folder, *parts, media="<|image|>")


def janus(folder):
    """It pads on the left, whatever its tokenizer says."""
    from transformers import JanusProcessor

    tokens = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>"}
    parts = (
        pillow_processor("JanusImageProcessor")(size={"height": 32, "width": 32}),
        _tokenizer(tokens),
    )
    return _saved(JanusProcessor, folder, *parts, media="<soft>", num_image_tokens=4)


def kosmos(folder):
    """It needs torch, and has no chat template."""
    from transformers import Kosmos2_5Processor

    tokenizer = _tokenizer({"boi_token": "<image>", "eoi_token": "</image>", "image_token": "<s>"})
    made = Kosmos2_5Processor(
        pillow_processor("Kosmos2_5ImageProcessor")(), tokenizer, num_image_tokens=4
    )
    made.tokenizer.chat_template = None
    made.save_pretrained(folder)
    return made


def qwen_audio(folder):
    from transformers import Qwen2AudioProcessor, WhisperFeatureExtractor

    tokens = ["<|audio_bos|>", "<|AUDIO|>", "<|audio_eos|>"]
    parts = (WhisperFeatureExtractor(chunk_length=3), _tokenizer(tokens))
    return _saved(Qwen2AudioProcessor, folder, *parts, media="".join(tokens))


def without_torch_features():
    """Whisper's features as a process without torch computes them."""
    target = "transformers.models.whisper.feature_extraction_whisper.is_torch_available"
    return mock.patch(target, return_value=False)


def picture(seed, width=96, height=64):
    noise = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(noise)


def image_bytes(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def tone(hertz, seconds=0.5, rate=16_000):
    return (np.sin(np.arange(int(seconds * rate)) * 2 * np.pi * hertz / rate) / 2).astype("f4")


def wav_bytes(samples, rate=16_000):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, "FLOAT", format="WAV")
    return file.getvalue()


def data_url(data, kind="image/png"):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def chat(*contents):
    """Turns of user and assistant. A content is a list of texts and ready parts."""
    return [
        {
            "role": ("user", "assistant")[at % 2],
            "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts],
        }
        for at, parts in enumerate(contents)
    ]


def shown(image):
    return {"type": "image", "image": image}


def own_batch(reference, chats, **options):
    """What the processor itself makes of these chats together."""
    options = {"text_kwargs": {"padding": True}, **options}
    given = {"processor_kwargs": options}
    if ON_OLDEST_TRANSFORMERS:
        given = options.pop("text_kwargs") | options
    return reference.apply_chat_template(
        chats, tokenize=True, return_dict=True, return_tensors="np", **given
    )


def whisper_batch(clips, texts):
    reference = processor(WHISPER)
    with without_torch_features():
        features = reference(audio=clips, sampling_rate=16_000, return_tensors="np")
    return {
        **features,
        "labels": reference(text=texts, padding=True, return_tensors="np").input_ids,
    }


def assert_same(batch, expected):
    assert sorted(batch) == sorted(expected)
    for name, tensor in expected.items():
        ours = np.asarray(batch[name])
        assert (name, ours.dtype, ours.shape) == (name, tensor.dtype, tensor.shape)
        assert np.array_equal(ours, tensor), name


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
