"""Reads one record: by the columns that its source names, or else by the first form that fits."""

from collections.abc import Iterable
from dataclasses import dataclass

from calibfeed.contract.recipe import Source
from calibfeed_server.pipeline.items import (
    MEDIA_PARTS,
    BadRecord,
    Chat,
    Exchange,
    NeedsProcessor,
    Unclear,
)
from calibfeed_server.pipeline.records.attachments import column_with_media
from calibfeed_server.pipeline.records.chats import is_message_list
from calibfeed_server.pipeline.records.columns import Columns, as_text, fill
from calibfeed_server.pipeline.records.forms import exchanges, logs, texts, turns
from calibfeed_server.pipeline.records.forms.base import Form, Found, Survey
from calibfeed_server.pipeline.records.forms.companions import whole_chat
from calibfeed_server.pipeline.records.named import named_chat
from calibfeed_server.sources import vocabulary
from calibfeed_server.sources.records import BareMedia

# The forms that are tried on a record with media before its text is taken for a caption.
_WITH_A_PROMPT = (logs.read, exchanges.read, exchanges.read_other, exchanges.read_chosen)


def recognised(columns: Columns, survey: Survey, forms: Iterable[Form]) -> Found | None:
    return next(filter(None, (form(columns, survey) for form in forms)), None)


@dataclass(frozen=True)
class RecordReader:
    source: Source
    survey: Survey
    forms: tuple[Form, ...]

    def words(self, columns: Columns, *, named_alone: bool) -> Found:
        """Refuses a record with media, unless `named_alone` and the source names its words."""
        alone = named_alone and (self.source.text or self.source.messages)
        if (key := None if alone else column_with_media(columns)) is None:
            form, content = self._named(columns) or self._unnamed(columns)
            if not alone and type(content) is Chat:
                key = columns.filled((*vocabulary.CHAT_MEDIA, *vocabulary.VIDEOS))
        if key is not None:
            raise NeedsProcessor(
                f"the record comes with {key!r}, which a text tokenizer cannot encode. Pass the "
                "model's processor as tokenizer= (the loaded object, if its name is not enough), "
                "or use the words alone"
            )
        for message in content.messages if isinstance(content, Chat) else ():
            if parts := message.get(MEDIA_PARTS):
                raise NeedsProcessor(
                    f"a message has a part of type {parts[0]['type']!r}, which a text tokenizer "
                    "cannot encode. Pass the model's processor as tokenizer="
                )
        return form, content

    def for_processor(self, columns: Columns, *, has_media: bool, wordless: bool) -> Found:
        """Text in a record whose columns hold media is its caption, if the model takes words."""
        if wordless and not has_media:
            raise BadRecord(
                "the record holds no image or audio, and this model takes nothing else; its "
                f"columns are {columns.listed()}. For a folder, pass a pattern such as DIR/**/*.jpg"
            )
        if wordless or isinstance(columns.record, BareMedia):
            # Such a record has no column of words, so a pattern is the very text.
            return "media", "" if wordless else self.source.text or ""
        found = self._named(columns) or (self._beside_media(columns) if has_media else None)
        form, content = found or self._unnamed(columns)
        video = columns.filled(vocabulary.VIDEOS)
        if video and isinstance(content, Chat) and self.source.messages is None:
            raise BadRecord(f"the chat comes with {video!r}; only images and audio are read")
        return "caption" if has_media and form == "text" else form, content

    def _named(self, columns: Columns) -> Found | None:
        if not columns.record:
            return "text", ""
        if self.source.text is not None:
            return "text", fill(self.source.text, columns)
        if self.source.messages is not None:
            return named_chat(self.source.messages, columns, self.survey)
        return None

    def _unnamed(self, columns: Columns) -> Found:
        if found := recognised(columns, self.survey, (*self.forms, texts.guess)):
            return found
        problem = f"no column is clearly the text; the columns are {columns.listed()}"
        if all(str(key).isdecimal() for key in columns.record):
            raise BadRecord(
                f"{problem}. If pandas wrote this, write it again with orient='records'"
            )
        raise Unclear(problem)

    def _beside_media(self, columns: Columns) -> Found | None:
        """None for a chat or tokens, which are recognised as in any record."""
        if columns.first((*vocabulary.CHATS, vocabulary.TOKENS)) is not None:
            return None
        if exchange := recognised(columns, self.survey, _WITH_A_PROMPT):
            return exchange
        caption = columns.take(key := columns.first(vocabulary.CAPTIONS))
        if is_message_list(caption):
            return turns.read_column(columns, key, self.survey)
        # Of several captions, the first.
        caption = as_text(next(iter(caption), None) if isinstance(caption, list) else caption, key)
        if (asked := columns.first(vocabulary.REQUESTS)) is not None:
            said = [{"role": "user", "content": as_text(columns.take(asked), asked)}]
            said += [{"role": "assistant", "content": caption}] if caption else []
            return "prompt/caption", whole_chat(said, columns, self.survey, Exchange)
        return ("text", caption) if key is not None or not columns.wordy() else None
