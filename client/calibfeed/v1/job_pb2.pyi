from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Job(_message.Message):
    __slots__ = ("name", "last_used", "expires", "passes")
    NAME_FIELD_NUMBER: _ClassVar[int]
    LAST_USED_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_FIELD_NUMBER: _ClassVar[int]
    PASSES_FIELD_NUMBER: _ClassVar[int]
    name: str
    last_used: float
    expires: float
    passes: _containers.RepeatedCompositeFieldContainer[JobPass]
    def __init__(self, name: _Optional[str] = ..., last_used: _Optional[float] = ..., expires: _Optional[float] = ..., passes: _Optional[_Iterable[_Union[JobPass, _Mapping]]] = ...) -> None: ...

class JobPass(_message.Message):
    __slots__ = ("task", "epoch", "dataset_id", "dp_size", "batch_size", "batches", "claimed")
    class ClaimedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    TASK_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    DATASET_ID_FIELD_NUMBER: _ClassVar[int]
    DP_SIZE_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    BATCHES_FIELD_NUMBER: _ClassVar[int]
    CLAIMED_FIELD_NUMBER: _ClassVar[int]
    task: str
    epoch: int
    dataset_id: str
    dp_size: int
    batch_size: int
    batches: int
    claimed: _containers.ScalarMap[int, int]
    def __init__(self, task: _Optional[str] = ..., epoch: _Optional[int] = ..., dataset_id: _Optional[str] = ..., dp_size: _Optional[int] = ..., batch_size: _Optional[int] = ..., batches: _Optional[int] = ..., claimed: _Optional[_Mapping[int, int]] = ...) -> None: ...

class ListJobsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListJobsResponse(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: Job
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ...) -> None: ...

class DeleteJobRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class DeleteJobResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
