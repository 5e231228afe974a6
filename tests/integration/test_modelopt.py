from harness.checkpoints import PROJECTIONS, saved_tensors

ENVIRONMENT = "modelopt"


def test_the_example_calibrates_every_projection(quantizer, small_model, corpus, tmp_path):
    quantizer.example("with_modelopt.py", small_model, corpus, "out")
    ranges = saved_tensors(tmp_path / "out", "_proj.input_quantizer._amax")
    assert len(ranges) == PROJECTIONS
    assert all(largest > 0 for largest in ranges.values())
