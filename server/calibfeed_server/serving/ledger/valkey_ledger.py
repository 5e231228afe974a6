"""The ledger that replicas share.

    calibfeed:jobs       a sorted set of the jobs' names, by when they expire
    calibfeed:finished   the same, of the jobs whose batches are all claimed
    calibfeed:job:NAME   a hash of all that is known of one job, so that it expires whole

The hash has these fields. A task's name comes last, since it may hold a colon.

    about:format  about:token  about:last_used  about:expires
    about:terms:TASK                 as JSON
    about:steps:EPOCH:DP_RANK:TASK   how many batches the group has
    claimed:EPOCH:TASK               how many all groups have
    batch:STEP:EPOCH:DP_RANK:TASK    one claim
    token:TOKEN  series:SERIES       a stored token; the last token of a series
    open:EPOCH:TASK                  there while the pass has unclaimed batches, or may get more
    open_passes                      how many of those there are
    keeps_tokens                     there once an older server has claimed
"""

from dataclasses import replace
from typing import TYPE_CHECKING

from calibfeed_server.runtime.settings import Settings
from calibfeed_server.serving.ledger import claims, tokens
from calibfeed_server.serving.ledger.claims import Ask, Grant, Job, Ledger, Pass, Terms
from calibfeed_server.store.replicated.valkey_link import reaching

if TYPE_CHECKING:
    from valkey.asyncio import Valkey

FORMAT_VERSION = 1

_JOBS = "calibfeed:jobs"
_FINISHED = "calibfeed:finished"
_JOB = "calibfeed:job:"

# About 30 years. Lua would write a much larger time with an exponent, which Valkey refuses.
_LONGEST_IDLE_SECONDS = 1e9

# A script is atomic but is not rolled back, so every refusal comes before the job is changed.
# Running it twice is harmless: the second run finds the claims of the first, and the token that
# the first added to the series.
_CLAIM = """
local jobs, job, finished = KEYS[1], KEYS[2], KEYS[3]
local format, name, task, epoch, dp_rank, terms, token = unpack(ARGV, 1, 7)
local step, count, batches = tonumber(ARGV[8]), tonumber(ARGV[9]), tonumber(ARGV[10])
local idle, max_jobs = tonumber(ARGV[11]), tonumber(ARGV[12])
local last_token, next_token, old_token, first_token = unpack(ARGV, 13, 16)
local growing = ARGV[17] == '1'
local function get(field) return redis.call('HGET', job, field) end
local function series(of) return 'series:' .. string.match(of, '^[^.]*') end

local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
-- A write comes first, so that a former primary fails and does not judge by its stale copy.
redis.call('ZREMRANGEBYSCORE', jobs, '-inf', now - 1)
redis.call('ZREMRANGEBYSCORE', finished, '-inf', now - 1)
local unfinished = redis.call('ZCARD', jobs) - redis.call('ZCARD', finished)
local found_format, found_terms = get('about:format'), get('about:terms:' .. task)
local group = epoch .. ':' .. dp_rank .. ':' .. task
local steps = tonumber(get('about:steps:' .. group) or 0)

if found_format and tonumber(found_format) > tonumber(format) then
    return {'newer', found_format}
elseif token ~= '' and not get('token:' .. token) and token > (get(series(token)) or '') then
    return {'lost'}
elseif found_terms and found_terms ~= terms then
    return {'other_terms', found_terms}
elseif step > steps then
    return {'lost'}
elseif not found_format and unfinished >= max_jobs then
    return {'full'}
end

local claimed_field = 'claimed:' .. epoch .. ':' .. task
local claimed = tonumber(get(claimed_field) or 0)
local granted, new = {}, 0
for at = step, step + count - 1 do
    local field = 'batch:' .. at .. ':' .. group
    if at < steps then
        table.insert(granted, tonumber(get(field)))
    elseif claimed + new < batches then
        redis.call('HSET', job, field, claimed + new)
        table.insert(granted, claimed + new)
        new = new + 1
    else
        break
    end
end
-- HDEL and HSETNX return how many fields they changed, so a pass is counted only once.
local open_field = 'open:' .. epoch .. ':' .. task
if not growing and claimed + new >= batches then
    redis.call('HINCRBY', job, 'open_passes', 0 - redis.call('HDEL', job, open_field))
elseif new > 0 or claimed == 0 then
    redis.call('HINCRBY', job, 'open_passes', redis.call('HSETNX', job, open_field, ''))
end
if new > 0 then
    if string.match(get('about:token') or '', '^%x') then
        redis.call('HSET', job, 'keeps_tokens', '')
    end
    local fresh_token = get(series(last_token)) == last_token and next_token or first_token
    if not get('keeps_tokens') then redis.call('HDEL', job, 'token:' .. old_token) end
    redis.call('HSET', job, claimed_field, claimed + new, 'about:steps:' .. group, steps + new,
        'about:format', format, 'about:terms:' .. task, terms,
        'about:token', fresh_token, 'token:' .. fresh_token, '', series(fresh_token), fresh_token)
end

redis.call('HSET', job, 'about:last_used', now, 'about:expires', now + idle)
redis.call('PEXPIREAT', job, now + idle)
redis.call('ZADD', jobs, now + idle, name)
if tonumber(get('open_passes') or 1) > 0 then
    redis.call('ZREM', finished, name)
else
    redis.call('ZADD', finished, now + idle, name)
end
local last_expiry = tonumber(redis.call('ZRANGE', jobs, -1, -1, 'WITHSCORES')[2])
redis.call('PEXPIREAT', jobs, last_expiry)
redis.call('PEXPIREAT', finished, last_expiry)
return {'granted', get('about:token'), granted, new, get(series(last_token)) or ''}
"""


