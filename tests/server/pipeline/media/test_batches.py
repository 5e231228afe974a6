"""Batches equal what each kind of processor makes of the same records together."""

import numpy as np
import pytest
import soundfile
import soxr
import torch
from PIL import Image

from calibfeed import InvalidRequest, Source
from harness import media
from harness.media import (
    SMOLVLM,
    WHISPER,
    assert_same,
    chat,
    own_batch,
    picture,
    shown,
    tone,
    whisper_batch,
)

CHATS = [
    chat([shown(picture(0)), "What is it?"], ["Noise."]),
    chat(["No picture here."], ["Indeed there is none, and this answer is long enough."]),
    chat(["These: ", shown(picture(1, 60, 200)), " and ", shown(picture(2, 120, 120))], ["Two."]),
    chat(["First."], ["Yes?"], [shown(picture(3, 200, 60))], ["Wide."]),
    chat(["Words."], ["More."]),
    chat(["Only words."], ["Again."]),
]
RECORDS = [{"messages": messages} for messages in CHATS]


def assert_batches(dataset, expected, count, sizes=(1, 2, 3)):
    for size in sizes:
        starts = range(0, count, size)
        for start, batch in zip(starts, dataset.numpy(batch_size=size), strict=True):
            assert_same(batch, expected(slice(start, start + size)))


@pytest.mark.parametrize(
    "make",
    [
        media.qwen_vl,
        pytest.param(media.gemma, marks=pytest.mark.slow),
        pytest.param(media.llava_next, marks=pytest.mark.slow),
    ],
)
def test_processors_that_concatenate(prepare, tmp_path, make):
    reference = make(tmp_path)
    dataset = prepare(RECORDS, tmp_path)
    assert_batches(dataset, lambda rows: own_batch(reference, CHATS[rows]), len(CHATS))


def test_rules_that_were_found_without_rows_of_text_are_not_used_with_them(prepare, tmp_path):
    reference = media.qwen_vl(tmp_path)
    for chats in (CHATS[2:4], CHATS[1:3]):
        dataset = prepare([{"messages": chat} for chat in chats], tmp_path, seq_len=2000)
        assert_batches(dataset, lambda rows, chats=chats: own_batch(reference, chats[rows]), 2)


@pytest.mark.slow
def test_a_processor_that_stacks_and_pads(prepare):
    dataset = prepare(RECORDS, SMOLVLM, processor_kwargs=media.FEW_TILES)
    reference = media.processor(SMOLVLM)
    assert_batches(
        dataset, lambda rows: own_batch(reference, CHATS[rows], **media.FEW_TILES), len(CHATS)
    )


@pytest.mark.slow
def test_a_way_of_batching_that_cannot_be_repeated_leaves_batches_of_one(prepare, tmp_path):
    reference = media.mllama(tmp_path)
    chats = [CHATS[0], CHATS[2]]
    dataset = prepare([{"messages": messages} for messages in chats], tmp_path)
    assert_batches(dataset, lambda rows: own_batch(reference, chats[rows]), 2, sizes=[1])
    with pytest.raises(InvalidRequest, match=r"aspect_ratio_mask.*Use batch_size=1"):
        dataset.numpy(batch_size=2)


@pytest.mark.slow
def test_a_processor_s_own_padding_side_holds(prepare, tmp_path):
    reference, chats = media.janus(tmp_path), [CHATS[0], CHATS[3]]
    [batch] = prepare([{"messages": messages} for messages in chats], tmp_path).numpy(batch_size=2)
    assert_same(batch, own_batch(reference, chats))
    assert (reference.tokenizer.padding_side, batch["attention_mask"][0, 0]) == ("right", 0)


@pytest.mark.slow
def test_a_processor_that_needs_torch_gets_it(prepare, tmp_path):
    reference = media.kosmos(tmp_path)
    [batch] = prepare([{"image": picture(0), "caption": "Noise."}], tmp_path).numpy()
    own = reference(text=["Noise."], images=[[picture(0)]], return_tensors="pt")
    assert_same(batch, {name: tensor.numpy() for name, tensor in own.items()})


@pytest.mark.slow
def test_chats_with_audio_parts(prepare, tmp_path):
    reference = media.qwen_audio(tmp_path)
    clips = [tone(440), tone(880, 1.2), tone(220, 0.3)]

    def chats(parts):
        return [chat([parts[0], "Hm?"], ["A."]), chat(["Hi."], ["Ho."]), chat(parts[1:], ["Two."])]

    encoded = [media.data_url(media.wav_bytes(clip)).partition(",")[2] for clip in clips]
    sent = [{"type": "input_audio", "input_audio": {"data": data}} for data in encoded]
    dataset = prepare([{"messages": messages} for messages in chats(sent)], tmp_path)
    own = chats([{"type": "audio", "audio": clip} for clip in clips])
    with media.without_torch_features():
        assert_batches(dataset, lambda rows: own_batch(reference, own[rows]), 3)


