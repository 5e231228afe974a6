from harness.checkpoints import PROJECTIONS, saved_tensors

ENVIRONMENT = "gptqmodel"


def test_the_example_runs(quantizer, small_model, corpus, tmp_path):
    # On two cores its default is one worker, with which its own thread pool refuses to start.
    quantizer.env["GPTQMODEL_CPU_WORKERS"] = "2"
    quantizer.example("with_gptqmodel.py", small_model, corpus, "out")
    assert len(saved_tensors(tmp_path / "out", ".qweight")) == PROJECTIONS
