"""The stage in which each record becomes the text to tokenize, or is dropped with a reason."""

import copy
import dataclasses
import functools
import re
from typing import TypeVar

import numpy as np

from calibfeed.contract.errors import CalibfeedError, InvalidRequest
from calibfeed.contract.media_files import is_metadata
from calibfeed_server.pipeline.items import (
    MARKS,
    Attachment,
    BadRecord,
    Chat,
    Document,
    Dropped,
    Exchange,
    Media,
    Message,
    NeedsProcessor,
    Origin,
    Partners,
    Segments,
    Tokens,
    Unclear,
    bad_row,
)
from calibfeed_server.pipeline.media import prompts
from calibfeed_server.pipeline.records.attachments import Attachments
from calibfeed_server.pipeline.records.chats import OPENING_ROLES, says_nothing
from calibfeed_server.pipeline.records.columns import Columns, columns_of, fill, is_blank
from calibfeed_server.pipeline.records.forms import turns
from calibfeed_server.pipeline.records.forms.base import Content, Form
from calibfeed_server.pipeline.records.forms.table import FORMS
from calibfeed_server.pipeline.records.hashing import record_key
from calibfeed_server.pipeline.records.hints import Options, working_options
from calibfeed_server.pipeline.records.leftovers import note_leftovers
from calibfeed_server.pipeline.records.named import named_tools
from calibfeed_server.pipeline.records.parts import PARTLY_LEARNED
from calibfeed_server.pipeline.records.reader import RecordReader
from calibfeed_server.pipeline.stages.base import Context, MapStage
from calibfeed_server.pipeline.tokenizer.generation_tags import has_tags, tagged_text, tagged_tokens
from calibfeed_server.pipeline.tokenizer.masks import AssistantFinder
from calibfeed_server.pipeline.tokenizer.processor import Processor
from calibfeed_server.sources.records import Record

AnyChat = TypeVar("AnyChat", bound=Chat)

_PLACEHOLDER = re.compile(b"<unk>")  # It rules a text out a third sooner than `count` does.


class _NoTemplate(InvalidRequest):
    """A record is a chat, and there is no template. Skipping bad rows does not get past it."""


