"""What a build settles about a `table://` source once it has its tokenizer. It runs in a worker."""

from dataclasses import replace
from typing import TYPE_CHECKING

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.plurals import counted
from calibfeed.contract.recipe import Recipe
from calibfeed_server.sources.access import Access
from calibfeed_server.sources.kinds.base import ResolvedSource
from calibfeed_server.sources.kinds.prepared_tables import PreparedTable
from calibfeed_server.store.manifest import TOKENIZER_FILE

if TYPE_CHECKING:
    from calibfeed_server.pipeline.tokenizer.loaded import Tokenizer


def for_build(
    source: ResolvedSource, recipe: Recipe, tokenizer: "Tokenizer", access: Access
) -> ResolvedSource:
    """The source as this recipe reads it. Raises for a table of another vocabulary."""
    if not isinstance(table := source.data, PreparedTable):
        return source
    manifest = table.manifest(access)
    if manifest["identity"]["tokenizer"] != tokenizer.fingerprint and (
        difference := _difference(table, tokenizer, access)
    ):
        raise InvalidRequest(
            f"{source.source.label} was made with the tokenizer "
            f"{manifest['recipe']['tokenizer']['path']}, and {difference}. Pass that tokenizer, or "
            "prepare the table's own sources with this one."
        )
    return replace(source, data=replace(table, unpacked=recipe.fit in ("pack", "pack_whole")))


def _difference(table: PreparedTable, tokenizer: "Tokenizer", access: Access) -> str | None:
    """Says how the table's vocabulary differs from the tokenizer's, if it does."""
    from calibfeed_server.pipeline.tokenizer.decoding import Decoder

    if TOKENIZER_FILE not in table.manifest(access)["files"]:
        return "keeps no copy of its vocabulary, with which another tokenizer's could be compared"
    theirs, ours = Decoder(table.folder(access)).vocabulary(), tokenizer.reference.get_vocab()
    if not (others := {token for token, _ in theirs.items() ^ ours.items()}):
        return None
    return (
        f"this one has another vocabulary: it differs in {counted(len(others), 'token')}, such as "
        f"{min(others)!r:.60}"
    )
