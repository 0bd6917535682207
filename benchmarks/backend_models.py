"""Five models of transformers with random weights, and inputs for them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers

Inputs = dict[str, Any]
_CLASSES = 10


def _tokens(config: Any, batch: int, length: int, device: str) -> torch.Tensor:
    return torch.randint(config.vocab_size, (batch, length), device=device)


def _classified_text(config: Any, batch: int, length: int, device: str) -> Inputs:
    labels = torch.randint(config.num_labels, (batch,), device=device)
    ids = _tokens(config, batch, length, device)
    mask = torch.ones_like(ids)
    mask[1:, -1] = 0  # A batch is padded to its longest text.
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def _classified_image(config: Any, batch: int, length: int, device: str) -> Inputs:
    side = getattr(config, "image_size", 224)
    pixels = torch.randn(batch, 3, side, side, device=device, dtype=config.dtype)
    labels = torch.randint(config.num_labels, (batch,), device=device)
    return {"pixel_values": pixels, "labels": labels}


def _translation(config: Any, batch: int, length: int, device: str) -> Inputs:
    source, target, labels = (_tokens(config, batch, length, device) for _ in range(3))
    return {"input_ids": source, "decoder_input_ids": target, "labels": labels, "use_cache": False}


def _continued_text(config: Any, batch: int, length: int, device: str) -> Inputs:
    ids = _tokens(config, batch, length, device)
    return {"input_ids": ids, "labels": ids.clone(), "use_cache": False}


class Architecture(NamedTuple):
    class_name: str
    make_inputs: Callable[[Any, int, int, str], Inputs]
    # What differs from the defaults of the model's config.
    settings: dict[str, Any]

    def model(self, device: str, dtype: torch.dtype, **settings: Any) -> Any:
        cls = getattr(transformers, self.class_name)
        config = cls.config_class(**self.settings | settings, dtype=dtype)
        torch.manual_seed(0)
        with torch.device(device):
            return cls(config).to(dtype)

    def inputs(self, model: Any, batch: int, length: int) -> Inputs:
        """A model that is training gets labels. `length` counts tokens, so images ignore it."""
        inputs = self.make_inputs(model.config, batch, length, model.device.type)
        return inputs if model.training else {k: v for k, v in inputs.items() if k != "labels"}


_SMOL_LM = {
    **{"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536},
    **{"num_hidden_layers": 12, "num_attention_heads": 9, "num_key_value_heads": 3},
    "tie_word_embeddings": True,
}
# The sizes are those of BERT-base, ViT-base, ResNet-50, T5-small and 12 layers of SmolLM2-135M.
ARCHITECTURES = {
    "BERT": Architecture("BertForSequenceClassification", _classified_text, {}),
    "ViT": Architecture("ViTForImageClassification", _classified_image, {"num_labels": _CLASSES}),
    "ResNet": Architecture(
        "ResNetForImageClassification", _classified_image, {"num_labels": _CLASSES}
    ),
    "T5": Architecture("T5ForConditionalGeneration", _translation, {"decoder_start_token_id": 0}),
    "Llama": Architecture("LlamaForCausalLM", _continued_text, _SMOL_LM),
}
