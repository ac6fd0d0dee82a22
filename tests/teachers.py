"""Tiny teachers, saved as their libraries save them, and a way to run stages on them in this process."""

import contextlib
import runpy

import torch
from sample_images import COLORS, create_color_image

from stillhouse.pipeline.code_hash import get_script_path
from stillhouse.pipeline.stage_context import StageContext
from stillhouse.preflight.model_checks import check_models


def check(project):
    """Run the model checks of the `check` stage."""
    with contextlib.chdir(project.root):
        check_models(project.layout, "images", project.params.get_dataset("images"), project.params.compute)


def run_stages(project, *names):
    """Run the stages `names` in this process, and return the metrics of the last."""
    params = project.params
    for name in names:
        stage = StageContext(project.layout, name, "images", params.get_dataset("images"), params.compute, "key", "")
        stage.output_directory.mkdir(parents=True, exist_ok=True)
        project.layout.state_directory.mkdir(exist_ok=True)
        script = "student" if name in stage.settings.students else name
        with contextlib.chdir(project.root):
            metrics = runpy.run_path(str(get_script_path(script)))["run"](stage)
    return metrics


def save_resnet(directory, class_names, processor):
    import transformers

    torch.manual_seed(0)
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
    model = transformers.ResNetForImageClassification(
        transformers.ResNetConfig(**sizes, id2label=dict(enumerate(class_names)))
    )
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return model.eval()


def save_image_text_model(directory, kind="Siglip"):
    """Save a SigLIP or CLIP model, trained for a few steps to match the three colours with their names."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    word_tokenizer = Tokenizer(
        models.WordLevel({word: index for index, word in enumerate(["?", *COLORS])}, unk_token="?")
    )
    word_tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=word_tokenizer, pad_token="?")
    processor = transformers.SiglipImageProcessor(size={"height": 16, "width": 16})
    encoder_config = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = getattr(transformers, f"{kind}Config")(
        text_config=encoder_config
        | {"vocab_size": 4, "max_position_embeddings": 12, "bos_token_id": 0, "eos_token_id": 2},
        vision_config=encoder_config | {"image_size": 16, "patch_size": 8},
    )
    torch.manual_seed(0)
    model = getattr(transformers, f"{kind}Model")(config)
    model.logit_scale.data.fill_(2.5)
    images = [create_color_image(color, seed) for seed in range(4) for color in COLORS]
    pixels = processor(images, return_tensors="pt")["pixel_values"]
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(80):
        texts = [f"{'a ' * (step % 7)}{color}" for color in COLORS]
        tokens = torch.tensor(tokenizer(texts, padding="max_length", max_length=12)["input_ids"])
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(tokens, pixels).logits_per_image, torch.arange(12) % 3).backward()
        optimizer.step()
    for part in (model, tokenizer, processor):
        part.save_pretrained(directory)
