import json
import pickle
import shutil
import sys
from pathlib import Path

import pytest

from calibfeed.errors import InvalidRequest, Unauthorized, Unavailable
from harness.models import GPT2, SMOL, XLMR, reference
from harness.ports import vacant_address
from harness.tables import WORD_TEMPLATE, build, load, loaded, turns, word_reference, wrap

SECRET_VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "swordfish"]


def edit(path, **entries):
    path.write_text(
        json.dumps({**(json.loads(path.read_text()) if path.exists() else {}), **entries})
    )


@pytest.fixture
def folder(tmp_path):
    word_reference(bos=True, template=WORD_TEMPLATE).save_pretrained(tmp_path / "tokenizer")
    return tmp_path / "tokenizer"


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMOL, GPT2, XLMR, "google-bert/bert-base-uncased"])
def test_a_hub_id_and_its_saved_object_have_one_fingerprint_used_or_not(tmp_path, name):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.save_pretrained(tmp_path / "fresh")
    tokenizer(["a b c", "d"], truncation=True, max_length=4, padding=bool(tokenizer.pad_token))
    tokenizer.save_pretrained(tmp_path / "used")
    saved = {load(tmp_path / state, engine="reference").fingerprint for state in ("fresh", "used")}
    assert saved == {loaded(name).fingerprint}


def test_the_fingerprint_follows_all_that_decides_a_table():
    def changed(**attributes):
        tokenizer = word_reference()
        for name, value in attributes.items():
            setattr(tokenizer, name, value)
        return tokenizer

    larger = word_reference()
    larger.add_tokens(["new"])
    variants = [word_reference(), word_reference(bos=True), larger, changed(eos_token="<end>")]
    variants += [changed(chat_template="{{ 1 }}"), changed(padding_side="left")]
    variants += [changed(split_special_tokens=True), changed(pad_token="<unk>")]
    assert len({wrap(variant).fingerprint for variant in variants}) == len(variants)
    assert wrap(changed(name_or_path="other")).fingerprint == wrap(word_reference()).fingerprint


def test_a_folder_is_not_needed_after_loading_and_builds_change_nothing(folder):
    tokenizer = load(folder)
    shutil.rmtree(folder)
    first = build([turns("w1", "w2"), "w3"], tokenizer)
    build([turns("w1", "w2")], tokenizer, chat_template="{{ 'w9' }}", seq_len=2, fit="pack")
    assert build([turns("w1", "w2"), "w3"], tokenizer) == first
    assert wrap(tokenizer.reference).fingerprint == tokenizer.fingerprint


def test_a_tokenizer_without_a_pad_token_pads_with_eos_and_keeps_its_vocabulary():
    model = build(["a", "a b c"], GPT2).model
    assert (model["pad_token_id"], model["vocab_size"]) == (50256, len(reference(GPT2)))
    assert loaded(GPT2).reference.pad_token is None


def test_the_vocabulary_size_is_above_every_id_even_with_gaps(folder):
    definition = json.loads((folder / "tokenizer.json").read_text())
    del definition["model"]["vocab"]["w5"]
    definition["model"]["vocab"]["w6"] = 70_000
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    assert load(folder).vocab_size == 70_001


@pytest.mark.parametrize(
    ("name", "content"),
    [("tokenizer.json", "{"), ("tokenizer.json", "{}"), ("tokenizer_config.json", "[]")],
)
def test_a_damaged_folder_is_a_typed_error(folder, name, content):
    (folder / name).write_text(content)
    with pytest.raises(InvalidRequest, match="cannot be loaded") as caught:
        load(folder)
    assert str(folder) not in str(caught.value)


@pytest.mark.parametrize(
    "kind", ["BertTokenizer", "GPT2Tokenizer", "LlamaTokenizer", "T5Tokenizer"]
)
def test_a_folder_with_no_vocabulary_is_refused_and_not_given_an_empty_one(tmp_path, kind):
    edit(tmp_path / "tokenizer_config.json", tokenizer_class=kind)
    with pytest.raises(InvalidRequest, match="no vocabulary"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("file", "entries"),
    [
        ("tokenizer_config.json", {"vocab": "SECRET.txt"}),
        ("tokenizer_config.json", {"vocab_file": "SECRET.txt"}),
        ("tokenizer_config.json", {"tokenizer_file": "SECRET.json"}),
        ("tokenizer_config.json", {"init_inputs": ["SECRET.txt"]}),
        ("tokenizer_config.json", {"fast_tokenizer_files": ["../secret/tokenizer.1.0.json"]}),
        ("tokenizer_config.json", {"fast_tokenizer_files": ["SECRET.1.0.json"]}),
        ("tokenizer_config.json", {"gguf_file": "SECRET.txt"}),
        ("special_tokens_map.json", {"vocab": "SECRET.txt"}),
        ("special_tokens_map.json", {"tokenizer_file": "SECRET.json"}),
    ],
)
def test_a_config_cannot_name_a_file_outside_its_folder(tmp_path, file, entries):
    from transformers import BertTokenizer

    secret, folder = tmp_path / "secret", tmp_path / "tokenizer"
    BertTokenizer(vocab={word: i for i, word in enumerate(SECRET_VOCABULARY)}).save_pretrained(
        secret
    )
    (secret / "tokenizer.txt").write_text("\n".join(SECRET_VOCABULARY))
    shutil.copy(secret / "tokenizer.json", secret / "tokenizer.1.0.json")
    folder.mkdir()
    edit(folder / "tokenizer_config.json", tokenizer_class="BertTokenizer")
    edit(folder / file, **json.loads(json.dumps(entries).replace("SECRET", f"{secret}/tokenizer")))
    with pytest.raises(InvalidRequest, match=r"no vocabulary|outside the tokenizer's own files"):
        load(folder)


