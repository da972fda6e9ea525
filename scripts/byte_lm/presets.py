"""A new byte model at a preset's sizes, and its tokenizer."""

import torch
from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from triptych.byte_mamba.configuration_byte_mamba import ByteMambaConfig
from triptych.byte_mamba.modeling_byte_mamba import ByteMambaForCausalLM
from triptych.errors import UserError
from triptych.hub.cards import Provenance
from triptych.hub.checkpoints import Checkpoint
from triptych.hub.encoders import byte_tokenizer

# Our design: little work at each byte, and one level of wide blocks that run about once a word.
_LIGHT = {
    "light_context": True, "context_conv_width": 2, "ngram_lengths": (2, 3, 4, 5, 6, 8), "head_size": 32,
    "light_decoder": True, "decoder_expand": 2, "controller_gain": 0.0, "levels_used": 1, "headdim": 64,
    "min_pool": (2, 2, 2), "max_pool": (16, 16, 16), "close_rates": (0.18, 0.25, 0.3),
    "quota_window": 1, "quota_length": 1,  # no pool counts as short, so there is no quota
}  # fmt: skip
SIZES: dict[str, dict[str, object]] = {
    "tiny": {"hidden_size": 64, "blocks": (1, 1, 1), "headdim": 32, "d_state": 16},
    "small": {
        **_LIGHT, "hidden_size": 128, "level_sizes": (192, 192, 192), "blocks": (2, 1, 1), "d_state": 32,
        "byte_blocks": 1, "ngram_rows": 32_749, "ngram_size": 32,
    },
    "three-level": {"hidden_size": 128, "blocks": (2, 2, 2), "headdim": 64, "d_state": 32},  # the published design
    "base": {
        **_LIGHT, "hidden_size": 384, "level_sizes": (768, 768, 768), "blocks": (12, 1, 1), "d_state": 64,
        "decoder_layers": 2, "byte_blocks": 2, "ngram_rows": 65_521, "ngram_size": 48,
    },
    "release": {},
}  # fmt: skip
# Recipes append `tokenizer.eos_token` to a text, so that must give EOS, but a text's own `<eos>` must stay bytes. Each
# special token therefore holds U+FDD0, a noncharacter, which Unicode keeps out of texts for just such uses.
SPECIAL_TOKENS = {f"{name}_token": f"<{name}\ufdd0>" for name in ("pad", "bos", "eos", "unk")}
LONGEST_CONTEXT = 2**30  # there is no limit, but evaluation harnesses assume 2,048 unless they are given one


def release_tokenizer() -> PreTrainedTokenizerBase:
    characters, bos = bytes_to_unicode(), SPECIAL_TOKENS["bos_token"]
    return byte_tokenizer(
        [*SPECIAL_TOKENS.values(), *(characters[byte] for byte in range(256))],
        single=f"{bos} $A",
        pair=f"{bos} $A $B",
        clean_up_tokenization_spaces=False,
        padding_side="left",
        model_max_length=LONGEST_CONTEXT,
        model_input_names=["input_ids", "attention_mask"],
        **SPECIAL_TOKENS,
    )


def build(preset: str, encoder: str | None = None, /, **overrides: object) -> Checkpoint[ByteMambaForCausalLM]:
    """`release` is built in bfloat16, as published, and the others in float32. `overrides` are config fields."""
    if encoder is not None:
        raise UserError("the byte model has no encoder to start from; leave --encoder out")
    dtype = overrides.pop("dtype", torch.bfloat16 if preset == "release" else torch.float32)
    sizes = SIZES[preset]
    if overrides.get("levels_used") == 0:  # a design's flat baseline has as many blocks, and runs them at every byte
        nested = ByteMambaConfig(**sizes | {name: overrides[name] for name in overrides.keys() & {"blocks"}})
        flat = {"light_decoder": True, "controller_gain": 0.0, "decoder_layers": 0}
        sizes = sizes | flat | {"byte_blocks": nested.num_hidden_layers}
    model = ByteMambaForCausalLM._from_config(ByteMambaConfig(**sizes | overrides), dtype=dtype)
    description = (
        "**These weights are untrained**: they are random, and write noise until `triptych byte-mamba train` has run."
    )
    return Checkpoint(model.eval(), release_tokenizer(), Provenance(description, untrained=True))
