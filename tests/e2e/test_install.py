"""A wheel holds all that a run needs, away from the checkout."""

import shutil
import subprocess
import sys

import pytest
import yaml

import dist_pref
from tests import tiny
from tests.launching import ROOT, finish, start
from tests.parity import PLAIN_SGD, assert_equals_oracle

ROWS = tiny.random_rows(5)


@pytest.mark.second_tier
def test_a_wheel_trains_with_zero(tmp_path, model_pair):
    def succeeds(*command, **environment):
        result = finish(start(command, tmp_path, **environment))
        assert result.returncode == 0, result.stderr[-3000:]
        return result.stdout

    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "dist_pref", source / "dist_pref")
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    succeeds(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-index", "--no-build-isolation", source)
    succeeds(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "-t", site, *tmp_path.glob("*.whl"))
    shutil.rmtree(source)

    keys = PLAIN_SGD | model_pair() | {"dataset_name": tiny.write_rows(tmp_path / "rows.jsonl", ROWS), "use_cpu": True}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(keys | {"output_dir": str(tmp_path / "out"), "backend": "zero2"}))
    assert str(site) in succeeds(sys.executable, "-c", "import dist_pref; print(dist_pref)", PYTHONPATH=site)
    succeeds(site / "bin/dist-pref", "train", "run.yaml", PYTHONPATH=site)
    assert_equals_oracle(dist_pref.Config.from_file(tmp_path / "run.yaml"), ROWS)


def test_deepspeed_is_not_imported_unless_chosen(tmp_path, policy):
    keys = (
        PLAIN_SGD
        | policy
        | {"dataset_name": tiny.write_rows(tmp_path / "rows.jsonl", ROWS[:2]), "output_dir": str(tmp_path / "out")}
    )
    code = f"import sys, dist_pref; dist_pref.train(dist_pref.Config(**{keys!r})); print('deepspeed' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True).stdout == "False\n"
