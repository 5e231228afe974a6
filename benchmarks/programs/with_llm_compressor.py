"""The steps of llm-compressor's examples, on the libraries that it installs."""

from typing import Any

from datasets import load_dataset
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

from benchmarks.programs.stopwatch import SEED, SEQ_LEN, TOKENIZER, as_messages, job, time_loader


def loader(tokenizer: Any, source: str, num_samples: int, batched: bool) -> "DataLoader[Any]":
    """The examples map one row at a time. `batched` is the faster way to write them."""

    def render(records: Any) -> dict[str, Any]:
        turns = records["conversations"]
        chats = list(map(as_messages, turns)) if batched else as_messages(turns)
        return {"text": tokenizer.apply_chat_template(chats, tokenize=False)}

    def tokenize(records: Any) -> Any:
        return tokenizer(
            records["text"], max_length=SEQ_LEN, truncation=True, add_special_tokens=False
        )

    rows = load_dataset("json", data_files=source, split=f"train[:{num_samples}]")
    rows = rows.shuffle(seed=SEED).map(render, batched=batched)
    rows = rows.map(tokenize, batched=batched, remove_columns=rows.column_names)
    return DataLoader(rows.with_format("torch"), batch_size=1)


if __name__ == "__main__":
    loaded = AutoTokenizer.from_pretrained(TOKENIZER)
    time_loader(lambda: loader(loaded, **job()))
