from harness.quantizers import corpus, quantizer, small_model  # noqa: F401
