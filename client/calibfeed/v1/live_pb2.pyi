from calibfeed.v1 import dataset_pb2 as _dataset_pb2
from calibfeed.v1 import recipe_pb2 as _recipe_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class OpenWriterRequest(_message.Message):
    __slots__ = ("name", "recipe")
    NAME_FIELD_NUMBER: _ClassVar[int]
    RECIPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    recipe: _recipe_pb2.Recipe
    def __init__(self, name: _Optional[str] = ..., recipe: _Optional[_Union[_recipe_pb2.Recipe, _Mapping]] = ...) -> None: ...

class OpenWriterResponse(_message.Message):
    __slots__ = ("missing", "live_id", "sealed")
    MISSING_FIELD_NUMBER: _ClassVar[int]
    LIVE_ID_FIELD_NUMBER: _ClassVar[int]
    SEALED_FIELD_NUMBER: _ClassVar[int]
    missing: _dataset_pb2.MissingFiles
    live_id: str
    sealed: bool
    def __init__(self, missing: _Optional[_Union[_dataset_pb2.MissingFiles, _Mapping]] = ..., live_id: _Optional[str] = ..., sealed: bool = ...) -> None: ...

class PutRequest(_message.Message):
    __slots__ = ("live_id", "key", "source", "lines", "tokens", "row_lengths", "narrow", "note")
    LIVE_ID_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    LINES_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    ROW_LENGTHS_FIELD_NUMBER: _ClassVar[int]
    NARROW_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    live_id: str
    key: str
    source: _recipe_pb2.Source
    lines: bytes
    tokens: bytes
    row_lengths: _containers.RepeatedScalarFieldContainer[int]
    narrow: bool
    note: str
    def __init__(self, live_id: _Optional[str] = ..., key: _Optional[str] = ..., source: _Optional[_Union[_recipe_pb2.Source, _Mapping]] = ..., lines: _Optional[bytes] = ..., tokens: _Optional[bytes] = ..., row_lengths: _Optional[_Iterable[int]] = ..., narrow: bool = ..., note: _Optional[str] = ...) -> None: ...

class PutResponse(_message.Message):
    __slots__ = ("report_json", "first_row", "repeated")
    REPORT_JSON_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
    REPEATED_FIELD_NUMBER: _ClassVar[int]
    report_json: str
    first_row: int
    repeated: bool
    def __init__(self, report_json: _Optional[str] = ..., first_row: _Optional[int] = ..., repeated: bool = ...) -> None: ...

class PutAtOnceRequest(_message.Message):
    __slots__ = ("put",)
    PUT_FIELD_NUMBER: _ClassVar[int]
    put: PutRequest
    def __init__(self, put: _Optional[_Union[PutRequest, _Mapping]] = ...) -> None: ...

class PutAtOnceResponse(_message.Message):
    __slots__ = ("put",)
    PUT_FIELD_NUMBER: _ClassVar[int]
    put: PutResponse
    def __init__(self, put: _Optional[_Union[PutResponse, _Mapping]] = ...) -> None: ...

class PutEachRequest(_message.Message):
    __slots__ = ("put",)
    PUT_FIELD_NUMBER: _ClassVar[int]
    put: PutRequest
    def __init__(self, put: _Optional[_Union[PutRequest, _Mapping]] = ...) -> None: ...

class PutEachResponse(_message.Message):
    __slots__ = ("put",)
    PUT_FIELD_NUMBER: _ClassVar[int]
    put: PutResponse
    def __init__(self, put: _Optional[_Union[PutResponse, _Mapping]] = ...) -> None: ...

class ListPutsRequest(_message.Message):
    __slots__ = ("live_id",)
    LIVE_ID_FIELD_NUMBER: _ClassVar[int]
    live_id: str
    def __init__(self, live_id: _Optional[str] = ...) -> None: ...

class ListPutsResponse(_message.Message):
    __slots__ = ("keys", "notes", "cut_keys")
    class NotesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    KEYS_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    CUT_KEYS_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[str]
    notes: _containers.ScalarMap[str, str]
    cut_keys: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, keys: _Optional[_Iterable[str]] = ..., notes: _Optional[_Mapping[str, str]] = ..., cut_keys: _Optional[_Iterable[str]] = ...) -> None: ...

class SealRequest(_message.Message):
    __slots__ = ("live_id",)
    LIVE_ID_FIELD_NUMBER: _ClassVar[int]
    live_id: str
    def __init__(self, live_id: _Optional[str] = ...) -> None: ...

class SealResponse(_message.Message):
    __slots__ = ("dataset",)
    DATASET_FIELD_NUMBER: _ClassVar[int]
    dataset: _dataset_pb2.Dataset
    def __init__(self, dataset: _Optional[_Union[_dataset_pb2.Dataset, _Mapping]] = ...) -> None: ...
