"""Each kind of model on two ranks that use different parts of it, against the oracle."""

import pytest

from tests import oracle, tiny
from tests.launching import run_jobs
from tests.parity import DEVICES, assert_equals_oracle, assert_same_run
from tests.test_adapters import EXTRAS
from tests.test_backends import ADAM, OTHER, Launch
from tests.test_models import PAST_A_THRESHOLD
from tests.tiny_vision import as_conversation, rows_with_images

# In the last micro-batch the second rank has nothing.
ROWS = tiny.random_rows(13)
# Each rank sees two tokens of its own, and so routes to few experts.
FEW_TOKENS = [
    {"prompt_ids": [token] * 2, "chosen_ids": [token] * (1 + n), "rejected_ids": [token + 2] * 2}
    for n, token in enumerate([3, 3, 4, 4] * 2)
]
# By micro-batch: images on rank 0 alone, on neither, on rank 1 alone, and on both.
IMAGES = [1, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 0, 1]
KINDS = {
    "experts": ("mixtral", {"router_aux_loss_coef": 0.1}),
    "experts-coupled": ("mixtral", {"router_aux_loss_coef": 0.1, "loss_type": "aot"}),
    "experts-sliced": ("mixtral", {"router_aux_loss_coef": 0.1, "sequence_parallel_size": 2}),
    "separate-experts": ("switch_transformers", {}),
    "t5": ("t5", {}),
    "bart": ("bart", {}),
    "llava": ("llava", {}),
    "idefics3": ("idefics3", {}),
}
EVERYWHERE = ["experts", "separate-experts", "t5", "llava", "head", "modules-to-save", "dora"]
JOBS = {
    "ddp": [*EVERYWHERE, "qlora"],
    "fsdp": EVERYWHERE,
    "zero2": ["separate-experts", "llava", "qlora"],
} | dict.fromkeys(["fsdp2", "zero3"], (*KINDS, *EXTRAS, "transform-before-head", "long-rope"))


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def launches(device, tmp_path_factory, model_pair):
    """One launch serves all the backends."""
    launches, base = {}, model_pair()["model_name_or_path"]
    for backend, names in JOBS.items():
        folder = tmp_path_factory.mktemp(backend)
        launch = launches[backend] = Launch(folder, backend, device, model_pair)
        launch.rows = {}
        for name in names:
            kind, keys = KINDS.get(name, ("llama", {}))
            rows = written = FEW_TOKENS if name in ("experts", "separate-experts") else ROWS
            if name in EXTRAS:
                keys = {"model_name_or_path": tiny.save_adapter(folder / f"{name}-adapter", base, **EXTRAS[name])}
            elif name == "qlora":
                keys = {"use_peft": True, "load_in_4bit": True}
            elif name == "long-rope":  # some ranks' batches pass its limit and run padded, while the others' share
                keys = model_pair("llama", **PAST_A_THRESHOLD["dynamic"][1] | {"max_position_embeddings": 18})
            elif name == "transform-before-head":
                keys = model_pair("bert", is_decoder=True, pad_token_id=2)
            else:
                keys = keys | OTHER | {"kind": kind}
            if kind in ("llava", "idefics3"):
                written = rows_with_images(folder, IMAGES)
                rows = [oracle.with_images(model_pair(kind)["model_name_or_path"], row) for row in written]
                written = list(map(as_conversation, written))
            data = tiny.write_rows(folder / f"{name}.jsonl", written)
            launch.add(name, keys | {"dataset_name": data, "learning_rate": 0.1, "ddp_timeout": 90})
            launch.rows[name] = rows
        if backend != "zero2":  # LLaVA never uses its tower's last layer, which then has no optimizer state
            keys = ADAM | {
                "kind": "llava",
                "dataset_name": str(folder / "llava.jsonl"),
                "max_steps": 2,
                "save_steps": 1,
            }
            launch.add("unbroken", keys)
            launch.add("resumed", keys | {"resume_from_checkpoint": str(folder / "unbroken/checkpoint-1")})
    jobs = {f"{backend} {name}": job for backend, launch in launches.items() for name, job in launch.jobs.items()}
    results = run_jobs(tmp_path_factory.mktemp("launch"), jobs)
    for backend, launch in launches.items():
        launch.results = {name: results[f"{backend} {name}"] for name in launch.jobs}
    return launches


@pytest.mark.parametrize("backend, name", [(backend, name) for backend in JOBS for name in JOBS[backend]])
def test_it_equals_the_oracle(launches, backend, name, device):
    launch = launches[backend]
    config = launch[name].config
    # Convolutions on a GPU round their inputs to 10 bits.
    tolerance = 5e-3 if device == "cuda" and name in ("llava", "idefics3") else 1e-4
    assert_equals_oracle(config, launch.rows[name], device, tolerance, ranks=2 // config.sequence_parallel_size)


@pytest.mark.parametrize("backend", [backend for backend in JOBS if backend != "zero2"])
def test_a_run_with_unused_weights_resumes(launches, backend, device):
    launch = launches[backend]
    assert_same_run(launch["resumed"].config, launch["unbroken"].config, 0 if device == "cpu" else 1e-3)
