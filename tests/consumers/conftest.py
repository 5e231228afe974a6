from harness.quantizers import corpus, small_model  # noqa: F401
