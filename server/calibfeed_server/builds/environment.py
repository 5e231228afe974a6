"""The environment variables of the processes that build."""

import os

# For a worker on this machine or on Ray, unless its environment has other values.
QUIET_LIBRARIES = {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "TIKTOKEN_CACHE_DIR": "",  # Or tiktoken leaves a copy of each file that it reads in /tmp.
}
_PATH_VARIABLES = (
    *("PYTHONPATH", "HF_HOME", "HF_HUB_CACHE", "HF_TOKEN_PATH", "SSL_CERT_FILE"),
    *("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE"),
)
# Beyond this, fastokens gets slower.
_MOST_THREADS = 32


def thread_limits(cores: int) -> dict[str, str]:
    """The variables that keep the thread pools of a process to so many cores."""
    threads = str(min(cores, _MOST_THREADS))
    return {
        "FASTOKENS_BPE_THREADS": threads,
        "RAYON_NUM_THREADS": threads,  # tokenizers
        "TOKENIZERS_PARALLELISM": str(cores > 1).lower(),
        "OMP_NUM_THREADS": threads,  # Arrow and torch
        "OPENBLAS_NUM_THREADS": "1",
    }


def worker_environment(cores: int) -> dict[str, str]:
    """A worker's environment: the server's, without its tokens and with absolute paths."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("CALIBFEED_")}
    for name in _PATH_VARIABLES:
        if kept.get(name):
            paths = (os.path.abspath(os.path.expanduser(p)) for p in kept[name].split(os.pathsep))
            kept[name] = os.pathsep.join(paths)
    return QUIET_LIBRARIES | thread_limits(cores) | kept
