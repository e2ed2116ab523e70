"""For each family of vision-language models, a tiny processor and the config that goes with it."""

from functools import partial

import transformers as hf

from tests import tiny

TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n{% for part in m.content %}"
    "{{ 'PLACEHOLDER' if part.type == 'image' else part.text }}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.08,
}
TEXT = SIZES | {"model_type": "llama", "num_key_value_heads": 1, "head_dim": 16, "vocab_size": 320}
TEXT |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
VISION = SIZES | {"image_size": 16, "patch_size": 8}
SQUARE = {"size": {"height": 16, "width": 16}}
CROPPED = {"size": {"shortest_edge": 16}, "crop_size": SQUARE["size"]}
GRIDS = {"image_grid_pinpoints": [[16, 32], [32, 16], [32, 32]]}
LLAVA = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}
IMAGE, BEGIN, END, VIDEO = 263, 264, 265, 266


def words(placeholder="<image>", **names):
    """A processor's tokenizer and template. `names` are the family's for the special tokens."""
    backend = tiny.make_tokenizer().backend_tokenizer
    backend.add_special_tokens(["<image>", "<boi>", "<eoi>", "<video>"])
    assert backend.token_to_id("<image>") == IMAGE
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<turn>"}
    marks = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>", "video_token": "<video>"} | names
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=backend, **special, extra_special_tokens=marks)
    return {"tokenizer": tokenizer, "chat_template": TEMPLATE.replace("PLACEHOLDER", placeholder)}


def llava():
    return hf.LlavaProcessor(hf.CLIPImageProcessorPil(**CROPPED), **words(), **LLAVA), {}


def llava_next():
    return hf.LlavaNextProcessor(hf.LlavaNextImageProcessorPil(**CROPPED, **GRIDS), **words(), **LLAVA), GRIDS


def pixtral():
    keys = LLAVA | {"vision_feature_select_strategy": "full", "num_additional_image_tokens": 0}
    processor = hf.LlavaProcessor(hf.CLIPImageProcessorPil(**CROPPED), **words(), **keys)
    vision = VISION | {"model_type": "pixtral"}
    return processor, {"model_type": "llava", "vision_config": vision, "vision_feature_select_strategy": "full"}


def llava_onevision():
    parts = {"image_processor": hf.LlavaOnevisionImageProcessorPil(**SQUARE, **GRIDS)} | words()
    keys = {"num_image_tokens": 4, "vision_feature_select_strategy": "full"}
    processor = hf.LlavaOnevisionProcessor(**parts, video_processor=hf.LlavaOnevisionVideoProcessor(), **keys)
    return processor, GRIDS | {"video_token_id": VIDEO}


def idefics3():
    images = hf.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    return hf.Idefics3Processor(images, **words(), image_seq_len=1), {"scale_factor": 2, "pad_token_id": 2}


def gemma3():
    processor = hf.Gemma3Processor(hf.Gemma3ImageProcessorPil(**SQUARE), **words("<boi>"), image_seq_length=4)
    text = TEXT | {"model_type": "gemma3_text", "sliding_window": 12}
    return processor, {"text_config": text, "mm_tokens_per_image": 4}


def gemma4():
    images = hf.Gemma4ImageProcessorPil(patch_size=2, max_soft_tokens=70, pooling_kernel_size=2)
    audio = {"audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"}
    processor = hf.Gemma4Processor(
        hf.Gemma4AudioFeatureExtractor(), images, **words(**audio), video_processor=hf.Gemma4VideoProcessor()
    )
    text = TEXT | {"model_type": "gemma4_text", "sliding_window": 90, "global_head_dim": 16}
    text |= {
        "vocab_size_per_layer_input": 320,
        "hidden_size_per_layer_input": 8,
        "use_bidirectional_attention": "vision",
    }
    vision = SIZES | {"patch_size": 2, "pooling_kernel_size": 2, "num_key_value_heads": 2, "head_dim": 16}
    return processor, {"text_config": text, "vision_config": vision | {"position_embedding_size": 128}}


def mistral3():
    images = hf.PixtralImageProcessorPil(size={"longest_edge": 32}, patch_size=8)
    marks = {"image_token": "<image>", "image_break_token": "<boi>", "image_end_token": "<eoi>"}
    processor = hf.PixtralProcessor(images, **words(), patch_size=4, spatial_merge_size=2, **marks)
    return processor, {"vision_config": SIZES | {"image_size": 32, "patch_size": 4}}


