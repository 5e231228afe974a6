"""`python -m calibfeed_server`, which `calibfeed serve` runs."""

import gc
import os
import sys

import click

from calibfeed.contract.errors import CalibfeedError
from calibfeed_server.runtime import allocator, flags, logs


@click.command(params=flags.options(), context_settings={"help_option_names": ["-h", "--help"]})
@click.pass_context
def main(context: click.Context, /, **_: object) -> None:
    """Run a calibfeed server.

    \b
    Example:
      calibfeed serve --listen 127.0.0.1:50051 --cache-dir ./cache
    """
    settings = flags.settings_from(context)
    logs.configure(settings)
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    # The server does no linear algebra, and starts its workers without keeping gRPC in them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    allocator.keep_freed_memory()
    allocator.share_one_heap()
    # While a thread runs Python, as an export's does, the event loop waits this long for the
    # interpreter's lock dozens of times in one call. Python's own 5 ms add up to half a second.
    sys.setswitchinterval(0.0001)

    gc.disable()  # Imports make many objects and no garbage.
    import uvloop

    from calibfeed_server.app import serve

    gc.freeze()
    gc.enable()
    try:
        uvloop.run(serve(settings))
    except (CalibfeedError, OSError) as error:
        raise click.ClickException(str(error)) from None
    # Python would wait for every thread, and one may be stuck on a site or a store that hangs.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


if __name__ == "__main__":
    main(prog_name="calibfeed serve")
