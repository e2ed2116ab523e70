"""Data and config files as people save them, their limits, and the cache of their tokens."""

import csv
import gzip
import json
import math
import os
from pathlib import Path

import datasets
import pytest

import dist_pref
from dist_pref.common.hashing import hash_file
from dist_pref.data import cache
from dist_pref.data.read import json_rows
from tests import tiny
from tests.unit.test_data import rendered, user

ROWS = [
    {"prompt": 'Q, "é"\n', "chosen": "007", "rejected": "NA"},
    {"prompt": "R", "chosen": "1.50", "rejected": "null"},
]
PAIRS = [("<s>" + row["prompt"], row["chosen"] + "</s>", row["rejected"] + "</s>") for row in ROWS]


LINE = '{"prompt": "Q", "chosen": "3", "rejected": "4"}'


def as_lines(rows):
    return "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)


def write_csv(file, **dialect):
    file.parent.mkdir(exist_ok=True)
    with file.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.DictWriter(stream, list(ROWS[0]), **dialect)
        writer.writeheader()
        writer.writerows(ROWS)


WRITERS = {
    "rows.json": lambda file: file.write_text(json.dumps(ROWS, indent=2)),
    "rows [1].JSONL": lambda file: tiny.write_rows(file, ROWS),
    "rows.jsonl.gz": lambda file: file.write_bytes(gzip.compress("\n".join(map(json.dumps, ROWS)).encode())),
    "rows.csv": write_csv,
    "semicolons.CSV": lambda file: write_csv(file, delimiter=";", quoting=csv.QUOTE_ALL),
    "windows.jsonl": lambda file: file.write_bytes(f"\ufeff\r\n{as_lines(ROWS)}\n \n".replace("\n", "\r\n").encode()),
    "old-mac.ndjson": lambda file: file.write_bytes(as_lines(ROWS).replace("\n", "\r").encode()),
    "array.jsonl": lambda file: file.write_text(json.dumps(ROWS, indent="\t")),
    "extra.json": lambda file: file.write_text(json.dumps([row | {"score": math.nan, "id": 2**70} for row in ROWS])),
    "typed.csv": lambda file: file.write_text(
        '\ufeff\nPrompt, Chosen, Rejected, Note\n"Q, ""é""\n", 007, NA, x\n \nR, 1.50, "null",\n', encoding="utf-8"
    ),
    "joined.csv": lambda file: file.write_text(
        "".join(f"\ufeffprompt,chosen,rejected\n{row}\n" for row in ('"Q, ""é""\n",007,NA', "R,1.50,null"))
    ),
    "reordered.csv": lambda file: file.write_text(
        'prompt,chosen,rejected\n"Q, ""é""\n",007,NA\nprompt,rejected,chosen\nR,null,1.50\n'
    ),
    "remarks.csv": lambda file: file.write_text(
        'prompt;chosen;rejected;by, on, for, at, in\n"Q, ""é""\n";007;NA;[{"role": \nR;1.50;null;\n'
    ),
    "twice.jsonl": lambda file: file.write_text(
        as_lines(ROWS).replace("}", ', "m": {"value": 1, "value": 2}, "Image": "no"}')
    ),
    "capitals.parquet": lambda file: datasets.Dataset.from_list(
        [{name.title(): text for name, text in row.items()} for row in ROWS]
    ).to_parquet(file),
    "rows.tsv": lambda file: write_csv(file, delimiter="\t"),
    "rows.parquet": lambda file: datasets.Dataset.from_list(ROWS).to_parquet(file),
    "saved": lambda folder: datasets.Dataset.from_list(ROWS).save_to_disk(folder),
    "folder": lambda folder: write_csv(folder / "train.csv"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_kinds_of_file_agree_and_text_stays_text(read, tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert read(tmp_path / name) == PAIRS


def test_a_spreadsheets_blank_lines_are_not_pairs(read, tmp_path):
    (tmp_path / "rows.csv").write_text("prompt,chosen,rejected\nQ,3,4\n,,\n")
    assert read(tmp_path / "rows.csv") == [("<s>Q", "3</s>", "4</s>")]


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("rows.csv", "prompt,chosen,rejected\nQ,3,4\nHi, you,3,4\n", "line 3 has 4 fields, but the header has 3"),
        ("rows.csv", "prompt,chosen,rejected\nQ,3\n", "line 2 has 2 fields"),
        ("rows.csv", 'prompt,chosen,rejected\nQ,3,4\n"Q,3,4\nQ,3,4\n', "row on line 3: unexpected end of data"),
        ("rows.csv", "Prompt,PROMPT,chosen,rejected\nQ,R,3,4\n", "two columns stand for 'prompt'"),
        ("rows.csv", "prompt,chosen,rejected\n\udce9,3,4\n", "not UTF-8.*save it as UTF-8"),
        ("rows.jsonl.gz", "{}", "Not a gzipped file"),
        ("rows.parquet", "{}", "Cannot read .*rows.parquet"),
        ("rows.jsonl", f"{LINE}\n\n\n7\n", r"row 2 \(line 4\): it is 7 .* a row must be an object"),
        ("rows.jsonl", f'{LINE}\n{{"prompt": "Q",\n{LINE}', "line 3 is not valid JSON.*starts on line 2"),
        ("rows.json", f"[{LINE}\n{LINE}]", "line 2 is not valid JSON: a row must be followed by"),
        ("rows.json", f"[{LINE},\n{LINE}", "line 2 is not valid JSON"),
        ("rows.jsonl", LINE[:-1] + ', "chosen": "5"}', "line 1: it gives 'chosen' two values"),
        ("rows.jsonl", LINE.title()[:-1] + ', "Chosen": "5"}', "line 1: it gives 'Chosen' two values"),
        ("rows.jsonl", LINE.replace("Q", r"\ud83d"), "row 1: it holds half of a surrogate pair"),
        ("rows.jsonl", LINE.replace('"Q"', "[" * 10**5), "line 1: it is nested more than 100 levels"),
        ("rows.jsonl", LINE.replace('"Q"', "[" * 200 + "]" * 200), "row 1: it is nested more than 100 levels"),
        ("rows.jsonl", LINE[:-1] + ', "tools": "' + "[" * 10**5 + '"}', "row 1: it is nested more than 100 levels"),
        ("rows.jsonl", '{"chosen": "a b", "rejected": "a c"}\n' * 1000 + LINE, "row 1001: its format is explicit"),
        ("rows.jsonl", f"{LINE}\n" * 1000 + LINE[:-1] + ', "system": "S"}', "row 1001: .* make it a conversation"),
        ("rows.jsonl", f"{LINE}\n" * 1000 + LINE[:-1] + ', "images": ["a.png"]}', "row 1001: the row has images"),
        ("rows.jsonl", LINE.replace("prompt", "instruction")[:-1] + ', "history": 7}', "entry of 'history' is 7"),
        ("rows.csv", "prompt,chosen,rejected\n[{'role': 'user'},3,4\n", "messages that cannot be read"),
        ("rows.jsonl", '{"prompt": "Q"}\n\n{"prompt": \n', "line 3 is not valid JSON"),
        ("rows.json", '[\n{"prompt": "Q"},\n]', "line 3 is not valid JSON"),
    ],
    ids=lambda value: value[:30],
)
def test_a_broken_file_is_named_with_its_line(read, tmp_path, name, text, message):
    (tmp_path / name).write_text(text, errors="surrogateescape")
    with pytest.raises(dist_pref.UsageError, match=message):
        read(tmp_path / name)


def test_a_csv_with_a_trailing_separator_or_messages_in_a_cell(read, tmp_path):
    (tmp_path / "rows.csv").write_text('prompt,chosen,rejected\n"[{""role"": ""user"", ""content"": ""Q""}]",3,4,\n')
    assert read(tmp_path / "rows.csv") == [(rendered(user("Q")), "3</s>", "4</s>")]


def test_splits_and_slices(read, tmp_path):
    (tmp_path / "data").mkdir()
    tiny.write_rows(tmp_path / "data" / "train.jsonl", ROWS[:1])
    tiny.write_rows(tmp_path / "data" / "test.jsonl", ROWS)
    assert read(tmp_path / "data") == PAIRS[:1]
    assert read(tmp_path / "data", dataset_train_split="test[50%:]+train", dataset_num_proc=2) == PAIRS[::-1]
    with pytest.raises(dist_pref.UsageError, match="widen the slice"):
        read(tmp_path / "data", dataset_train_split="test[90%:]")
    with pytest.raises(dist_pref.UsageError, match="no split 'dev', only: train, test"):
        read(tmp_path / "data", dataset_train_split="dev")


def test_files_that_a_folders_splits_leave_out_are_refused(read, tmp_path):
    (tmp_path / "set/data").mkdir(parents=True)
    for name in ("data/train-1.jsonl", "data/train-2.JSONL", "more.jsonl"):
        tiny.write_rows(tmp_path / "set" / name, ROWS)
    (tmp_path / "set/statistics.json").write_text('{"rows": 6}')
    (tmp_path / "set/other.csv.bz2").touch()
    with pytest.raises(dist_pref.UsageError, match=r"would have more.jsonl, other.csv.bz2, data/train-2.JSONL. Name"):
        read(tmp_path / "set")
    (tmp_path / "set/README.md").write_text("---\nconfigs:\n- config_name: default\n  data_files: more.jsonl\n---\n")
    assert read(tmp_path / "set") == PAIRS


def test_a_late_column_of_nulls_changes_nothing(read):
    assert read([*ROWS * 500, ROWS[0] | {"system": None}])[-1] == PAIRS[0]


def test_a_folders_readme_can_narrow_its_parquet_files(read, tmp_path):
    datasets.Dataset.from_list(ROWS).to_parquet(tmp_path / "data/train.parquet")
    config = "{config_name: default, data_files: train.parquet, filters: [[prompt, ==, R]]}"
    (tmp_path / "data/README.md").write_text(f"---\nconfigs: [{config}]\n---\n")
    assert read(tmp_path / "data") == PAIRS[1:]


@pytest.mark.parametrize("write", ["to_parquet", "save_to_disk"])
def test_messages_in_a_json_column(read, tmp_path, write):
    kinds = {
        "prompt": datasets.List(datasets.Json()),
        **dict.fromkeys(["chosen", "rejected"], datasets.Value("string")),
    }
    table = datasets.Dataset.from_list([ROWS[0] | {"prompt": [user("Q")]}], datasets.Features(kinds))
    getattr(table, write)(path := tmp_path / ("rows.parquet" if write == "to_parquet" else "saved"))
    assert read(path) == [(rendered(user("Q")), "007</s>", "NA</s>")]


def test_an_empty_cell_is_reported(read, tmp_path, log):
    (tmp_path / "rows.csv").write_text("prompt,chosen,rejected\nQ,3,4\nQ,,4\n")
    assert read(tmp_path / "rows.csv")[1] == ("<s>Q", "</s>", "4</s>")
    assert "1 kept with an empty answer (first: row 2 (line 3))" in log.text


@pytest.mark.parametrize("workers", [None, 2])
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_bad_row_is_named_within_its_own_file_whatever_the_slice(read, tmp_path, suffix, workers):
    (tmp_path / "data").mkdir()
    for number, rows in enumerate([ROWS * 100, [*ROWS, ROWS[0] | {"rejected": None}]]):
        table = datasets.Dataset.from_list(rows)
        (table.to_json if suffix == "jsonl" else table.to_parquet)(tmp_path / f"data/train-{number}.{suffix}")
    with pytest.raises(dist_pref.UsageError, match=f"train-1.{suffix}, row 3: 'rejected' is missing"):
        read(tmp_path / "data", dataset_train_split="train[50:]", dataset_num_proc=workers)
    assert read(tmp_path / "data", dataset_train_split="train[198:-1]", dataset_num_proc=workers) == PAIRS * 2


@pytest.mark.parametrize("size", range(1, 12))
def test_json_is_read_alike_wherever_a_read_ends(read, tmp_path, monkeypatch, size):
    monkeypatch.setattr(json_rows, "_SMALLEST_READ", size)
    extras = [{"x": [True, None, -math.inf, -1.5e-7][:count], "y": "😀" * count} for count in range(12)]
    (file := tmp_path / "rows.json").write_text(json.dumps([extra | ROWS[0] for extra in extras], indent=size % 3))
    assert read(file) == PAIRS[:1] * 12


@pytest.mark.parametrize(
    "name, opening, filler",
    [("a.jsonl", '{"prompt": "', "x"), ("a.csv", "prompt\n", "x,"), ("a.csv", 'prompt\n"', "x" * 999 + "\n")],
    ids=["json", "csv-line", "csv-cell"],
)
def test_a_runaway_row_is_refused_before_its_end(read, tmp_path, name, opening, filler):
    piece = gzip.compress((filler * (10**6 // len(filler))).encode())
    (file := tmp_path / f"{name}.gz").write_bytes(gzip.compress(opening.encode()) + piece * 70 + b"never read")
    with pytest.raises(dist_pref.UsageError, match="more than 64,000,000 characters"):
        read(file)


def cache_of(log):
    """The folder that the last read took its tokens from, if any."""
    found = [record.args[1] for record in log.records if record.msg.startswith("Read the tokens")]
    log.clear()
    return Path(found[0]) if found else None


def test_tokens_are_cached_with_their_report(read, log, monkeypatch):
    monkeypatch.setattr(cache, "_MAX_ROWS_PER_CHUNK", 3)
    assert read(ROWS * 4) == PAIRS * 4 and not cache_of(log)
    assert read(ROWS * 4, learning_rate=0.1) == PAIRS * 4 and "kept 8 of 8" in log.text
    assert sorted(file.name for file in cache_of(log).iterdir()) == [*(f"{n}.safetensors" for n in "012"), "index.json"]


def test_a_change_is_never_served_old_tokens(read, tmp_path):
    file = Path(tiny.write_rows(tmp_path / "a.jsonl", [{"prompt": [user("Q")], "chosen": "34", "rejected": "5"}]))
    first, status = read(file), file.stat()
    assert read(file, max_length=21) != first
    (tmp_path / "mood.jinja").write_text("{{ mood }}" + tiny.CHAT_TEMPLATE)
    for mood in ("calm", "bold"):
        keys = {"chat_template_path": str(tmp_path / "mood.jinja"), "chat_template_kwargs": {"mood": mood}}
        assert read(file, **keys)[0][0].startswith(mood)
    for opening in "AB":
        assert read(file, tiny.make_tokenizer(template=opening + tiny.CHAT_TEMPLATE))[0][0].startswith(opening)
    file.write_text(file.read_text().replace("34", "43"))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert read(file)[0][1] == "43</s>"


@pytest.mark.parametrize("name", ["0.safetensors", "index.json"])
def test_a_damaged_cache_is_made_again(read, log, name):
    assert read(ROWS) == read(ROWS)
    file = cache_of(log) / name
    file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    assert read(ROWS) == PAIRS and not cache_of(log)


def test_a_cache_that_cannot_be_written_names_the_way_out(read, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "file")
    with pytest.raises(dist_pref.UsageError, match="HF_DATASETS_CACHE elsewhere, or set streaming"):
        read(ROWS)
    assert read(ROWS, streaming=True) == PAIRS


def test_a_config_as_people_type_it(tmp_path):
    text = "\ufeffmodel_name_or_path: 模型\n\nlearning_rate: 1e-6 # low\n"
    text += "run_name: 007\noutput_dir: 2025-03-01\nbf16: yes\nmax_steps: 0100\n"
    (tmp_path / "RUN.YML").write_bytes(text.replace("\n", "\r\n").encode())
    assert dist_pref.Config.from_file(tmp_path / "RUN.YML") == dist_pref.Config(
        model_name_or_path="模型",
        learning_rate=0.000001,
        run_name="007",
        output_dir="2025-03-01",
        bf16=True,
        max_steps=100,
    )


ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 10}]\n" for n in range(20))


@pytest.mark.parametrize(
    "text, message",
    [
        ("beta: " + "[" * 5000, "nested more than 100 levels"),
        ("chat_template_kwargs: &itself {a: *itself}", "nested more than 100 levels"),
        (ALIASES, "more than 1,000,000 characters"),
        ("#" * 10**6 + "#", "more than 1,000,000 characters"),
        ("beta: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
    ],
    ids=["deep", "endless", "aliases", "large", "code"],
)
def test_a_runaway_config_is_refused(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(dist_pref.UsageError, match=message):
        dist_pref.Config.from_file(tmp_path / "run.yaml")


def test_a_change_to_any_data_module_is_never_served_old_tokens(read, log, monkeypatch):
    read(ROWS)
    monkeypatch.setattr(cache, "hash_file", lambda file: hash_file(file) + "edited" * (Path(file).name == "formats.py"))
    assert read(ROWS) == PAIRS and not cache_of(log)
