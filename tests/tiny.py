"""Tiny models, tokenizers and data files for the tests."""

import json
import random

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHAT_TEMPLATE = (
    "{% if tools %}<turn>tools\n{{ tools | tojson }}</s>{% endif %}"
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}"
    "{% if 'tool_calls' in m %}{{ m.tool_calls[0].function | tojson }}{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
VOCAB = 271


def make_tokenizer(*, adds="<s> $A", template=CHAT_TEMPLATE, bos="<s>"):
    """Bytes, and a few merges that span the boundary between a prompt and an answer."""
    merges = [("Ġ", "$"), ("Ġ", "h"), ("G", "o"), ("1", "2")]
    tokens = ["<s>", "</s>", "<turn>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(tokens[:3])
    tokenizer.post_processor = processors.TemplateProcessing(single=adds, special_tokens=[("<s>", 0), ("</s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=bos, eos_token="</s>", chat_template=template)


def save_model(folder, kind="llama", *, tied=False, drift=0.0, tokenizer=None, **overrides):
    """A random model with a head large enough to reach a soft cap. `drift` makes a reference that differs from it."""
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": VOCAB}
    if kind not in ("gpt2", "bloom", "mamba"):
        sizes |= {"num_key_value_heads": 2, "intermediate_size": 96, "head_dim": 16}
    special = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    config = AutoConfig.for_model(
        kind, **sizes | special | {"tie_word_embeddings": tied, "initializer_range": 0.08} | overrides
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        head = model.get_output_embeddings()
        head.weight *= 3
        if head.bias is not None:
            head.bias.normal_()
        for parameter in model.parameters():
            parameter += drift * torch.randn_like(parameter)
    model.save_pretrained(folder)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return str(folder)


def save_adapter(folder, base, save_embedding_layers=False, **overrides):
    """A LoRA adapter that is not zero."""
    torch.manual_seed(1)
    keys = {"r": 4, "target_modules": ["q_proj", "v_proj", "down_proj"], "init_lora_weights": False} | overrides
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(**keys)).save_pretrained(
        folder, save_embedding_layers=save_embedding_layers
    )
    return str(folder)


def random_rows(count, *, longest=12, seed=0):
    """Pairs of token ids with unequal lengths, down to one token. Id 0 is as likely as any other."""
    rng = random.Random(seed)
    columns = ("prompt_ids", "chosen_ids", "rejected_ids")
    rows = [{column: rng.choices(range(VOCAB), k=rng.randint(1, longest)) for column in columns} for _ in range(count)]
    rows[0] |= {"prompt_ids": [0], "rejected_ids": [0]}
    return rows


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)
