"""The rules of each name in the contract's `COMPATS`."""

from calibfeed_server.compat.auto_round import AutoRound
from calibfeed_server.compat.gptq import Gptq
from calibfeed_server.compat.rules import Rules

RULES: dict[str | None, type[Rules]] = {None: Rules, "auto-round": AutoRound, "gptq": Gptq}
