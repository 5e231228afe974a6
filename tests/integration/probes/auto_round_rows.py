"""The rows of auto-round's loader and of ours, or the error's name, for each case of a list."""

import json
import sys

from auto_round.calib_dataset import get_dataloader
from results import report, rows_of
from transformers import AutoTokenizer

import calibfeed


def theirs(spec, tokenizer, **options):
    return get_dataloader(AutoTokenizer.from_pretrained(tokenizer), dataset_name=spec, **options)


def ours(spec, **options):
    with calibfeed.Client() as client:
        return client.prepare(calibfeed.Recipe.from_auto_round(spec, **options)).loader()


def outcome(loader, case):
    try:
        return rows_of(loader(**case))
    except Exception as error:
        return f"{type(error).__name__}: {error}"


cases = json.loads(sys.argv[1])
report([{"ours": outcome(ours, case), "theirs": outcome(theirs, case)} for case in cases])
