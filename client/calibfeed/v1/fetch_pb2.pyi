from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Plan(_message.Message):
    __slots__ = ("batch_size", "dp_rank", "dp_size", "layout", "tail", "order", "job", "task")
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    DP_RANK_FIELD_NUMBER: _ClassVar[int]
    DP_SIZE_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    TAIL_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    batch_size: int
    dp_rank: int
    dp_size: int
    layout: str
    tail: str
    order: str
    job: str
    task: str
    def __init__(self, batch_size: _Optional[int] = ..., dp_rank: _Optional[int] = ..., dp_size: _Optional[int] = ..., layout: _Optional[str] = ..., tail: _Optional[str] = ..., order: _Optional[str] = ..., job: _Optional[str] = ..., task: _Optional[str] = ...) -> None: ...

class Position(_message.Message):
    __slots__ = ("epoch", "step", "row_offset")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    ROW_OFFSET_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    step: int
    row_offset: int
    def __init__(self, epoch: _Optional[int] = ..., step: _Optional[int] = ..., row_offset: _Optional[int] = ...) -> None: ...

class FetchRequest(_message.Message):
    __slots__ = ("dataset_id", "digest", "plan", "position", "max_batches", "extra_tensors", "job_token", "summarize", "follows_more", "most_tokens")
    DATASET_ID_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    MAX_BATCHES_FIELD_NUMBER: _ClassVar[int]
    EXTRA_TENSORS_FIELD_NUMBER: _ClassVar[int]
    JOB_TOKEN_FIELD_NUMBER: _ClassVar[int]
    SUMMARIZE_FIELD_NUMBER: _ClassVar[int]
    FOLLOWS_MORE_FIELD_NUMBER: _ClassVar[int]
    MOST_TOKENS_FIELD_NUMBER: _ClassVar[int]
    dataset_id: str
    digest: str
    plan: Plan
    position: Position
    max_batches: int
    extra_tensors: _containers.RepeatedScalarFieldContainer[str]
    job_token: str
    summarize: bool
    follows_more: bool
    most_tokens: int
    def __init__(self, dataset_id: _Optional[str] = ..., digest: _Optional[str] = ..., plan: _Optional[_Union[Plan, _Mapping]] = ..., position: _Optional[_Union[Position, _Mapping]] = ..., max_batches: _Optional[int] = ..., extra_tensors: _Optional[_Iterable[str]] = ..., job_token: _Optional[str] = ..., summarize: bool = ..., follows_more: bool = ..., most_tokens: _Optional[int] = ...) -> None: ...

class FetchResponse(_message.Message):
    __slots__ = ("rows", "tensors", "continues", "job_token", "summary", "more", "model_json")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    CONTINUES_FIELD_NUMBER: _ClassVar[int]
    JOB_TOKEN_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    MODEL_JSON_FIELD_NUMBER: _ClassVar[int]
    rows: int
    tensors: _containers.RepeatedCompositeFieldContainer[Tensor]
    continues: bool
    job_token: str
    summary: Share
    more: bool
    model_json: str
    def __init__(self, rows: _Optional[int] = ..., tensors: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., continues: bool = ..., job_token: _Optional[str] = ..., summary: _Optional[_Union[Share, _Mapping]] = ..., more: bool = ..., model_json: _Optional[str] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("name", "dtype", "shape", "row_lengths", "data")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    ROW_LENGTHS_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    row_lengths: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., row_lengths: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ...) -> None: ...

class Share(_message.Message):
    __slots__ = ("rows", "repeats", "batches", "tokens", "padding", "cut")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    REPEATS_FIELD_NUMBER: _ClassVar[int]
    BATCHES_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    PADDING_FIELD_NUMBER: _ClassVar[int]
    CUT_FIELD_NUMBER: _ClassVar[int]
    rows: int
    repeats: int
    batches: int
    tokens: int
    padding: int
    cut: int
    def __init__(self, rows: _Optional[int] = ..., repeats: _Optional[int] = ..., batches: _Optional[int] = ..., tokens: _Optional[int] = ..., padding: _Optional[int] = ..., cut: _Optional[int] = ...) -> None: ...

class ListSharesRequest(_message.Message):
    __slots__ = ("dataset_id", "plan", "epoch")
    DATASET_ID_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    dataset_id: str
    plan: Plan
    epoch: int
    def __init__(self, dataset_id: _Optional[str] = ..., plan: _Optional[_Union[Plan, _Mapping]] = ..., epoch: _Optional[int] = ...) -> None: ...

class ListSharesResponse(_message.Message):
    __slots__ = ("dataset_id", "num_rows", "shares")
    DATASET_ID_FIELD_NUMBER: _ClassVar[int]
    NUM_ROWS_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    dataset_id: str
    num_rows: int
    shares: _containers.RepeatedCompositeFieldContainer[Share]
    def __init__(self, dataset_id: _Optional[str] = ..., num_rows: _Optional[int] = ..., shares: _Optional[_Iterable[_Union[Share, _Mapping]]] = ...) -> None: ...
