"""What each backend saves from two ranks: the whole update, in the form of the model that it started from."""

import pytest

import dist_pref
from tests import stored, tiny
from tests.e2e.test_saved_models import (
    ADAM,
    BF16,
    DECAYING,
    ROWS,
    assert_fits_its_origin,
    assert_keeps_the_update,
    save_bf16_model,
    save_vision_model,
    tensors,
)
from tests.launching import BACKENDS, Results
from tests.parity import DEVICES, PLAIN_SGD, assert_equals_oracle


@pytest.fixture(scope="module", params=DEVICES)
def launch(request, tmp_path_factory, two_ranks):
    """Each backend's runs, on two ranks."""
    folder = tmp_path_factory.mktemp("saved")
    common = PLAIN_SGD | {"dataset_name": tiny.write_rows(folder / "rows.jsonl", ROWS), "ddp_timeout": 120}
    common |= {"use_cpu": request.param == "cpu", "per_device_train_batch_size": 2}
    bf16 = ADAM | {"model_name_or_path": save_bf16_model(folder / "bf16"), "save_strategy": "steps", "save_steps": 3}
    runs = {
        "bf16": bf16 | BF16,
        "bf16-resumed": bf16 | BF16,
        "gemma3": DECAYING | {"model_name_or_path": save_vision_model(folder / "gemma3", "gemma3"), "bf16": True},
        "qwen3_5": DECAYING | {"model_name_or_path": save_vision_model(folder / "qwen3_5", "qwen3_5")},
        "mxfp4": {
            "model_name_or_path": stored.save_quantised(folder, "mxfp4")[0],
            "learning_rate": 0.1,
            "num_train_epochs": 1,
        },
    }
    keys = {"ddp-float32": common | bf16 | {"backend": "ddp"}}
    for backend in BACKENDS:
        keys |= {f"{backend}-{name}": common | own | {"backend": backend} for name, own in runs.items()}
        keys[f"{backend}-bf16-resumed"]["resume_from_checkpoint"] = str(folder / f"{backend}-bf16/checkpoint-3")
    keys["fsdp2-offloaded"] = keys["fsdp2-bf16"] | {"cpu_offload": "all"}
    keys["fsdp-from-fsdp2"] = keys["fsdp2-bf16-resumed"] | {"backend": "fsdp"}
    keys = {name: each | {"output_dir": str(folder / name)} for name, each in keys.items()}
    results = Results(two_ranks[request.param], {name: ("train", each) for name, each in keys.items()})

    def config(name):
        assert "error" not in results[name][0], results[name][0]["error"]
        return dist_pref.Config(**keys[name])

    return config


@pytest.mark.parametrize("name", [*(f"{backend}-bf16" for backend in BACKENDS), "fsdp2-offloaded", "fsdp-from-fsdp2"])
def test_every_backend_keeps_a_small_update_in_bfloat16(launch, name):
    config = launch(name)
    assert_keeps_the_update(config.model_name_or_path, config.output_dir, launch("ddp-float32").output_dir)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_remainders_resume(launch, backend):
    resumed, unbroken = (launch(f"{backend}-{name}") for name in ("bf16-resumed", "bf16"))
    start, got, want = (tensors(path) for path in (resumed.model_name_or_path, resumed.output_dir, unbroken.output_dir))
    # Attention's backward on a GPU sums in no fixed order.
    limit = 0 if resumed.use_cpu else 0.05
    assert all((got[name] - want[name]).norm() <= limit * (want[name] - start[name]).norm() for name in want)


@pytest.mark.each_value
@pytest.mark.parametrize("launch", ["cpu"], indirect=True)
@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_no_backend_decays_or_rounds_a_tower(launch, backend, kind):
    assert_fits_its_origin(launch(f"{backend}-{kind}"))


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_rank_gets_the_dequantised_model(launch, backend):
    config = launch(f"{backend}-mxfp4")
    plain = config.model_copy(update={"model_name_or_path": f"{config.model_name_or_path}-plain"})
    assert_equals_oracle(plain, ROWS, "cpu" if config.use_cpu else "cuda", ranks=2)
