#!/usr/bin/env python3
"""Writes Kimi K3 or GLM-5-Next with every tensor at its released size, as sparse files of zeros.

Such a folder takes almost no disk. It serves to time `tenon inspect`, and to read off the memory that the model needs.
"""

import argparse
import json
import math
import struct
from pathlib import Path
from typing import Any

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
BYTES = {"BF16": 2, "F32": 4, "U8": 1, "F8_E4M3": 1}

Shape = tuple[int, ...]
Shard = dict[str, tuple[str, Shape]]
Config = dict[str, Any]


def tensors(prefix: str, shapes: dict[str, Shape], dtype: str = "BF16", ending: str = ".weight") -> Shard:
    """A key may hold several names, with spaces between them."""
    return {prefix + name + ending: (dtype, shape) for names, shape in shapes.items() for name in names.split()}


def delta(prefix: str, hidden: int, heads: int, rates: int, small: str) -> Shard:
    wide = 128 * heads
    inputs: dict[str, Shape] = {"q_proj k_proj v_proj": (wide, hidden), "f_a_proj": (128, hidden)}
    return (
        tensors(prefix, inputs | {"f_b_proj": (wide, 128), "b_proj": (heads, hidden), "o_proj": (hidden, wide)})
        | tensors(prefix, {"q_conv1d k_conv1d v_conv1d": (wide, 1, 4), "o_norm": (128,)}, small)
        | tensors(prefix, {"A_log": (rates,), "dt_bias": (wide,)}, "F32", "")
    )


def latent(prefix: str, hidden: int, heads: int, own: int, shared: int) -> Shard:
    return (
        tensors(prefix, {"q_a_proj": (1536, hidden), "q_b_proj": (heads * (own + shared), 1536)})
        | tensors(prefix, {"kv_a_proj_with_mqa": (512 + shared, hidden), "kv_b_proj": (2 * heads * own, 512)})
        | tensors(prefix, {"q_a_layernorm": (1536,), "kv_a_layernorm": (512,), "o_proj": (hidden, heads * own)})
    )


def dense(prefix: str, hidden: int, width: int) -> Shard:
    return tensors(prefix, {"gate_proj up_proj": (width, hidden), "down_proj": (hidden, width)})


def router(prefix: str, hidden: int, experts: int) -> Shard:
    bias = tensors(prefix, {"gate": (experts,)}, "F32", ".e_score_correction_bias")
    return bias | tensors(prefix, {"gate": (experts, hidden)})


def fixture_config(name: str, **sizes: object) -> Config:
    config: Config = json.loads((FIXTURES / name / "config.json").read_text())
    text = config["text_config"]
    text.update(sizes, q_lora_rank=1536, kv_lora_rank=512)
    heads = text["num_key_value_heads"] = text["num_attention_heads"]
    text["linear_attn_config"].update(num_heads=heads, head_dim=128)
    return config