class ValkeyLedger(Ledger):
    """Keeps claims in Valkey, by Valkey's clock, so that the replicas' clocks need not agree."""

    def __init__(self, client: "Valkey", settings: Settings) -> None:
        super().__init__(settings)
        self._client = client
        self._script = client.register_script(_CLAIM)

    async def _claim(self, ask: Ask, last: str) -> tuple[Grant, str]:
        idle = min(self._settings.job_idle_seconds, _LONGEST_IDLE_SECONDS)
        arguments: list[str | int] = [
            *(FORMAT_VERSION, ask.job, ask.task, ask.epoch, ask.dp_rank, ask.terms.to_json()),
            *(ask.token, ask.step, ask.count, ask.claimable),
            *(max(1, round(1000 * idle)), self._settings.max_jobs),
            *(last, tokens.shifted(last, 1), tokens.shifted(last, 1 - tokens.KEPT), tokens.first()),
            int(ask.growing),
        ]
        with reaching():
            outcome, *facts = await self._script([_JOBS, _JOB + ask.job, _FINISHED], arguments)
        if outcome == "newer":
            raise claims.newer(int(facts[0]), FORMAT_VERSION)
        if outcome == "lost":
            raise claims.lost(ask)
        if outcome == "other_terms":
            if (held := Terms.from_json(facts[0])) != ask.terms and ask.terms.fits(held):
                return await self._claim(replace(ask, terms=held), last)
            raise claims.other_terms(ask, held)
        if outcome == "full":
            raise claims.full(ask, self._settings)
        grant, series_end = Grant(*facts[:3]), facts[3]
        return grant, grant.token if grant.new else max(last, series_end)

    async def jobs(self) -> list[Job]:
        found = []
        with reaching():
            for name in sorted(await self._client.zrange(_JOBS, 0, -1)):
                # In steps, so that a job with a million claims does not stall all others.
                scan = self._client.hscan_iter(_JOB + name, match="about:*", count=2000)
                about = {field.removeprefix("about:"): value async for field, value in scan}
                if await self._client.exists(_JOB + name) and "format" in about:
                    found.append(_decode_job(name, about))
        return found

    async def remove(self, job: str) -> None:
        with reaching():
            steps = self._client.pipeline(transaction=True)
            steps.delete(_JOB + job)
            steps.zrem(_JOBS, job)
            steps.zrem(_FINISHED, job)
            removed, *_ = await steps.execute()
        if not removed:
            raise claims.unknown(job)

    async def close(self) -> None:
        await self._client.aclose()


def _decode_job(name: str, about: dict[str, str]) -> Job:
    if int(about["format"]) > FORMAT_VERSION:
        raise claims.newer(int(about["format"]), FORMAT_VERSION)
    claimed: dict[tuple[str, int], dict[int, int]] = {}
    for field, steps in about.items():
        if field.startswith("steps:"):
            _, epoch, dp_rank, task = field.split(":", 3)
            claimed.setdefault((task, int(epoch)), {})[int(dp_rank)] = int(steps)
    passes = [
        Pass(task, epoch, Terms.from_json(about[f"terms:{task}"]), groups)
        for (task, epoch), groups in sorted(claimed.items())
        if f"terms:{task}" in about  # The scan may miss a task that began meanwhile.
    ]
    return Job(name, int(about["last_used"]) / 1000, int(about["expires"]) / 1000, passes)
