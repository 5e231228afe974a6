"""A tokenizer and rows whose ids follow from arithmetic: the word "w7" is the token 7."""

import json

VOCABULARY = 2000


def word_tokenizer(folder):
    vocab = {"<pad>": 0, "<unk>": 1, **{f"w{n}": n for n in range(2, VOCABULARY)}}
    backend = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "<unk>"},
    }
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": "<pad>",
        "unk_token": "<unk>",
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(backend))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def word_rows(first, count):
    """The ids of `count` rows of three tokens, counting up from `first`."""
    return [list(range(start, start + 3)) for start in range(first, first + 3 * count, 3)]


def as_text(ids):
    return " ".join(f"w{token}" for token in ids)


def write_words(path, rows, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": as_text(row), **columns}) + "\n" for row in rows))
    return path


def served_rows(dataset):
    return [batch["input_ids"][0].tolist() for batch in dataset.numpy(dp_size=1)]
