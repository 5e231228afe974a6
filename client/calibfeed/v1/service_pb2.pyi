from calibfeed.v1 import dataset_pb2 as _dataset_pb2
from calibfeed.v1 import fetch_pb2 as _fetch_pb2
from calibfeed.v1 import job_pb2 as _job_pb2
from calibfeed.v1 import live_pb2 as _live_pb2
from calibfeed.v1 import names_pb2 as _names_pb2
from calibfeed.v1 import prompts_pb2 as _prompts_pb2
from calibfeed.v1 import rows_pb2 as _rows_pb2
from google.protobuf import descriptor as _descriptor
from typing import ClassVar as _ClassVar

DESCRIPTOR: _descriptor.FileDescriptor
