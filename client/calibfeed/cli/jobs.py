"""calibfeed jobs"""

from typing import Any

import click

from calibfeed.cli.output import echo, emit_json, print_table, time_text
from calibfeed.cli.shared_options import client_command
from calibfeed.client import Client
from calibfeed.contract.plan import label
from calibfeed.v1 import job_pb2


@client_command
@click.option("--remove", metavar="NAME", help="Forget this job. Its running ranks then fail.")
def jobs(client: Client, remove: str | None, as_json: bool) -> None:
    """Show how far each group of each dynamic job has come, or remove a job.

    \b
    Example:
      calibfeed jobs --server calib:50051
      calibfeed jobs --server calib:50051 --remove sweep-7
    """
    connection = client.connection
    if remove is not None:
        connection.call("DeleteJob", job_pb2.DeleteJobRequest(name=label("--remove", remove)))
        return emit_json({"removed": remove}) if as_json else echo(f"Removed the job {remove}.")
    request = job_pb2.ListJobsRequest()
    found = connection.stream("ListJobs", request, lambda call: [_describe(r.job) for r in call])
    return emit_json(found) if as_json else _print(found)


def _describe(job: job_pb2.Job) -> dict[str, Any]:
    passes = [
        {
            "task": each.task,
            "epoch": each.epoch,
            "dataset_id": each.dataset_id,
            "batch_size": each.batch_size,
            "batches": each.batches,
            "claimed": [each.claimed.get(dp_rank, 0) for dp_rank in range(each.dp_size)],
        }
        for each in job.passes
    ]
    return {"name": job.name, "last_used": job.last_used, "expires": job.expires, "passes": passes}


def _print(found: list[dict[str, Any]]) -> None:
    if not found:
        return echo("No dynamic jobs.")
    rows = [
        [
            job["name"],
            each["task"],
            each["epoch"],
            each["dataset_id"][:12],
            f"{sum(each['claimed'])}/{each['batches'] or 'live'}",
            time_text(job["last_used"]),
            " ".join(f"{dp_rank}:{count}" for dp_rank, count in enumerate(each["claimed"])),
        ]
        for job in found
        for each in job["passes"]
    ]
    return print_table(
        ["JOB", "TASK", "EPOCH", "DATA SET", "CLAIMED", "LAST USED", "DP_RANK:BATCHES"], rows
    )