class Render(MapStage):
    """Reads a record's form, and gives a chat to the template. A `compat` may subclass it."""

    forms: tuple[Form, ...] = tuple(FORMS.values())
    usual_system_prompt: str | None = None

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._source = source = context.source
        self._template = context.template
        self._tokenizer = context.tokenizer
        self._masked = context.recipe.loss_mask is not None
        self._has_partners = source.has_partners
        self._wants_chat = source.as_chat or source.system_prompt is not None
        self._wants_chat |= source.prompt_only and self._template.exists
        self._finder = AssistantFinder(context.template)
        survey = dataclasses.replace(context.survey, masked=self._masked)
        self._reader = RecordReader(source, survey, self.forms)
        self._reads_plain_chats = (
            self._template.exists
            and all(path is None for path in (source.text, source.messages, source.tools))
            and not (source.prompt_only or self._has_partners or self._tokenizer.processor)
        )

    def apply(self, record: Record) -> Document | Dropped:
        try:
            return self._plain_chat(record) or self._document(record) or Dropped("empty")
        except RecursionError:
            raise BadRecord("the record holds JSON text that is nested too deeply") from None
        except _NoTemplate as problem:
            raise InvalidRequest(f"{problem}{self.hint(record)}.") from None
        except Unclear as problem:
            if isinstance(problem, NeedsProcessor) and (why := self._tokenizer.no_processor):
                raise InvalidRequest(f"{record.where} holds an image or audio. {why}") from None
            if self.context.recipe.on_bad_row == "skip":  # `Suggest` explains only the first.
                return dataclasses.replace(bad_row(record.where, problem), unclear=record)
            raise BadRecord(f"{problem}{self.hint(record)}") from None

    def hint(self, record: Record) -> str:
        """A sentence with the options that give this record a row, or nothing if none does."""

        def works(options: Options) -> bool:
            trial = copy.copy(self)
            try:
                options = {"text": None, "messages": None, "tools": self._source.tools, **options}
                trial._source = source = dataclasses.replace(self._source, **options)
                survey = dataclasses.replace(self._reader.survey, tools_named=bool(source.tools))
                trial._reader = RecordReader(source, survey, self.forms)
                return trial._document(record) is not None
            except (BadRecord, CalibfeedError, RecursionError):
                return False

        found = working_options(columns_of(record.value).record, works)
        sources = " or ".join(f"Source(..., {options})" for options in found)
        return f". This record can be read with {sources}" if found else ""

    def _plain_chat(self, record: Record) -> Document | None:
        """A short cut to what `_document` gives, for a record in which it has nothing to find."""
        if not (self._reads_plain_chats and (found := turns.read_plain(record.value))):
            return None
        form, chat = found
        file_id = self.context.stream.file_ids[record.file]
        key = record_key(file_id, record.index, chat)
        origin = Origin(record.file, record.index, record.where, form, key=key)
        return self._chat(origin, chat)

    def _document(self, record: Record) -> Document | None:
        if record.problem is not None:
            raise BadRecord(record.problem)
        columns = columns_of(record.value)
        if self._has_partners:
            return self._with_partners(record, columns)
        if processor := self._tokenizer.processor:
            form, content, media = self._read_media(record, columns, processor)
        else:
            alone, media = not self._tokenizer.no_processor, ()
            form, content = self._reader.words(columns, named_alone=alone)
        if self._source.tools and columns.record:
            content = self._with_tools(content, columns, self._source.tools)
        origin = Origin(record.file, record.index, record.where, form)
        note_leftovers(origin, columns, content, self._source)
        if isinstance(content, Chat) and not (self._source.prompt_only or self._source.as_chat):
            origin.unanswered = says_nothing([m for m in content.messages if _is_answer(m)])
        file_id = self.context.stream.file_ids[record.file]
        cut = self._source.prompt_only
        prompt = _prompt_of(content) if cut and isinstance(content, Chat) else None
        origin.key = record_key(file_id, record.index, content, prompt)
        if processor and media:
            return self._with_media(origin, content, media, processor)
        if _is_empty(content):
            return None
        if isinstance(content, Tokens):
            if self._wants_chat or self._source.prompt_only:
                raise BadRecord(
                    "as_chat, system_prompt and prompt_only need text, and this record holds tokens"
                )
            return Document(origin, content)
        if isinstance(content, str):
            return self.text(origin, content)
        if self._source.prompt_only:
            content = _prompt_of(content)
            if all(message["role"] in OPENING_ROLES for message in content.messages):
                return None
        if self._template.exists or self._wants_chat or not _reads_as_text(content):
            return self._chat(origin, content)
        origin.unanswered = False
        origin.unread += ("tools",) * bool(content.tools)
        return self.text(origin, Exchange(content.messages).joined())

    def _with_partners(self, record: Record, columns: Columns) -> Document | None:
        """A record is empty if any of its named texts is."""
        origin = Origin(record.file, record.index, record.where, "text")
        patterns = (self._source.text, self._source.text_pair, self._source.target)
        if not columns.record:
            return None
        text, pair, target = texts = [each and fill(each, columns) for each in patterns]
        if not text or "" in texts:
            return None
        whole = checked_text("".join(filter(None, texts)), origin)
        note_leftovers(origin, columns, whole, self._source)
        file_id = self.context.stream.file_ids[record.file]
        origin.key = record_key(file_id, record.index, whole)
        return Document(origin, text, partners=Partners(text, pair, target))

    def _with_tools(self, content: Content, columns: Columns, path: str) -> Content:
        """Gives a chat the tools that the source names. Plain text has no place for them."""
        if isinstance(content, str) and self._wants_chat:
            content = Chat([{"role": "user", "content": content}])
        if isinstance(content, Chat):
            content.tools = named_tools(path, columns, self._reader.survey)
        return content

    def _read_media(
        self, record: Record, columns: Columns, processor: Processor
    ) -> tuple[str, Content, tuple[Attachment, ...]]:
        stream = self.context.stream
        find_file = functools.partial(stream.find_media, record.file)
        in_metadata = is_metadata(stream.files[record.file])
        found = Attachments(columns, find_file, processor.markers, in_metadata=in_metadata)
        form, content = self._reader.for_processor(
            columns, has_media=bool(found.listed), wordless=processor.wordless
        )
        media = found.place(content.messages) if isinstance(content, Chat) else found.listed
        return form, content, media

    def _with_media(
        self, origin: Origin, content: Content, media: tuple[Attachment, ...], processor: Processor
    ) -> Document:
        if isinstance(content, Tokens):
            raise BadRecord("the record has tokens beside its media, and a processor needs text")
        origin.kinds = tuple(each.kind for each in media)
        plain = not (self._template.exists or self._wants_chat or self._masked)
        if not (plain and isinstance(content, (str, Exchange))):
            if isinstance(content, str):
                asks = self._source.as_chat or (origin.form == "media" and bool(content))
                content = prompts.caption_chat(origin.kinds, content, asks=asks)
            if self._source.prompt_only:
                content = _prompt_of(content)
                said = "".join(message["content"] for message in content.messages)
                media = media[: sum(map(said.count, MARKS.values()))]
            return self._chat(origin, content, media)
        if isinstance(content, str):
            text = "".join(MARKS[kind] for kind in origin.kinds)
            text += "" if self._source.prompt_only else content
        else:
            text = (_prompt_of(content) if self._source.prompt_only else content).joined()
        text = checked_text(prompts.without_template(text, processor), origin)
        return Document(origin, text, media=Media(text, media))

    def text(self, origin: Origin, text: str) -> Document:
        if self._wants_chat:
            return self._chat(origin, Chat([{"role": "user", "content": text}]))
        origin.plain = True
        spans = text.spans if self._masked and isinstance(text, Segments) else None
        if spans == []:
            raise BadRecord("loss_mask='assistant' selects nothing, as this record has no answer")
        return Document(origin, checked_text(str(text), origin), framed=True, spans=spans)

    def _chat(self, origin: Origin, chat: Chat, attached: tuple[Attachment, ...] = ()) -> Document:
        if not self._template.exists:
            raise _NoTemplate(
                f"{origin.where} is to be read as a chat, but the tokenizer has no chat template. "
                "Use the tokenizer of an instruction-tuned model, or pass chat_template="
                + ". For plain text, leave out as_chat and system_prompt"
                * self._wants_chat
            )
        if self._masked and any(_is_answer(m) and m.get(PARTLY_LEARNED) for m in chat.messages):
            raise BadRecord("an answer is to be learned only in part, and a mask takes whole turns")
        chat = self._with_system_prompt(origin, chat)
        document = self.templated(origin, chat, attached)
        return self._ready_to_generate(document, chat) if self._source.prompt_only else document

    def _ready_to_generate(self, document: Document, chat: Chat) -> Document:
        """Renders the chat again, ending with the header of the assistant's next turn."""
        if isinstance(document.content, Tokens):
            ids = self._template.apply(chat, return_dict=False, add_generation_prompt=True)
            return dataclasses.replace(document, content=Tokens(np.array(ids, np.int32)))
        text = checked_text(self._template.render(chat, prompt=True), document.origin)
        media = document.media and Media(text, document.media.attachments)
        return dataclasses.replace(document, content=text, media=media)

    def templated(self, origin: Origin, chat: Chat, attached: tuple[Attachment, ...]) -> Document:
        """What the template makes of the chat, with the assistant's part if a mask is wanted."""
        with_tags = self._masked and has_tags(self._template, chat)
        alone = not (attached or self._source.prompt_only)
        tagged = tagged_text(self._finder, chat) if with_tags and alone else None
        text = tagged[0] if tagged else self._template.render(chat)
        origin.omitted = self._template.omitted(chat, text)
        if is_blank(checked_text(text, origin)):
            raise BadRecord("the chat template prints nothing for this chat")
        media = Media(text, attached) if attached else None
        if self._tokenizer.sanitizes_chats:
            if media:
                raise InvalidRequest(
                    "Images and audio cannot be used with a tokenizer that sets "
                    "sanitize_control_tokens."
                )
            return Document(origin, self._sanitized(chat))
        if tagged:
            return Document(origin, text, spans=tagged[1])
        if with_tags:
            return Document(origin, tagged_tokens(self._finder, chat, text), media=media)
        spans = self._finder.spans(chat, text) if self._masked else None
        framed = self._tokenizer.frames_chat(text)
        return Document(origin, text, framed=framed, spans=spans, media=media)

    def _with_system_prompt(self, origin: Origin, chat: Chat) -> Chat:
        """Adds the source's system prompt, unless the chat has its own."""
        given = self._source.system_prompt
        system = self.usual_system_prompt if given is None else given
        has_own = chat.messages[0]["role"] in OPENING_ROLES
        origin.preamble, markup = self._template.overhead("." if has_own else system or None)
        origin.markup = markup * len(chat.messages)
        if has_own or not system:
            return chat
        messages = [{"role": "system", "content": system}, *chat.messages]
        return dataclasses.replace(chat, messages=messages)

    def _sanitized(self, chat: Chat) -> Tokens:
        """Such a tokenizer encodes markers inside messages as text, which only it can do."""
        if self._masked:
            raise InvalidRequest(
                "loss_mask cannot be used with a tokenizer that sets sanitize_control_tokens."
            )
        return Tokens(np.array(self._template.apply(chat, return_dict=False), np.int32))


