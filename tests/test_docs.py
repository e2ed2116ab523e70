"""The manual stays true: its config reference is the config's own, and its examples run."""

import os
import re
from pathlib import Path

import pytest

import dist_pref
from dist_pref.training.flags import describe_keys

ROOT = Path(__file__).parent.parent
MARK = "<!-- Generated from the config. To rewrite: UPDATE_DOCS=1 bash launch/test.sh tests/test_docs.py -->\n"


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_config_reference_is_current():
    page = ROOT / "docs" / "config.md"
    expected = page.read_text().partition(MARK)[0] + MARK
    for title, keys in describe_keys():
        expected += f"\n## {title}\n\n| Key | Default | Meaning |\n|---|---|---|\n"
        expected += "".join(f"| `{key}` | `{default}` | {meaning} |\n" for key, default, meaning in keys)
    if os.environ.get("UPDATE_DOCS"):
        page.write_text(expected)
    assert page.read_text() == expected


@pytest.mark.parametrize(
    "code", [code for code in python_blocks("python.md") + python_blocks("drop-ins.md") if "torch.randn" in code]
)
def test_head_examples_give_gradients(code):
    names = {}
    exec(code, names)
    assert names["weight"].grad.any() and names["hidden"].grad.any()


def test_the_example_loss_registers():
    exec(python_blocks("losses.md")[0], {})
    assert dist_pref.Config(model_name_or_path="any", loss_type="squared_hinge").needs_reference


def test_the_demo_config_trains(tmp_path, policy, monkeypatch):
    monkeypatch.chdir(ROOT)
    config = dist_pref.Config.from_file(
        "launch/examples/demo.yaml", **policy, output_dir=str(tmp_path), learning_rate=1e-3
    )
    assert dist_pref.train(config)["eval_rewards/accuracies"] > 0.75


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
