import json
import random

import pytest

from calibfeed.errors import LimitExceeded
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.sources.formats.json_values import only_texts, parse_json, parse_strict

PLAIN = b'{"text": "a"}'


def test_lines_of_text_alone_are_read_as_the_standard_library_reads_them():
    lines = [
        *(PLAIN, b' { "text" : "" } \r', b'{"text": "first", "text": "last"}'),
        '{"text": "é 你好 🦓"}'.encode(),
        rb'{"te\u0078t": "\ud83e\udd93 \u00e9 \u0000 \n \/ \""}',
    ]
    assert only_texts(lines, Settings()) == [json.loads(line)["text"] for line in lines]


@pytest.mark.parametrize(
    "line",
    [
        *(b'{"text": "a", "id": 1}', b'{"text": null}', b'{"text": 1}', b"{}", b'"a"', b"[]"),
        *(rb'{"text": "\ud800"}', b'{"text": "caf\xe9"}', b'{"text": "a\tb"}', b'{"text": "a"'),
        *(b"\xef\xbb\xbf" + PLAIN, PLAIN + PLAIN, b'{"text": "%s"}' % (b"a" * 100)),
    ],
)
def test_any_other_line_is_left_to_the_reader_that_explains(line):
    assert only_texts([PLAIN, line], Settings(max_record_bytes=100)) is None


def test_a_record_is_read_as_the_standard_library_reads_it():
    rng = random.Random(0)
    texts = [
        str(2**64 + 10**18 + 1),  # Before 0.19, msgspec lost the top bit of such a number.
        *("-0", "-0.0", "1E400", "1e-400", "NaN", "-Infinity", "1.0", "1e2", "4.9e-324"),
        *(
            str(sign * 2**power + more)
            for sign in (1, -1)
            for power in (63, 64, 200)
            for more in (-1, 0, 1)
        ),
        *(
            r'"\ud800"',
            r'"\udc00\ud800"',
            r'"\ud83e\udd93 \u0000"',
            '"\ud800"',
            '"a\tb"',
            '"é🦓\x7f"',
        ),
        *('{"b": 1, "a": 2, "b": 3}', " \r\n\t[ ] ", "null"),
        *(
            f"{rng.getrandbits(rng.randint(1, 90))}.{rng.getrandbits(70)}e{rng.randint(-330, 290)}"
            for _ in range(2000)
        ),
    ]
    for text in texts:
        record = f'{{"value": [{text}]}}'
        expected = json.loads(record, strict=False)
        assert repr(parse_json(record, "line 1", Settings())) == repr(expected)
        strict = parse_strict(record.encode(errors="surrogatepass"), Settings())
        assert strict is None or repr(strict) == repr(expected)


@pytest.mark.parametrize("data", [b'["caf\xe9"]', b'["\xed\xa0\x80"]', b'{"\xe9": 1}', b"[NaN]"])
def test_bytes_that_are_not_strict_json_are_left_to_the_reader_that_explains(data):
    assert parse_strict(data, Settings()) is None


@pytest.mark.parametrize("innermost", ["[]", "{}", '["[", 1]', '{"a": "{", "b": null}'])
@pytest.mark.parametrize("depth", [1, 2, 5])
def test_the_nesting_that_is_allowed_is_the_number_of_open_brackets(innermost, depth):
    text = innermost
    for level in range(depth):
        text = f'[1, {text}, "a"]' if level % 2 else f'{{"a": 1, "b": {text}}}'
    enough, too_little = Settings(max_nesting=depth + 1), Settings(max_nesting=depth)
    assert parse_strict(text.encode(), enough) == json.loads(text) == parse_json(text, "", enough)
    assert parse_strict(text.encode(), too_little) is None
    with pytest.raises(LimitExceeded, match="--max-nesting"):
        parse_json(text, "line 1", too_little)
