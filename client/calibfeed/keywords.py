"""Keyword arguments that are passed on, checked by name."""

from collections.abc import Iterable

from calibfeed.checks import suggestion
from calibfeed.errors import InvalidRequest

# What other tools call our options.
_SPELLINGS = {
    "nsamples": "num_samples",
    "n_samples": "num_samples",
    "num_calibration_samples": "num_samples",
    "seqlen": "seq_len",
    "max_seq_length": "seq_len",
    "max_length": "seq_len",
    "rank": "dp_rank",
    "world_size": "dp_size",
    "drop_last": "tail",
    "processor": "tokenizer",
}


def refuse_unknown(given: Iterable[object], known: Iterable[str], where: str) -> None:
    names = list(known)
    for name in given:
        if name in names:
            continue
        ours = _SPELLINGS.get(str(name))
        hint = f" Did you mean {ours!r}?" if ours in names else suggestion(str(name), names)
        raise InvalidRequest(
            f"{where} has no option {name!r:.80}.{hint or ' It takes ' + ', '.join(names) + '.'}"
        )
