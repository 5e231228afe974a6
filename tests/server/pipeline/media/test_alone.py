"""Images and clips without words: models that take no tokens, and folders with no captions."""

import numpy as np
import pytest
import torch
from PIL import Image

from calibfeed import Client, InvalidRequest, Source
from harness import media
from harness.media import VIT, WAV2VEC, WHISPER, assert_same, chat, own_batch, picture, shown, tone
from harness.models import GPT2

PICTURES = [picture(seed, 90 + 30 * seed) for seed in range(3)]
CLIPS = [tone(440), tone(880, 1.2), tone(220, 0.3)]


@pytest.fixture
def photos(tmp_path):
    """A folder of classes, as people keep one."""
    names = ["cats/a 1.PNG", "cats/b.png", "dogs/[c].png"]
    for name, image in zip(names, PICTURES, strict=True):
        (path := tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(path)
    for name in ("README.md", "Thumbs.db", ".DS_Store"):
        (tmp_path / "photos" / name).write_text("Not data.")
    return tmp_path / "photos"


@pytest.fixture
def clips(tmp_path):
    (folder := tmp_path / "clips").mkdir()
    for number, clip in enumerate(CLIPS):
        (folder / f"{number}.wav").write_bytes(media.wav_bytes(clip))
    return folder


def vit_processor():
    from transformers import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(VIT)


def test_vit_gets_pixel_values_and_nothing_else(prepare, photos, tmp_path):
    reference = vit_processor()
    reference.save_pretrained(saved := tmp_path / "saved")
    labelled = [{"img": image, "label": 1, "a": "One two.", "b": "Three."} for image in PICTURES]
    for source, given in [(photos, VIT), (photos / "*/*", saved), (labelled, reference)]:
        [batch] = prepare(source, given).numpy(batch_size=3)
        assert_same(batch, reference(PICTURES, return_tensors="np"))


def test_clips_travel_in_a_bundle(prepare, clips, start_server, tmp_path):
    table = prepare(clips, WHISPER)
    table.export(path := tmp_path / "clips.calibfeed")
    far = start_server(env={"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "no-models")})
    imported = Client(far.address).import_table(path)
    [batch], [expected] = (each.numpy(batch_size=3) for each in (imported, table))
    assert (imported.id, len(batch["input_features"])) == (table.id, 3)
    assert_same(batch, expected)


def test_a_model_whose_config_names_a_backbone(prepare, photos):
    from transformers import AutoImageProcessor

    first, *_ = prepare(photos, "facebook/detr-resnet-50").numpy()
    reference = AutoImageProcessor.from_pretrained("facebook/detr-resnet-50")
    assert_same(first, reference(PICTURES[:1], return_tensors="np"))


def test_a_folder_is_sampled_split_and_held_out_by_its_files(prepare, photos):
    def rows(table):
        return [batch["pixel_values"].tobytes() for batch in table.numpy()]

    every = rows(prepare(photos, VIT))
    sample = prepare(photos, VIT, num_samples=2, shuffle=True)
    assert sorted(rows(sample) + rows(sample.holdout(1))) == sorted(every)
    assert rows(prepare(Source(photos, split="dogs"), VIT)) == every[2:]
    assert next(prepare(photos, VIT).rows([1])).records[0].file == "cats/b.png"


def test_what_does_not_suit_images_alone_is_named(prepare, photos):
    with pytest.raises(InvalidRequest, match="holds no image or audio, and this model takes"):
        prepare(["Only words."], VIT)
    with pytest.raises(InvalidRequest, match="Pass the model's processor"):
        prepare(photos, GPT2)
    with pytest.raises(InvalidRequest, match="fit='full' counts tokens"):
        prepare(photos, VIT, fit="full")
    for options in ({"pad_to": 8}, {"extra_columns": ["labels"]}):
        with pytest.raises(InvalidRequest, match="takes no tokens"):
            prepare(photos, VIT).numpy(**options)
    (photos / "cats/b.png").write_bytes(b"")
    with pytest.raises(InvalidRequest, match=r"cats/b\.png.*on_bad_row"):
        prepare(photos, VIT)
    assert prepare(photos, VIT, on_bad_row="skip").report["dropped"] == {"bad_row": 1}


def test_a_vision_language_model_gets_the_users_prompt(prepare, photos, qwen):
    folder, reference = qwen
    chats = [chat([shown(image), "What {is} it?"]) for image in PICTURES]
    [batch] = prepare(Source(photos, text="What {is} it?"), folder).numpy(batch_size=3)
    assert_same(batch, own_batch(reference, chats))


def test_whisper_takes_clips_alone(prepare, clips):
    [batch] = prepare(clips, WHISPER).numpy(batch_size=3)
    assert_same(batch, media.whisper_batch(CLIPS, [""] * 3))


def test_whisper_takes_its_language_and_task(prepare):
    from transformers import WhisperProcessor

    options, text = {"language": "french", "task": "translate"}, "Bonjour."
    reference = WhisperProcessor.from_pretrained(WHISPER, **options)
    rows = [{"audio": media.wav_bytes(CLIPS[0]), "text": text}]

    def labels(given, **options):
        return next(iter(prepare(rows, given, **options).numpy()))["labels"][0].tolist()

    expected = reference(text=text).input_ids
    assert reference.decode(expected[:3]) == "<|startoftranscript|><|fr|><|translate|>"
    assert labels(WHISPER, processor_kwargs=options) == labels(reference) == expected
    with pytest.raises(InvalidRequest, match="Unsupported language: klingon"):
        labels(WHISPER, processor_kwargs={"language": "klingon"})
    assert labels(WHISPER, seed=1) == media.processor(WHISPER)(text=text).input_ids


@pytest.mark.slow
def test_a_ctc_model_takes_clips_alone(prepare, clips):
    from transformers import AutoModelForCTC

    extractor = media.processor(WAV2VEC).feature_extractor
    expected = extractor(CLIPS, sampling_rate=16_000, padding=True, return_tensors="np")
    for given in (WAV2VEC, extractor):
        [first, *_] = prepare(clips, given).numpy()
        assert_same(first, extractor(CLIPS[0], sampling_rate=16_000, return_tensors="np"))
    [batch, *_] = prepare(clips, WAV2VEC).loader()
    assert batch.keys() == expected.keys()
    with torch.no_grad():
        assert AutoModelForCTC.from_pretrained(WAV2VEC)(**batch).logits.isfinite().all()


@pytest.mark.slow
def test_vit_sees_what_is_in_real_photographs(prepare, data_dir):
    from transformers import AutoModelForImageClassification

    paths = [data_dir / "images" / name for name in ("cat.png", "coffee.png")]
    [batch] = prepare(data_dir / "images" / "c[ao]*.png", VIT).loader(batch_size=2)
    own = vit_processor()([Image.open(path).convert("RGB") for path in paths], return_tensors="np")
    assert np.array_equal(batch["pixel_values"], own["pixel_values"])
    model = AutoModelForImageClassification.from_pretrained(VIT)
    with torch.no_grad():
        cat, coffee = (model.config.id2label[n] for n in model(**batch).logits.argmax(1).tolist())
    assert "cat" in cat and "espresso" in coffee
