"""Saves a model of a well-known shape, with random weights and a real tokenizer, to try `dist-pref train` at full size.

python -m benchmarks.random_model 1b HuggingFaceTB/SmolLM2-135M-Instruct runs/random-1b
"""

import argparse
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.common import SHAPES, save_random_model

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("tokenizer")
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    save_random_model(arguments.shape, AutoTokenizer.from_pretrained(arguments.tokenizer), arguments.folder)