def _is_answer(message: Message) -> bool:
    return bool(message["role"] == "assistant")


def _prompt_of(chat: AnyChat) -> AnyChat:
    """The chat without the answer that it ends in, if it ends in one."""
    messages = list(chat.messages)
    while messages and _is_answer(messages[-1]):
        messages.pop()
    return dataclasses.replace(chat, messages=messages)


def _reads_as_text(chat: Chat) -> bool:
    """Whether a chat needs no template. ms-swift stores plain text as a lone assistant's turn."""
    first = chat.messages[0]
    lone = len(chat.messages) == 1 and _is_answer(first) and "tool_calls" not in first
    return lone or isinstance(chat, Exchange)


def _is_empty(content: Content) -> bool:
    if isinstance(content, str):
        return is_blank(content)
    if isinstance(content, Tokens):
        return not len(content.ids)
    return says_nothing(content.messages)


def checked_text(text: str, origin: Origin) -> str:
    """Refuses text that no tokenizer can encode, and counts its "<unk>" for the report."""
    try:
        data = text.encode()
    except UnicodeEncodeError as error:
        raise BadRecord(
            f"the text holds the lone surrogate {text[error.start]!r}, which is not a character"
        ) from None
    origin.placeholders = placeholders_in(data)
    return text


def placeholders_in(data: bytes) -> int:
    """How often a text says "<unk>". A search for one byte is many times faster than for five."""
    first = data.find(b"<")
    if first < 0 or not _PLACEHOLDER.search(data, first, data.rfind(b">") + 1):
        return 0
    return data.count(b"<unk>", first)
