import hashlib
import random
import re

import numpy as np
import pytest

from calibfeed_server.pipeline.items import Chat, Origin, Sample, Tokens
from calibfeed_server.pipeline.records.hashing import (
    record_hashes,
    record_key,
    sample_checksums,
    with_attachment,
)
from calibfeed_server.pipeline.samples import Samples


def checksums(*tensors):
    """The checksums of samples that have the same tokens, each with these tensors or none."""
    ids, origin = np.arange(5, dtype=np.int32), Origin(0, 0, "", "text")
    packed = [each and np.frombuffer(each, np.uint8) for each in tensors]
    samples = [Sample(origin, ids, None, 5, packed=each) for each in packed]
    return sample_checksums(Samples.of(samples, masked=False, apart=True)).tolist()


def test_a_checksum_follows_a_sample_s_tensors_and_not_its_neighbours():
    together = checksums(None, b"one", b"other")
    assert together == [*checksums(None), *checksums(b"one"), *checksums(b"other")]
    assert len(set(together)) == 3


def short_sha(data):
    return hashlib.sha256(data).digest()[:8]


@pytest.mark.parametrize("seed", range(20))
def test_records_are_hashed_together_as_each_would_be_alone(seed):
    """The texts are empty, blank, or end at and around the edge of a block."""
    rng = random.Random(seed)
    lengths = [0, 0, 1, 2, 50, 128 * 1024 - 1, 128 * 1024, 300_000]
    letters = rng.choice([" \t\r\n", "ab \t\r\n\v\f\0", "a é\u00a0\u2003\n\ud800"])
    texts = ["".join(rng.choices(letters, k=rng.choice(lengths))) for _ in range(seed % 7)]
    expected = b""
    for index, text in enumerate(texts):
        content = short_sha(re.sub("[ \t\r\n]", "", text).encode(errors="surrogatepass"))
        expected += short_sha(b"file %d" % index) + content + content
    keys = [record_key("file", index, text) for index, text in enumerate(texts)]
    assert record_hashes(keys).tobytes() == expected


def test_prompts_tokens_and_attachments_keep_their_places_among_texts():
    ids = np.array([7, 8], np.int32)
    turns = [{"role": "user", "content": "a b"}, {"role": "assistant", "content": "c"}]
    chat = record_key("f", 1, Chat(turns), Chat(turns[:1]))
    keys = [record_key("f", 0, Tokens(ids)), with_attachment(chat, b"png"), record_key("f", 2, "d")]
    tokens, image = short_sha(b"\xff" + ids.tobytes()), short_sha(b"png")
    whole, prompt = (short_sha(short_sha(text) + image) for text in (b"abc", b"ab"))
    assert [row.tobytes() for row in record_hashes(keys)] == [
        short_sha(b"f 0") + tokens + tokens,
        short_sha(b"f 1") + whole + prompt,
        short_sha(b"f 2") + short_sha(b"d") + short_sha(b"d"),
    ]
