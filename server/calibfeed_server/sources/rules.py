"""How a `compat` may change the reading of a source."""

from collections.abc import Iterator, Sequence

from calibfeed.contract.recipe import Recipe
from calibfeed_server.sources.records import Pick
from calibfeed_server.sources.sampling.segments import Segment


class ReadingRules:
    # Whether a JSON object of strings holds a record under each key, even without digits in them.
    any_keys_are_ids = False

    def shuffled(
        self, segments: Sequence[Segment], recipe: Recipe
    ) -> tuple[Iterator[Pick], str] | None:
        """The records in another order than calibfeed's own, and its name for the report."""
        return None
