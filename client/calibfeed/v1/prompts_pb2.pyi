from calibfeed.v1 import dataset_pb2 as _dataset_pb2
from calibfeed.v1 import recipe_pb2 as _recipe_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ReadPromptsRequest(_message.Message):
    __slots__ = ("dataset_id", "digest", "recipe")
    DATASET_ID_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    RECIPE_FIELD_NUMBER: _ClassVar[int]
    dataset_id: str
    digest: str
    recipe: _recipe_pb2.Recipe
    def __init__(self, dataset_id: _Optional[str] = ..., digest: _Optional[str] = ..., recipe: _Optional[_Union[_recipe_pb2.Recipe, _Mapping]] = ...) -> None: ...

class ReadPromptsResponse(_message.Message):
    __slots__ = ("data", "missing")
    DATA_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    missing: _dataset_pb2.MissingFiles
    def __init__(self, data: _Optional[bytes] = ..., missing: _Optional[_Union[_dataset_pb2.MissingFiles, _Mapping]] = ...) -> None: ...