def test_whisper_takes_features_and_labels(prepare):
    clips, texts = [tone(440), tone(880, 2), tone(220, 1)], ["One.", "Two and three.", "Four"]
    rows = [{"audio": media.wav_bytes(c), "text": t} for c, t in zip(clips, texts, strict=True)]
    dataset = prepare(rows, WHISPER)
    assert_batches(dataset, lambda rows: whisper_batch(clips[rows], texts[rows]), 3)

    [batch] = dataset.numpy(batch_size=3, extra_columns=["labels"])
    own = media.processor(WHISPER)(text=texts, padding=True, return_tensors="np")
    assert np.array_equal(batch["labels"], np.where(own.attention_mask, own.input_ids, -100))


def test_dtype_casts_only_floating_tensors(prepare, qwen):
    folder, reference = qwen
    [batch] = prepare(RECORDS, folder).loader(batch_size=6, dtype=torch.bfloat16)
    expected = torch.from_numpy(own_batch(reference, CHATS)["pixel_values"]).to(torch.bfloat16)
    assert torch.equal(batch.pop("pixel_values"), expected)
    assert {tensor.dtype for tensor in batch.values()} == {torch.int64}


def test_the_loader_s_padding_side_moves_every_tensor_of_tokens(prepare, qwen):
    folder, reference = qwen
    [batch] = prepare(RECORDS, folder).numpy(batch_size=6, padding_side="right")
    text_kwargs = {"padding": True, "padding_side": "right"}
    assert_same(batch, own_batch(reference, CHATS, text_kwargs=text_kwargs))


def test_batches_that_are_held_or_written_to_do_not_affect_others(prepare, qwen):
    folder, reference = qwen
    chats = [chat([shown(picture(seed, 560, 560))]) for seed in range(3)]
    loader = prepare([{"messages": messages} for messages in chats], folder).loader()
    corners = [batch["pixel_values"][:2] for batch in loader]
    for batch in loader:
        batch["pixel_values"].zero_()
    for corner, batch, messages in zip(corners, loader, chats, strict=True):
        expected = own_batch(reference, [messages])
        assert_same(batch, expected)
        assert np.array_equal(corner, expected["pixel_values"][:2])


@pytest.mark.parametrize("collate", ["flatten", "truncate"])
def test_collations_that_would_part_images_from_their_tokens_are_refused(prepare, qwen, collate):
    with pytest.raises(InvalidRequest, match=f"collate='{collate}' would part"):
        prepare(RECORDS, qwen[0]).numpy(collate=collate)


@pytest.mark.slow
def test_smolvlm_runs_on_real_photographs(prepare, data_dir):
    from transformers import AutoModelForImageTextToText

    paths = sorted(path for path in (data_dir / "images").iterdir() if path.suffix != ".json")
    chats = [chat([shown(Image.open(path)), "What is it?"], [path.stem]) for path in paths]
    rows = [
        {"messages": chat(["<image>What is it?"], [path.stem]), "images": [path]} for path in paths
    ]
    reference = media.processor(SMOLVLM)
    dataset = prepare(rows, SMOLVLM)
    assert_batches(dataset, lambda rows: own_batch(reference, chats[rows]), 5, sizes=[1, 3])
    # The processor's own tensors take 68 MB for the smallest of these.
    assert dataset.manifest["files"]["table.arrow"]["size"] < len(paths) * 68e6 / 5

    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype="float32")
    small = prepare(rows[:3], SMOLVLM, processor_kwargs=media.ONE_TILE)
    for size in (1, 3):
        batch = next(iter(small.loader(batch_size=size, dtype=model.dtype)))
        with torch.no_grad():
            logits = model(**batch).logits
        assert logits.shape[:2] == batch["input_ids"].shape
        assert logits.isfinite().all()


@pytest.mark.slow
def test_whisper_runs_on_a_folder_of_real_speech(prepare, data_dir):
    from transformers import WhisperForConditionalGeneration

    lines = (data_dir / "audio" / "metadata.csv").read_text().splitlines()
    names, texts, _ = zip(*(line.split("|") for line in lines), strict=True)
    files = [soundfile.read(data_dir / "audio/wavs" / f"{n}.wav", dtype="float32") for n in names]
    clips = [soxr.resample(samples, rate, 16_000) for samples, rate in files]
    dataset = prepare(data_dir / "audio", WHISPER)
    assert_batches(dataset, lambda rows: whisper_batch(clips[rows], list(texts[rows])), 8, [1, 3])
    named = Source(data_dir / "audio" / "metadata.csv", column_names=["id", "a", "b"], text="a")
    assert prepare(named, WHISPER).manifest["files"] == dataset.manifest["files"]

    model = WhisperForConditionalGeneration.from_pretrained(WHISPER)
    for size in (1, 3):
        with torch.no_grad():
            assert model(**next(iter(dataset.loader(batch_size=size)))).loss.isfinite()