def kimi_k3() -> tuple[Config, list[Shard]]:
    hidden, root, shards = 7168, "language_model.model.", []
    full = [*range(4, 93, 4), 93]
    for index in range(93):
        layer = f"{root}layers.{index}."
        mixer, moe = layer + "self_attn.", layer + "block_sparse_moe."
        norms = "input_layernorm post_attention_layernorm self_attention_res_norm mlp_res_norm"
        shard = tensors(layer, {norms: (hidden,), "self_attention_res_proj mlp_res_proj": (1, hidden)})
        shard |= latent(mixer, hidden, 96, 128, 64) if index + 1 in full else delta(mixer, hidden, 96, 128, "F32")
        shard |= tensors(mixer, {"g_proj": (12288, hidden)})
        shards.append(shard)
        if index == 0:
            shard |= dense(layer + "mlp.", hidden, 33792)
            continue
        shard |= router(moe, hidden, 896) | dense(moe + "shared_experts.", hidden, 6144)
        shard |= tensors(
            moe + "routed_expert_", {"down_proj": (3584, hidden), "norm": (3584,), "up_proj": (hidden, 3584)}
        )
        for expert in range(896):
            for ending, group in ((".weight_packed", 2), (".weight_scale", 32)):
                shapes: dict[str, Shape] = {"w1 w3": (3072, 3584 // group), "w2": (3584, 3072 // group)}
                shard |= tensors(f"{moe}experts.{expert}.", shapes, "U8", ending)
    ends = tensors(root, {"norm output_attn_res_norm": (hidden,), "output_attn_res_proj": (1, hidden)})
    shards.append(ends | tensors("language_model.", {"model.embed_tokens lm_head": (163840, hidden)}))
    # These stand in for the 168 tensors that see images.
    for tower, count in (("vision_tower", 165), ("mm_projector", 3)):
        shards.append(tensors(tower, {f".{number}": (1024,) for number in range(count)}))
    config = fixture_config("kimi-k3", hidden_size=hidden, num_hidden_layers=93, num_attention_heads=96)
    text = config["text_config"]
    text.update(vocab_size=163840, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128, intermediate_size=33792)
    text.update(num_experts=896, num_experts_per_token=16, moe_intermediate_size=3072, routed_expert_hidden_size=3584)
    text.update(attn_res_block_size=12)
    text["linear_attn_config"].update(full_attn_layers=full, kda_layers=sorted(set(range(1, 94)) - set(full)))
    return config, shards


def glm5_next() -> tuple[Config, list[Shard]]:
    hidden, root, shards = 4096, "model.language_model.", []
    full = list(range(3, 45, 4))
    for index in range(45):
        layer = f"{root}layers.{index}."
        mixer, mlp = layer + "self_attn.", layer + "mlp."
        shard = tensors(layer, {"input_layernorm post_attention_layernorm": (hidden,)})
        for site in ("hc_attn_", "hc_ffn_"):
            shard |= tensors(layer + site, {"fn": (24, 4 * hidden)}, ending="")
            shard |= tensors(layer + site, {"base": (24,), "scale": (3,)}, "F32", "")
        if index in full:
            indexer = mixer + "indexer."
            shard |= latent(mixer, hidden, 64, 256, 0) | tensors(
                indexer, {"k_norm.weight k_norm.bias": (128,)}, ending=""
            )
            shard |= tensors(indexer, {"wq_b": (4096, 1536), "wk": (128, hidden), "weights_proj": (32, hidden)})
            shard |= tensors(indexer + "index_kpool_compress_", {"gate": (128, hidden), "ape": (4, 128)}, ending="")
        else:
            shard |= delta(mixer, hidden, 64, 64, "BF16")
            shard |= tensors(mixer, {"g_a_proj": (128, hidden), "g_b_proj": (8192, 128)})
        shards.append(shard)
        if index < 3:
            shard |= dense(mlp, hidden, 12288)
            continue
        shard |= router(mlp, hidden, 288) | dense(mlp + "shared_experts.", hidden, 2048)
        for expert in range(288):
            for name, (_, (rows, columns)) in dense(f"{mlp}experts.{expert}.", hidden, 2048).items():
                shard[name] = "U8", (rows, columns // 2)
                shard[name + "_scale"] = "F8_E4M3", (rows, columns // 16)
                shard[name + "_scale_2"] = "F32", ()
    shards.append(tensors("", {f"{root}embed_tokens lm_head": (154880, hidden), f"{root}norm": (hidden,)}))
    config = fixture_config("glm5-next-nvfp4", hidden_size=hidden, num_hidden_layers=45, num_attention_heads=64)
    text = config["text_config"]
    text.update(vocab_size=154880, qk_nope_head_dim=256, qk_head_dim=256, v_head_dim=256, intermediate_size=12288)
    text.update(index_n_heads=32, index_head_dim=128, index_topk=2048, index_kpool=4, indexer_types=["full"] * 45)
    text.update(n_routed_experts=288, num_experts_per_tok=8, moe_intermediate_size=2048, first_k_dense_replace=3)
    text["layer_types"] = ["deepseek_sparse_attention" if i in full else "linear_attention" for i in range(45)]
    text["mlp_layer_types"] = ["dense"] * 3 + ["sparse"] * 42
    text["linear_attn_config"].update(full_attn_layers=full, kda_layers=sorted(set(range(45)) - set(full)))
    return config, shards


def write_shard(path: Path, shard: Shard) -> int:
    """Returns the bytes of its tensors. A global scale may not be zero, so those come first and are written."""
    header, end = {}, 0
    for name, (dtype, shape) in sorted(shard.items(), key=lambda item: (item[1][1] != (), item[0])):
        start, end = end, end + BYTES[dtype] * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    scalars = sum(shape == () for _, shape in shard.values())
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text + struct.pack("<f", 1) * scalars)
        file.truncate(8 + len(text) + end)
    return end


def main() -> None:
    families = {"kimi-k3": kimi_k3, "glm5-next": glm5_next}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=families)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    config, shards = families[arguments.family]()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    homes: dict[str, str] = {}
    total = 0
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):06}.safetensors"
        total += write_shard(arguments.folder / name, shard)
        homes |= dict.fromkeys(sorted(shard), name)
    index = {"metadata": {"total_size": total}, "weight_map": homes}
    (arguments.folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    (arguments.folder / "config.json").write_text(json.dumps(config, indent=2))
    print(f"{len(homes):,} tensors in {len(shards)} shards, {total:,} bytes")


if __name__ == "__main__":
    main()
