import json

import pytest

from calibfeed_server.runtime.settings import Settings
from calibfeed_server.sources.formats.json_values import only_texts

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
