"""What a finished run leaves for people: a picture of its curves, and a model card."""

import json
import re
from pathlib import Path

from huggingface_hub import ModelCard, ModelCardData
from matplotlib.figure import Figure

from dist_pref import __version__
from dist_pref.log import printable
from dist_pref.training.config import Config

# Tells a card that a later run may replace from a README of the user's.
_CARD_MARK = "<!-- Written by dist_pref. Remove this line to keep a later run from replacing the file. -->"
CURVES_FILE = "curves.png"
_HUB_NAME = re.compile(r"[\w.-]+(/[\w.-]+)?", re.ASCII)
_CURVES = {"loss": "Loss", "rewards/margins": "Reward margin", "rewards/accuracies": "Reward accuracy"}
_SIDES = {"": "training", "eval_": "evaluation"}

Lines = list[dict[str, float | None]]


def card_name(output_dir: Path) -> str:
    readme = output_dir / "README.md"
    return "MODEL_CARD.md" if readme.is_file() and _CARD_MARK.encode() not in readme.read_bytes() else readme.name


def write_summary(folder: Path, config: Config, metric_lines: str, base_model: str, *, is_adapter: bool) -> None:
    lines = list(map(json.loads, metric_lines.splitlines()))
    _draw_curves(lines, folder / CURVES_FILE)
    header = ModelCardData(
        library_name="peft" if is_adapter else "transformers",
        # The hub refuses a card whose base model is anything but one of its names.
        base_model=base_model if _HUB_NAME.fullmatch(base_model) and not Path(base_model).exists() else None,
        tags=["dist_pref", "preference-training"],
    )
    card = ModelCard(f"---\n{header.to_yaml()}\n---\n\n{_card_text(config, lines[-1], base_model, is_adapter)}")
    card.save(folder / card_name(Path(config.output_dir)))


def _draw_curves(lines: Lines, file: Path) -> None:
    figure = Figure(figsize=(12, 3.5))
    figure.subplots_adjust(left=0.06, right=0.98, bottom=0.15, wspace=0.25)
    for axes, (key, title) in zip(figure.subplots(1, len(_CURVES)), _CURVES.items(), strict=True):
        for prefix, label in _SIDES.items():
            if points := [(line["step"], line[prefix + key]) for line in lines if line.get(prefix + key) is not None]:
                axes.plot(*zip(*points, strict=True), marker="." if len(points) < 50 else "", label=label)
        axes.set(title=title, xlabel="step")
        axes.locator_params("x", integer=True)
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    figure.savefig(file, dpi=110)


def _card_text(config: Config, last: dict[str, float | None], base_model: str, is_adapter: bool) -> str:
    def short(name: str | None) -> str:
        """A card may be published, so it gives no folders of this machine."""
        return code_span(Path(name).resolve().name if name and Path(name).exists() else str(name))

    kind = "A LoRA adapter for" if is_adapter else "A fine-tune of"
    table = "".join(
        f"| {title}, {label} | {last[prefix + key]:.4g} |\n"
        for prefix, label in _SIDES.items()
        for key, title in _CURVES.items()
        if last.get(prefix + key) is not None
    )
    return (
        f"{_CARD_MARK}\n\n# {short(config.output_dir)}\n\n"
        f"{kind} {short(base_model)}, trained by dist_pref {__version__} "
        f"on {short(config.dataset_name)} for {last['step']} steps, "
        f"with the loss {code_span(' + '.join(config.loss_type))}, "
        f"beta {config.beta:g} and a learning rate of {config.learning_rate:g}. `dist_pref.yaml` has every setting.\n\n"
        f"![Loss, reward margin and reward accuracy by step]({CURVES_FILE})\n\n"
        f"| At the last step | Value |\n|---|--:|\n{table}"
    )


def code_span(text: str) -> str:
    """For Markdown: one line, between more backticks than it holds in a row."""
    text = printable(text).replace("\n", r"\n")
    ticks = "`" * max(map(len, re.findall("`+", text)), default=0)
    return f"`{ticks} {text} {ticks}`" if ticks else f"`{text}`"
