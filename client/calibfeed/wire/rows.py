"""What both ends of ReadRows and Export agree on."""

from collections.abc import Iterable, Iterator

from calibfeed.checks import one_of
from calibfeed.v1 import rows_pb2

EXPORT_FORMATS = ("jsonl", "parquet", "datasets", "text")
DATASETS_FILES = ("data-00000-of-00001.arrow", "state.json", "dataset_info.json")

check_export_format = one_of(*EXPORT_FORMATS)


def join_rows(responses: Iterable[rows_pb2.ReadRowsResponse]) -> Iterator[rows_pb2.Row]:
    row = rows_pb2.Row()
    for response in responses:
        row.MergeFrom(response.row)
        if not response.continues:
            yield row
            row = rows_pb2.Row()
