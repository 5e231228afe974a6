"""Blocks of unpadded rows become batches. No two live arrays from here share memory."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.wire.blocks import Block, Tensor
from calibfeed.contract.wire.packed import PACKED
from calibfeed.loading.media import IGNORED_LABEL, MediaCollator
from calibfeed.loading.options import LoaderOptions
from calibfeed.loading.spares import LEAST_BYTES, Spares
from calibfeed.v1 import fetch_pb2

Arrays = dict[str, NDArray[Any]]

_LEAST_SPARED_TOKENS = LEAST_BYTES // np.dtype(np.int64).itemsize

# The tensor that the server must send for each extra column.
_MADE_FROM = {
    "labels": "is_repeat",
    "position_ids": "segments",
    "row_id": "row_id",
    "is_repeat": "is_repeat",
}


@dataclass(slots=True)
class _Frame:
    """Where the tokens of one batch go."""

    shape: tuple[int, int]
    # For each padded row: its cells that are not padding, and its tokens among the batch's.
    filled: list[tuple[tuple[int, slice], slice]] | None = None
    kept: NDArray[np.bool_] | None = None  # The tokens that are not cut.

    def hold(self, values: NDArray[Any], padding: int) -> NDArray[np.int64]:
        if self.filled is None:
            kept = values if self.kept is None else values[self.kept]
            return kept.reshape(self.shape).astype(np.int64)
        padded = np.full(self.shape, padding, np.int64)
        for cells, tokens in self.filled:
            padded[cells] = values[tokens]
        return padded

    def mask(self) -> NDArray[np.int64]:
        if self.filled is None:
            return _ones(self.shape)
        mask = np.zeros(self.shape, np.int64)
        for cells, _ in self.filled:
            mask[cells] = 1
        return mask


def _ones(shape: tuple[int, ...]) -> NDArray[np.int64]:
    """An array of ones, made in half the time that `np.ones` takes for one row."""
    ones = np.empty(shape, np.int64)
    ones.fill(1)
    return ones


def _in_spares(ids: NDArray[Any], spares: Spares) -> Arrays:
    """A large batch of rows of one length, in the memory of earlier batches."""
    wide, mask = spares.empty(ids.shape, np.int64), spares.empty(ids.shape, np.int64)
    wide[...], mask[...] = ids, 1
    return {"input_ids": wide, "attention_mask": mask}


class Collator:
    def __init__(self, options: LoaderOptions, model: dict[str, Any]) -> None:
        self._batch_size = options.batch_size
        self._collate = options.collate
        self._pad_to = options.pad_to
        self._left = (options.padding_side or model["padding_side"]) == "left"
        self._pad_token: int = model["pad_token_id"]
        self._media = MediaCollator(options, model, self._left) if "tensors" in model else None
        self._token_types = "token_type_ids" in model["model_input_names"] and not self._media
        self._columns = set(options.extra_columns)
        if options.collate == "flatten":
            self._columns.add("position_ids")
        self.extra_tensors = sorted({_MADE_FROM[name] for name in self._columns})
        self._plain = not (self._columns or self._token_types or self._media or self._pad_to)
        self.may_warn = options.batch_size > 1 and options.collate != "flatten" and not self._pad_to
        if "labels" in self._columns and model.get("encoder_decoder") and not self._media:
            warnings.warn(
                "This tokenizer is an encoder-decoder's, and these labels only repeat the inputs. "
                "Name what the model should write with Source(..., target=).",
                stacklevel=5,
            )

    def warning(self, share: fetch_pb2.Share) -> str | None:
        """What the caller should know about collating this share, if anything."""
        remedy = (
            "To avoid it, use batch_size=1 or collate='flatten', or prepare rows of one length "
            "with fit='pack' or fit='full'; order='longest_first' lessens it."
        )
        if self._media:
            remedy = "To avoid it, use batch_size=1; order='longest_first' lessens it."
        if self._collate == "pad" and share.padding:
            part = share.padding / (share.tokens + share.padding)
            return (
                f"Padding is {part:.1%} of the tokens in these batches, and some quantizers "
                f"calibrate on it despite the attention mask. {remedy}"
            )
        if self._collate == "truncate" and share.cut:
            part = share.cut / share.tokens
            return f"Cutting batches to their shortest row loses {part:.1%} of the tokens. {remedy}"
        return None

    def batches(self, block: Block, spares: Spares) -> Iterator[Arrays]:
        known = {"input_ids", "loss_mask", PACKED, *self.extra_tensors}
        if unknown := block.tensors.keys() - known:
            raise InvalidRequest(
                f"This data set has tensors that this client cannot collate: {sorted(unknown)}. "
                "Upgrade calibfeed to the server's version."
            )
        tensors = block.tensors
        lengths = tensors["input_ids"].row_lengths.tolist()
        positions = _counting(tensors["segments"].values) if "segments" in tensors else None
        ids, size, end = tensors["input_ids"].values, self._batch_size, 0
        plain = self._plain and len(tensors) == 1
        for first in range(0, block.rows, size):
            own = lengths[first : first + size]
            start, end = end, end + sum(own)
            if plain and own.count(own[0]) == len(own):
                # The usual batch. At one row each, every further call here would show in the rate.
                narrow = ids[start:end].reshape(len(own), -1)
                if end - start < _LEAST_SPARED_TOKENS:
                    wide = narrow.astype(np.int64)
                    yield {"input_ids": wide, "attention_mask": _ones(wide.shape)}
                else:
                    yield _in_spares(narrow, spares)
                continue
            rows = slice(first, first + size)
            batch = self._batch(tensors, positions, own, rows, slice(start, end))
            if self._media:
                batch = self._media.complete(batch, tensors, rows, own, spares.empty)
            yield batch

    def _batch(
        self,
        tensors: dict[str, Tensor],
        positions: NDArray[np.int64] | None,
        lengths: list[int],
        rows: slice,
        tokens: slice,
    ) -> Arrays:
        frame = self._frame(lengths)
        ids = tensors["input_ids"].values[tokens]
        batch: Arrays = {"input_ids": frame.hold(ids, self._pad_token)}
        # transformers finds the borders of flattened rows in position_ids only if there is no mask.
        if self._collate != "flatten":
            batch["attention_mask"] = frame.mask()
        if self._token_types:
            batch["token_type_ids"] = np.zeros(frame.shape, np.int64)
        if "loss_mask" in tensors:
            batch["loss_mask"] = frame.hold(tensors["loss_mask"].values[tokens], 0)
        if positions is not None:
            batch["position_ids"] = frame.hold(positions[tokens], 0)
        if "labels" in self._columns:
            counted = np.repeat(~tensors["is_repeat"].values[rows], lengths)
            if "loss_mask" in tensors:
                counted &= tensors["loss_mask"].values[tokens] != 0
            labels = np.where(counted, ids.astype(np.int64), IGNORED_LABEL)
            batch["labels"] = frame.hold(labels, IGNORED_LABEL)
        for name in ("row_id", "is_repeat"):
            if name in self._columns:
                batch[name] = tensors[name].values[rows].copy()
        return batch

    def _frame(self, lengths: list[int]) -> _Frame:
        if self._collate == "flatten":
            return _Frame((1, sum(lengths)))
        shortest, longest = min(lengths), self._pad_to or max(lengths)
        if shortest == longest:
            return _Frame((len(lengths), longest))
        if self._collate == "truncate":
            return _Frame((len(lengths), shortest), kept=_counting(np.array(lengths)) < shortest)
        filled, end = [], 0
        for row, length in enumerate(lengths):
            start, end = end, end + length
            cells = slice(longest - length, None) if self._left else slice(length)
            filled.append(((row, cells), slice(start, end)))
        return _Frame((len(lengths), longest), filled=filled)


def _counting(lengths: NDArray[Any]) -> NDArray[np.int64]:
    """0, 1, 2 and so on, starting again after each length."""
    starts: NDArray[np.int64] = np.repeat(np.cumsum(lengths, dtype=np.int64) - lengths, lengths)
    return np.arange(len(starts), dtype=np.int64) - starts