def internvl():
    parts = words(start_image_token="<boi>", end_image_token="<eoi>", context_image_token="<image>")
    images, videos = hf.GotOcr2ImageProcessorPil(**SQUARE, max_patches=3), hf.InternVLVideoProcessor()
    processor = hf.InternVLProcessor(images, **parts, video_processor=videos, image_seq_length=1)
    return processor, {"image_seq_length": 1}


def lfm2_vl():
    sizes = {"encoder_patch_size": 4, "tile_size": 16, "min_image_tokens": 2, "max_image_tokens": 8, "max_tiles": 4}
    processor = hf.Lfm2VlProcessor(hf.Lfm2VlImageProcessor(**sizes), **words())
    text = TEXT | {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]}
    vision = SIZES | {"patch_size": 4, "num_patches": 16}
    return processor, {"text_config": text, "vision_config": vision, "projector_hidden_size": 32}


def llama4():
    parts = words("<|image|>", image_token="<|image|>", patch_token="<|patch|>")
    processor = hf.Llama4Processor(hf.Llama4ImageProcessor(**SQUARE, max_patches=2), **parts, patch_size=8)
    text = TEXT | {"model_type": "llama4_text", "intermediate_size_mlp": 48, "num_local_experts": 2}
    widths = dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 32)
    return processor, {
        "text_config": text | {"router_aux_loss_coef": 0.0},
        "vision_config": VISION | widths | {"intermediate_size": 128},
        "image_token_id": parts["tokenizer"].patch_token_id,
    }


def mllama():
    parts = words()
    parts["chat_template"] = "<s>" + parts["chat_template"]
    text = TEXT | {"model_type": "mllama_text_model", "cross_attention_layers": [1], "num_hidden_layers": 3}
    text |= {"vocab_size": IMAGE}  # as in the real ones, the image's token is in the embedding but not in the head
    vision = VISION | {"attention_heads": 2, "num_global_layers": 1, "intermediate_layers_indices": [0]}
    keys = {"text_config": text, "vision_config": vision | {"vision_output_dim": 64}}
    return hf.MllamaProcessor(hf.MllamaImageProcessorPil(**SQUARE), **parts), keys


def glm4v():
    images = hf.Glm4vImageProcessorPil(patch_size=4, size={"shortest_edge": 128, "longest_edge": 2048})
    parts = words("<boi><image><eoi>", video_start="<|begin_of_video|>", video_end="<|end_of_video|>")
    processor = hf.Glm4vProcessor(images, **parts, video_processor=hf.Glm4vVideoProcessor())
    text = TEXT | {"model_type": "glm4v_text", "rope_parameters": MROPE}
    vision = SIZES | {"depth": 2, "num_heads": 2, "patch_size": 4, "image_size": 16, "out_hidden_size": 32}
    return processor, {"text_config": text, "vision_config": vision}


def qwen(kind, text=(), **vision):
    images = hf.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024})
    videos = hf.Qwen2VLVideoProcessor if kind.startswith("qwen2") else hf.Qwen3VLVideoProcessor
    parts = words("<boi><image><eoi>", vision_start_token="<boi>", vision_end_token="<eoi>")
    processor = hf.PROCESSOR_MAPPING[hf.CONFIG_MAPPING[kind]](images, **parts, video_processor=videos())
    return processor, {
        "text_config": TEXT | {"model_type": f"{kind}_text", "rope_parameters": MROPE} | dict(text),
        "vision_config": SIZES | {"depth": 2, "num_heads": 2, "patch_size": 4, "out_hidden_size": 32} | vision,
        "vision_start_token_id": BEGIN,
        "vision_end_token_id": END,
        "video_token_id": VIDEO,
    }


LINEAR_ATTENTION = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "router_aux_loss_coef": 0.0}
NEED_TORCHVISION = {
    family.__name__: family for family in (llava_onevision, gemma4, mistral3, internvl, lfm2_vl, llama4, glm4v)
} | {
    "qwen2_vl": partial(qwen, "qwen2_vl", embed_dim=32),
    "qwen2_5_vl": partial(qwen, "qwen2_5_vl", window_size=16, fullatt_block_indexes=[1]),
    "qwen3_vl": partial(qwen, "qwen3_vl", deepstack_visual_indexes=[0]),
    "qwen3_vl_moe": partial(qwen, "qwen3_vl_moe", EXPERTS, deepstack_visual_indexes=[0]),
    "qwen3_5": partial(qwen, "qwen3_5", LINEAR_ATTENTION | {"linear_num_value_heads": 2}),
}
FAMILIES = {
    family.__name__: family for family in (llava, llava_next, pixtral, idefics3, gemma3, mllama)
} | NEED_TORCHVISION
