"""`python -m calibfeed`, for where the `calibfeed` script is not on the PATH."""

from calibfeed.cli import main

if __name__ == "__main__":
    main(prog_name="calibfeed")
