"""`calibfeed.generate`: its arguments, and its way from prompts to a sealed table."""

import contextlib
import importlib.util
import os
import tempfile
from typing import Any

from calibfeed.calls import Calls
from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.keywords import refuse_unknown
from calibfeed.contract.names import check_name
from calibfeed.contract.options import option_names
from calibfeed.contract.recipe import Recipe
from calibfeed.dataset import Dataset, Description
from calibfeed.generation.answer_table import AnswerTable, check_prompts
from calibfeed.generation.answer_writer import AnswerWriter
from calibfeed.generation.options import ROW_OPTIONS, Asking, Sampling
from calibfeed.generation.prompts import Prompts
from calibfeed.generation.put_keys import PutKeys
from calibfeed.transport.connection import Connection
from calibfeed.transport.tls import FilePath, Tls


def generate(
    prompts: Recipe | Description | str,
    *,
    url: str,
    model: str,
    name: str,
    api_key: str | None = None,
    server: str | None = None,
    auth_token: str | None = None,
    tls: bool | FilePath | Tls | None = None,
    timeout: float | None = None,
    **options: Any,
) -> Dataset:
    """Has `model`, on the OpenAI-compatible server at `url`, answer each prompt.

    `prompts` is a recipe, or a table or its name or id. Each prompt with its answer becomes a row
    of the live table `name`, which is sealed and returned. `report["answers"]` has its counts. Run
    again, this asks only for what is missing.

    It takes the arguments of `Client`, and these `options`:

    - `temperature`, `top_p`, `max_tokens`, `seed`, `stop` and `extra_body` for each request;
    - `tokenizer`, `seq_len`, `chat_template`, `template_kwargs`, `loss_mask` and
      `trust_remote_code` for the rows, each by default as for the prompts;
    - `concurrency`, `request_timeout` and `max_retries`;
    - `allow_fewer`, to seal the table although some prompts have no answer.
    """
    if isinstance(prompts, Description) and server is None:
        connection = prompts.feed.connection
    else:
        connection = Connection.to(server, auth_token=auth_token, tls=tls, timeout=timeout)
    return generate_on(connection, prompts, url, model, name, api_key, options)


def generate_on(
    connection: Connection,
    source: Recipe | Description | str,
    url: str,
    model: str,
    name: str,
    api_key: str | None,
    options: dict[str, Any],
) -> Dataset:
    """`generate`, on a connection that is already there."""
    sampling, asking, for_rows = _split(options)
    check_name(name)
    if importlib.util.find_spec("openai") is None:
        raise InvalidRequest("generate needs openai. Run: pip install 'calibfeed[openai]'.")
    from calibfeed.generation.model_server import ModelServer

    model_server = ModelServer(url, model, api_key, sampling, asking)
    with tempfile.TemporaryFile() as file:
        prompts = Prompts(_table(Calls(connection, Dataset), source), file)
        rows = _row_options(prompts.recipe, for_rows, sampling)
        left_out = check_prompts(prompts, rows, asking.allow_fewer)
        tokenizer = rows.pop("tokenizer")
        writer = AnswerWriter(connection, name, tokenizer, rows | {"on_bad_row": "skip"})
        keys = PutKeys(prompts.digest, model, sampling.fields)
        with contextlib.closing(AnswerTable(name, writer, keys, prompts.count)) as table:
            if not writer.sealed:
                missing = (p for p in prompts if p.row not in left_out and not table.has(p))
                answers = model_server.answers(missing, rows["template_kwargs"] or {})
                with contextlib.closing(answers):
                    for prompt, answer in answers:
                        table.add(prompt, answer)
        return table.seal(asking.allow_fewer)


def _split(options: dict[str, Any]) -> tuple[Sampling, Asking, dict[str, Any]]:
    groups = [option_names(Sampling), option_names(Asking), ["tokenizer", *ROW_OPTIONS]]
    refuse_unknown(options, [name for group in groups for name in group], "calibfeed.generate")
    sampling, asking, rows = ({n: options[n] for n in group if n in options} for group in groups)
    Recipe("any", **{"tokenizer": "any", **rows})  # A mistake in these must not cost a build.
    return Sampling(**sampling), Asking(**asking), rows


def _table(calls: Calls[Dataset], prompts: Any) -> Description:
    if isinstance(prompts, Recipe):
        return calls.prepare(prompts)
    if isinstance(prompts, Description):
        return prompts
    if isinstance(prompts, str) and not os.path.isfile(prompts):
        return calls.dataset(prompts)
    raise InvalidRequest(
        f"prompts must be a Recipe, or a table or its name or id, not {prompts!r:.80}. For a file "
        "or a list, pass Recipe(path, tokenizer=...) or Recipe(Source(rows=...), tokenizer=...)."
    )


def _row_options(recipe: Recipe, given: dict[str, Any], sampling: Sampling) -> dict[str, Any]:
    """The live table's options: those that were given, and else those of the prompts."""
    rows = {name: getattr(recipe, name) for name in ("tokenizer", *ROW_OPTIONS)}
    rows["trust_remote_code"] &= "tokenizer" not in given  # The trust was for that tokenizer.
    rows |= given
    rows["template_kwargs"] = {
        **(rows["template_kwargs"] or {}),
        **sampling.template_kwargs,
    } or None
    return rows
