"""The options of `Dataset.loader`."""

from dataclasses import dataclass, field
from typing import Any, cast

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.options import check_options, one_of, option, strings, whole
from calibfeed.contract.plan import COLLATIONS, Plan
from calibfeed.loading.placement import check_device, check_dtype
from calibfeed.loading.ranks import find_share

_column = one_of("labels", "position_ids", "row_id", "is_repeat")


def _columns(name: str, value: Any) -> tuple[str, ...]:
    if isinstance(value, (set, frozenset)):
        value = sorted(value, key=str)
    names = strings(name, [value] if isinstance(value, str) else value)
    return tuple(dict.fromkeys(_column(f"each of {name}", item) for item in names))


@dataclass(frozen=True, kw_only=True)
class LoaderOptions(Plan):
    """A plan with options for collating. It finds this rank's share before any build starts."""

    dp_rank: int = option(cast(int, None), whole(0))
    dp_size: int = option(cast(int, None), whole(1))
    group_size: int = option(1, whole(1))
    mesh: Any = option(None, lambda name, value: value)  # `find_share` checks it.
    collate: str = option("pad", one_of(*COLLATIONS))
    pad_to: int | None = option(None, whole(1))
    padding_side: str | None = option(None, one_of("left", "right"))
    extra_columns: tuple[str, ...] = option((), _columns)
    device: Any = option(None, check_device)
    dtype: Any = option(None, check_dtype)
    prefetch: int | None = option(None, whole(0))

    # Whether the caller said dp_size=1, as one does whose ranks each have their own data.
    unsplit: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        check_options(self)
        if self.pad_to and self.collate != "pad":
            raise InvalidRequest(f"pad_to= pads, so it cannot go with collate={self.collate!r}.")
        dp_rank, dp_size = find_share(self.dp_rank, self.dp_size, self.group_size, self.mesh)
        # A mesh holds process groups, which cannot be copied or pickled.
        settled = {"unsplit": self.dp_size == 1, "dp_rank": dp_rank, "dp_size": dp_size}
        for name, value in {**settled, "group_size": 1, "mesh": None}.items():
            object.__setattr__(self, name, value)
        super().__post_init__()
