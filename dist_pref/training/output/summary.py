"""What a finished run leaves for people: a picture of its curves, and a model card."""

import json
import re
import shutil
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import ModelCard, ModelCardData
from matplotlib.figure import Figure

from dist_pref import __version__
from dist_pref.data.report import Report
from dist_pref.log import printable
from dist_pref.losses.metrics import LENGTH_CORRELATION
from dist_pref.training.config import Config
from dist_pref.training.output.best import best_saved_step
from dist_pref.training.output.reporting import chosen_declines, metric_prefixes

# Tells a card that a later run may replace from a README of the user's.
_CARD_MARK = "<!-- Written by dist_pref. Remove this line to keep a later run from replacing the file. -->"
_README = "README.md"
_ADAPTER_KIND = "A LoRA adapter for"
CURVES_FILE = "curves.png"
_HUB_NAME = re.compile(r"[\w.-]+(/[\w.-]+)?", re.ASCII)
_CURVES = {
    "loss": "Loss",
    "rewards/margins": "Reward margin",
    "rewards/accuracies": "Reward accuracy",
    "rewards/chosen": "Chosen reward",
    "rewards/rejected": "Rejected reward",
    LENGTH_CORRELATION: "Correlation of margin and length difference",
}

Lines = list[dict[str, float | None]]


class DataSummary(NamedTuple):
    training: list[Report]
    evaluation: list[Report]
    # For each evaluation set that has rows which were also trained on.
    overlaps: dict[str, str]
    held_out: int  # of the training data's rows, by `test_split_size`


def card_name(output_dir: Path) -> str:
    readme = output_dir / _README
    return "MODEL_CARD.md" if readme.is_file() and _CARD_MARK.encode() not in readme.read_bytes() else _README


def copy_summary(run: Path, folder: Path, *, is_merged: bool) -> None:
    text = (run / card_name(run)).read_bytes()
    if is_merged:
        text = text.replace(b"library_name: peft", b"library_name: transformers", 1)
        text = text.replace(_ADAPTER_KIND.encode(), b"A merged LoRA fine-tune of", 1)
    (folder / _README).write_bytes(text)
    if (run / CURVES_FILE).is_file():
        shutil.copyfile(run / CURVES_FILE, folder / CURVES_FILE)


def write_summary(
    folder: Path, config: Config, metric_lines: str, data: DataSummary, base_model: str, *, is_adapter: bool
) -> None:
    lines = list(map(json.loads, metric_lines.splitlines()))
    _draw_curves(lines, metric_prefixes(config), folder / CURVES_FILE)
    header = ModelCardData(
        library_name="peft" if is_adapter else "transformers",
        # The hub refuses a card whose base model is anything but one of its names.
        base_model=base_model if _HUB_NAME.fullmatch(base_model) and not Path(base_model).exists() else None,
        tags=["dist_pref", "preference-training"],
    )
    step = best_saved_step(metric_lines, config)
    saved = next((line for line in lines if line["step"] == step), lines[-1])
    text = _card_text(config, lines[-1]["step"], saved, base_model, is_adapter)
    text += "".join(f"\n{warning}\n" for warning in chosen_declines(saved, metric_lines, config).values())
    text += _data_text(data)
    card = ModelCard(f"---\n{header.to_yaml()}\n---\n\n{text}")
    card.save(folder / card_name(Path(config.output_dir)))


def _draw_curves(lines: Lines, prefixes: dict[str, str], file: Path) -> None:
    figure = Figure(figsize=(12, 7))
    figure.subplots_adjust(left=0.06, right=0.98, bottom=0.08, top=0.94, wspace=0.25, hspace=0.35)
    for axes, (key, title) in zip(figure.subplots(2, 3).flat, _CURVES.items(), strict=True):
        for prefix, label in prefixes.items():
            if points := [(line["step"], line[prefix + key]) for line in lines if line.get(prefix + key) is not None]:
                axes.plot(
                    *zip(*points, strict=True), marker="." if len(points) < 50 else "", label=label.replace("$", r"\$")
                )
        axes.set(title=title, xlabel="step")
        axes.locator_params("x", integer=True)
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    figure.savefig(file, dpi=110)


def _card_text(config: Config, steps: int, saved: dict[str, float | None], base_model: str, is_adapter: bool) -> str:
    sources = [entry.path for entry in config.datasets] if config.datasets else [str(config.dataset_name)]
    kind = _ADAPTER_KIND if is_adapter else "A fine-tune of"
    table = "".join(
        f"| {title}, {label if prefix in ('', 'eval_') else _cell(code_span(label))} | {saved[prefix + key]:.4g} |\n"
        for prefix, label in metric_prefixes(config).items()
        for key, title in _CURVES.items()
        if saved.get(prefix + key) is not None
    )
    beta = "" if config.learns_chosen_alone else f", beta {config.beta:g}"
    chosen = f"The model is that of step {saved['step']}, the best by {code_span(config.best_metric)}.\n\n"
    return (
        f"{_CARD_MARK}\n\n# {_short(config.output_dir)}\n\n"
        f"{kind} {_short(base_model)}, trained by dist_pref {__version__} "
        f"on {', '.join(map(_short, sources))} for {steps} steps, "
        f"with the loss {code_span(' + '.join(config.loss_type))}{beta} "
        f"and a learning rate of {config.learning_rate:g}. The run's `dist_pref.yaml` has every setting.\n\n"
        f"{chosen if config.load_best_model_at_end else ''}![Loss and rewards by step]({CURVES_FILE})\n\n"
        f"| At step {saved['step']} | Value |\n|---|--:|\n{table}"
    )


def _data_text(data: DataSummary) -> str:
    lines = []
    for use, reports in {"Training": data.training, "Evaluation": data.evaluation}.items():
        for report in reports:
            name, bracket, split = report.label.rpartition(" (")
            source = (
                _short(name) + f" ({code_span(split[:-1])})"
                if bracket and not Path(report.label).exists()
                else _short(report.label)
            )
            lines.append(f"- {use}, {source}: kept {report.kept} of {report.rows} rows.")
            lines += [f"  - {count} {note.value}." for note, count in report.notes.items()]
    lines += [f"- {data.held_out} of the training data's rows were held out to evaluate on."] * bool(data.held_out)
    lines += [f"- {f'{code_span(name)}: ' if name else ''}{finding}" for name, finding in data.overlaps.items()]
    return "\n## Data\n\n" + "".join(f"{line}\n" for line in lines)


def _short(name: str) -> str:
    """A card may be published, so it gives no folders of this machine."""
    return code_span(Path(name).resolve().name if Path(name).exists() else name)


def _cell(text: str) -> str:
    return text.replace("|", r"\|")


def code_span(text: str) -> str:
    """For Markdown: one line, between more backticks than it holds in a row."""
    text = printable(text).replace("\n", r"\n")
    ticks = "`" * max(map(len, re.findall("`+", text)), default=0)
    return f"`{ticks} {text} {ticks}`" if ticks else f"`{text}`"
