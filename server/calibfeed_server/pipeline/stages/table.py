"""The way of a row: every stage, in order."""

from calibfeed.contract.recipe import Source
from calibfeed_server.pipeline.stages.base import Stage
from calibfeed_server.pipeline.stages.encoding import Encode
from calibfeed_server.pipeline.stages.expanding import ExpandMedia
from calibfeed_server.pipeline.stages.filtering import Dedupe, Digest, Exclude, FilterRows
from calibfeed_server.pipeline.stages.fitting import Cut, EndInEos
from calibfeed_server.pipeline.stages.joining import Unwrap, Windows
from calibfeed_server.pipeline.stages.packing import Pack
from calibfeed_server.pipeline.stages.pairing import EncodePartners
from calibfeed_server.pipeline.stages.rendering import Render
from calibfeed_server.pipeline.stages.selecting import FilterRecords
from calibfeed_server.pipeline.stages.suggesting import Suggest

STAGES: tuple[type[Stage], ...] = (
    # In the map, one item at a time:
    FilterRecords,
    Render,  # A Record becomes a Document,
    Encode,  # which becomes a Sample.
    EncodePartners,
    ExpandMedia,
    # In the map, on the arrays of a whole chunk:
    Exclude,
    Cut,
    FilterRows,
    Digest,
    EndInEos,
    # In the fold:
    Suggest,
    Dedupe,
    Pack,  # Samples become Fitted rows.
)


def usual_stages(source: Source, fit: str) -> list[type[Stage]]:
    """The stages of a source. With `join`, the plan has read its records, and none is cut."""
    if source.join is None:
        return list(STAGES)
    later = [stage for stage in STAGES[STAGES.index(Encode) : -1] if stage is not Cut]
    return [Unwrap, *later, Windows if fit == "window" else Pack]
