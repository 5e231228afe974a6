import json

from harness.checkpoints import PROJECTIONS, saved_tensors
from harness.commands import run
from harness.environments import LOCKS, install
from harness.media import SMOLVLM, picture, processor, write_jsonl
from harness.programs import ROOT

ENVIRONMENT = "llm-compressor"


def test_the_environment_has_only_the_thin_client(quantizer):
    names = ["llmcompressor", "calibfeed", "fastokens", "uvloop", "grpc_health"]
    code = f"from importlib.util import find_spec; print(*filter(find_spec, {names}))"
    assert quantizer.run("-c", code).split() == ["llmcompressor", "calibfeed"]


def test_gptq_gives_the_weights_of_the_same_tokens_in_a_plain_loader(
    quantizer, small_model, corpus
):
    weights = quantizer.probe("gptq_weights.py", small_model, corpus)
    assert weights["ours"] == weights["same tokens"]
    assert weights["ours"] != weights["other tokens"]


def test_shares_are_those_of_get_rank_partition(quantizer, small_model, corpus):
    plans = [(512, 1), (512, 8), (512, 3), (512, 7), (10, 4), (5, 5), (127, 6)]
    *worlds, rounded = quantizer.probe(
        "rank_partitions.py", small_model, corpus, json.dumps([*plans, (90, 10)])
    )
    for (num_samples, _), shares in zip(plans, worlds, strict=True):
        assert sum(len(share["ours"]) for share in shares) == num_samples
        assert [share["ours"] for share in shares] == [share["theirs"] for share in shares]

    # It divides in floating point, where 90 * (7 / 10) falls short of 63.
    assert [len(share["theirs"]) for share in rounded] == [9, 9, 9, 9, 9, 9, 8, 10, 9, 9]
    assert [len(share["ours"]) for share in rounded] == [9] * 10


def test_the_example_runs_in_one_process_with_a_private_server(small_model, corpus, tmp_path):
    # The quantizer's pins hold, so this also shows that the server's ranges admit them.
    theirs = (LOCKS / "llm-compressor.txt").read_text()
    ours = (LOCKS / "server.txt").read_text().splitlines()
    further = [pin for pin in ours if f"\n{pin.partition('==')[0]}==" not in theirs]
    (tmp_path / "pins.txt").write_text(theirs + "\n".join(further))
    python = install(tmp_path, "--requirements", "pins.txt", f"calibfeed[server] @ {ROOT.as_uri()}")

    example = ROOT / "examples" / "with_llm_compressor.py"
    env = {"CALIBFEED_CACHE_DIR": str(tmp_path / "cache"), "OMP_NUM_THREADS": "1"}
    printed = run(python, example, small_model, corpus, "out", env=env, cwd=tmp_path)

    assert "calibrates on 32 rows" in printed
    assert len(saved_tensors(tmp_path / "out", ".weight_packed")) == PROJECTIONS


def test_the_example_runs_under_torchrun(quantizer, small_model, corpus, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    printed = quantizer.example(
        "with_llm_compressor.py", small_model, corpus, "out", launcher=torchrun
    )
    assert printed.count("calibrates on 16 rows") == 2
    assert len(saved_tensors(tmp_path / "out", ".weight_packed")) == PROJECTIONS


def test_the_example_with_images_calibrates_on_their_pixels(quantizer, tmp_path):
    from transformers import AutoConfig, AutoModelForImageTextToText

    config = AutoConfig.from_pretrained(SMOLVLM)
    config.text_config.num_hidden_layers = config.vision_config.num_hidden_layers = 2
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, config=config, dtype="float32")
    for part in (model, processor(SMOLVLM)):
        part.save_pretrained(tmp_path / "model")

    def weights(name, first_seed):
        """The words and the images' sizes are the same each time."""
        records = [{"image": f"{n}.png", "caption": f"Picture {n}."} for n in range(8)]
        source = write_jsonl(tmp_path / name / "rows.jsonl", records)
        for number in range(8):
            picture(first_seed + number).save(source.with_name(f"{number}.png"))
        printed = quantizer.example("with_images.py", tmp_path / "model", source, f"{name}/out")
        assert "pixel_values" in printed
        return saved_tensors(tmp_path / name / "out", ".weight_packed")

    one, other = weights("one", 0), weights("other", 8)
    assert len(one) == len(other) == PROJECTIONS
    assert not any(one[name].equal(other[name]) for name in one)