def test_stale_paths_in_a_config_are_harmless(folder):
    fingerprint = load(folder).fingerprint
    stale = {"tokenizer_file": "/gone/tokenizer.json", "special_tokens_map_file": "/gone/map.json"}
    edit(folder / "tokenizer_config.json", name_or_path="other/repository", **stale)
    assert load(folder).fingerprint == fingerprint


@pytest.mark.parametrize(
    "entries",
    [
        {"model_type": "detr", "backbone": "other/repository"},
        {"model_type": "llava", "vision_config": {"model_type": "detr", "backbone": "other/one"}},
        {"model_type": "rag"},
        {"tokenizer_class": "RagTokenizer"},
    ],
)
def test_a_config_cannot_name_another_repository(folder, monkeypatch, entries):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    edit(folder / "config.json", **entries)
    with pytest.raises(InvalidRequest, match="outside the tokenizer's own files"):
        load(folder)


@pytest.fixture
def with_code(folder, tmp_path, monkeypatch):
    """A tokenizer whose code leaves a file behind when it runs."""
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.setattr(sys, "path", list(sys.path))
    (folder / "custom.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "from transformers import PreTrainedTokenizerFast\n"
        "class CustomTokenizer(PreTrainedTokenizerFast):\n"
        "    def _encode_plus(self, text, **options):\n"
        "        lower = text.lower() if isinstance(text, str) else [t.lower() for t in text]\n"
        "        return super()._encode_plus(lower, **options)\n"
    )
    code = {"AutoTokenizer": [None, "custom.CustomTokenizer"]}
    edit(folder / "tokenizer_config.json", tokenizer_class="CustomTokenizer", auto_map=code)
    return tmp_path / "ran"


def test_a_tokenizers_code_runs_only_if_both_the_recipe_and_the_server_allow_it(folder, with_code):
    with pytest.raises(InvalidRequest, match="trust_remote_code=True"):
        load(folder, embedded=True)
    with pytest.raises(Unauthorized, match="--allow-remote-code"):
        load(folder, trust_remote_code=True, allow_remote_code=("other/repository",))
    with pytest.raises(Unauthorized, match="'some/model'"):
        load("some/model", trust_remote_code=True)
    assert not with_code.exists()
    tokenizer = load(folder, trust_remote_code=True, embedded=True)
    assert with_code.exists()
    assert build(["W1 W2"], tokenizer).rows == [[1, 7, 8]]


def test_a_listed_repository_cannot_borrow_the_code_of_one_that_is_not(folder):
    code = {"AutoTokenizer": [None, "other/repository--custom.CustomTokenizer"]}
    edit(folder / "tokenizer_config.json", auto_map=code)
    with pytest.raises(Unauthorized, match="'other/repository'"):
        load(folder, trust_remote_code=True, allow_remote_code=(str(folder),))


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("kind", ["TransfoXLTokenizer", "AutoModel", "BertModel"])
def test_no_pickle_is_loaded(tmp_path, kind):
    for name in ("vocab.pkl", "vocab.bin", "pytorch_model.bin"):
        (tmp_path / name).write_bytes(pickle.dumps(Touches(tmp_path / "ran")))
    edit(tmp_path / "tokenizer_config.json", tokenizer_class=kind)
    edit(tmp_path / "config.json", model_type="gpt2" if "Model" in kind else "transfo-xl")
    with pytest.raises(InvalidRequest):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_hub_id_is_never_read_as_a_path(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    with pytest.raises(InvalidRequest, match="working folder"):
        load(folder.name)


@pytest.mark.parametrize("loss_mask", [None, "assistant"])
def test_text_on_which_the_tokenizer_fails_is_one_bad_row(folder, loss_mask):
    definition = json.loads((folder / "tokenizer.json").read_text())
    definition["model"]["unk_token"] = "<missing>"
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    chats = [turns("w1", "w2"), turns("w1", "strange"), turns("w3", "w4")]
    table = build(chats, load(folder), on_bad_row="skip", loss_mask=loss_mask)
    assert (table.records, table.report["dropped"]) == ([[0], [2]], {"bad_row": 1})


def test_without_the_hub_a_cached_tokenizer_loads_and_nothing_is_retried(monkeypatch):
    fingerprint = loaded(SMOL).fingerprint
    monkeypatch.setattr("time.sleep", lambda _: pytest.fail("waited for the Hub"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with vacant_address() as hub:
        address = f"http://{hub}/{{repo_id}}/{{revision}}/{{filename}}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", address)
        assert load(SMOL, engine="reference").fingerprint == fingerprint
        with pytest.raises(Unavailable, match="could not be downloaded"):
            load("never/cached")
