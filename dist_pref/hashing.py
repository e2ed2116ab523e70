"""Checksums of files and of settings."""

import hashlib
import json
from pathlib import Path
from typing import Any

import xxhash


def hash_file(file: str | Path) -> str:
    algorithm: Any = xxhash.xxh3_128
    with open(file, "rb") as stream:
        return hashlib.file_digest(stream, algorithm).hexdigest()


def hash_json(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=repr).encode())
