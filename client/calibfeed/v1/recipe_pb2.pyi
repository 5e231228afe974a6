from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Recipe(_message.Message):
    __slots__ = ("sources", "tokenizer", "num_samples", "seq_len", "fit", "shuffle", "seed", "skip", "min_len", "max_token_share", "dedupe", "loss_mask", "chat_template", "template_kwargs", "allow_fewer", "on_bad_row", "trust_remote_code", "compat", "processor_kwargs", "exclude", "like")
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    NUM_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    SEQ_LEN_FIELD_NUMBER: _ClassVar[int]
    FIT_FIELD_NUMBER: _ClassVar[int]
    SHUFFLE_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    SKIP_FIELD_NUMBER: _ClassVar[int]
    MIN_LEN_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKEN_SHARE_FIELD_NUMBER: _ClassVar[int]
    DEDUPE_FIELD_NUMBER: _ClassVar[int]
    LOSS_MASK_FIELD_NUMBER: _ClassVar[int]
    CHAT_TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    TEMPLATE_KWARGS_FIELD_NUMBER: _ClassVar[int]
    ALLOW_FEWER_FIELD_NUMBER: _ClassVar[int]
    ON_BAD_ROW_FIELD_NUMBER: _ClassVar[int]
    TRUST_REMOTE_CODE_FIELD_NUMBER: _ClassVar[int]
    COMPAT_FIELD_NUMBER: _ClassVar[int]
    PROCESSOR_KWARGS_FIELD_NUMBER: _ClassVar[int]
    EXCLUDE_FIELD_NUMBER: _ClassVar[int]
    LIKE_FIELD_NUMBER: _ClassVar[int]
    sources: _containers.RepeatedCompositeFieldContainer[Source]
    tokenizer: Location
    num_samples: int
    seq_len: int
    fit: str
    shuffle: bool
    seed: int
    skip: int
    min_len: int
    max_token_share: float
    dedupe: bool
    loss_mask: str
    chat_template: str
    template_kwargs: str
    allow_fewer: bool
    on_bad_row: str
    trust_remote_code: bool
    compat: str
    processor_kwargs: str
    exclude: _containers.RepeatedScalarFieldContainer[str]
    like: Source
    def __init__(self, sources: _Optional[_Iterable[_Union[Source, _Mapping]]] = ..., tokenizer: _Optional[_Union[Location, _Mapping]] = ..., num_samples: _Optional[int] = ..., seq_len: _Optional[int] = ..., fit: _Optional[str] = ..., shuffle: bool = ..., seed: _Optional[int] = ..., skip: _Optional[int] = ..., min_len: _Optional[int] = ..., max_token_share: _Optional[float] = ..., dedupe: bool = ..., loss_mask: _Optional[str] = ..., chat_template: _Optional[str] = ..., template_kwargs: _Optional[str] = ..., allow_fewer: bool = ..., on_bad_row: _Optional[str] = ..., trust_remote_code: bool = ..., compat: _Optional[str] = ..., processor_kwargs: _Optional[str] = ..., exclude: _Optional[_Iterable[str]] = ..., like: _Optional[_Union[Source, _Mapping]] = ...) -> None: ...

class Source(_message.Message):
    __slots__ = ("location", "split", "config", "revision", "text", "messages", "as_chat", "system_prompt", "format", "encoding", "delimiter", "column_names", "unit", "num_samples", "weight", "field", "concat", "message_paths", "tools", "prompt_only", "filters", "data_files", "text_pair", "target", "join")
    LOCATION_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    AS_CHAT_FIELD_NUMBER: _ClassVar[int]
    SYSTEM_PROMPT_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    ENCODING_FIELD_NUMBER: _ClassVar[int]
    DELIMITER_FIELD_NUMBER: _ClassVar[int]
    COLUMN_NAMES_FIELD_NUMBER: _ClassVar[int]
    UNIT_FIELD_NUMBER: _ClassVar[int]
    NUM_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    FIELD_FIELD_NUMBER: _ClassVar[int]
    CONCAT_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_PATHS_FIELD_NUMBER: _ClassVar[int]
    TOOLS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_ONLY_FIELD_NUMBER: _ClassVar[int]
    FILTERS_FIELD_NUMBER: _ClassVar[int]
    DATA_FILES_FIELD_NUMBER: _ClassVar[int]
    TEXT_PAIR_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    JOIN_FIELD_NUMBER: _ClassVar[int]
    location: Location
    split: str
    config: str
    revision: str
    text: str
    messages: str
    as_chat: bool
    system_prompt: str
    format: str
    encoding: str
    delimiter: str
    column_names: _containers.RepeatedScalarFieldContainer[str]
    unit: str
    num_samples: int
    weight: float
    field: str
    concat: bool
    message_paths: _containers.RepeatedScalarFieldContainer[str]
    tools: str
    prompt_only: bool
    filters: str
    data_files: _containers.RepeatedScalarFieldContainer[str]
    text_pair: str
    target: str
    join: str
    def __init__(self, location: _Optional[_Union[Location, _Mapping]] = ..., split: _Optional[str] = ..., config: _Optional[str] = ..., revision: _Optional[str] = ..., text: _Optional[str] = ..., messages: _Optional[str] = ..., as_chat: bool = ..., system_prompt: _Optional[str] = ..., format: _Optional[str] = ..., encoding: _Optional[str] = ..., delimiter: _Optional[str] = ..., column_names: _Optional[_Iterable[str]] = ..., unit: _Optional[str] = ..., num_samples: _Optional[int] = ..., weight: _Optional[float] = ..., field: _Optional[str] = ..., concat: bool = ..., message_paths: _Optional[_Iterable[str]] = ..., tools: _Optional[str] = ..., prompt_only: bool = ..., filters: _Optional[str] = ..., data_files: _Optional[_Iterable[str]] = ..., text_pair: _Optional[str] = ..., target: _Optional[str] = ..., join: _Optional[str] = ...) -> None: ...

class Location(_message.Message):
    __slots__ = ("name", "files")
    NAME_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    name: str
    files: Files
    def __init__(self, name: _Optional[str] = ..., files: _Optional[_Union[Files, _Mapping]] = ...) -> None: ...

class Files(_message.Message):
    __slots__ = ("label", "files")
    LABEL_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    label: str
    files: _containers.RepeatedCompositeFieldContainer[File]
    def __init__(self, label: _Optional[str] = ..., files: _Optional[_Iterable[_Union[File, _Mapping]]] = ...) -> None: ...

class File(_message.Message):
    __slots__ = ("name", "digest", "size", "local_path", "local_signature")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    LOCAL_PATH_FIELD_NUMBER: _ClassVar[int]
    LOCAL_SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    name: str
    digest: str
    size: int
    local_path: str
    local_signature: str
    def __init__(self, name: _Optional[str] = ..., digest: _Optional[str] = ..., size: _Optional[int] = ..., local_path: _Optional[str] = ..., local_signature: _Optional[str] = ...) -> None: ...
