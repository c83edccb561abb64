"""compressed-tensors, through llmcompressor. The variants named ct13-* need compressed-tensors 0.13."""

import tempfile

import torch
from common import load, main, matrices, samples, scratch_source
from compressed_tensors import ModelCompressor
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
from llmcompressor.transformers.compression.compressed_tensors_utils import modify_save_pretrained
from transformers import AutoModelForCausalLM, AutoTokenizer, CompressedTensorsConfig

FP8 = {"num_bits": 8, "type": "float"}


def ints(bits, group=32, **more):
    return {"num_bits": bits, "type": "int", "strategy": "group", "group_size": group} | more


def weights_only(weights, **more):
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights} | more}}


VARIANTS = {
    "ct-w4": weights_only(ints(4)),
    "ct-w4-asym": weights_only(ints(4, symmetric=False)),
    "ct-w3-asym": weights_only(ints(3, symmetric=False)),
    "ct-w8": weights_only({"num_bits": 8, "type": "int", "strategy": "channel"}),
    "ct-w8a8": {"scheme": "W8A8"},
    "ct-fp8-dynamic": {"scheme": "FP8_DYNAMIC"},
    "ct-fp8-static-kv": {"scheme": "FP8", "kv_cache_scheme": FP8 | {"strategy": "tensor"}, "calibrate": True},
    "ct-fp8-block": {"scheme": "FP8_BLOCK"},
    "ct-nvfp4": {"scheme": "NVFP4", "calibrate": True},
    "ct-mxfp4": {"scheme": "MXFP4A16"},
    "ct-mixed": {
        "config_groups": {
            "group_0": {"targets": ["re:.*q_proj$"], "weights": FP8 | {"strategy": "channel"}},
            "group_1": {"targets": ["re:.*[kv]_proj$"], "weights": ints(8, 64)},
            "group_2": {"targets": ["Linear"], "weights": ints(4, symmetric=False)},
        }
    },
    "ct13-w3": weights_only(ints(3)) | {"saving": {"quantization_format": "pack-quantized"}},
    "ct13-w4-actorder": weights_only(ints(4, actorder="group")) | {"calibrate": True, "gptq": True},
    "ct13-bitmask": {"prune": (0.7, None), "bitmask": True},
    "ct13-24": {"prune": (0.5, 4)},
    "ct13-24-fp8": {"prune": (0.5, 4), "scheme": "FP8_DYNAMIC"},
}


def prune(model, fraction, run):
    """Zero the smallest weights of each run, or of each matrix."""
    for name, weight in matrices(model).items():
        if name.endswith("_proj.weight"):
            runs = weight.view(-1, run or weight.numel())
            runs.scatter_(1, runs.abs().argsort(1)[:, : int(fraction * runs.shape[1])], 0)


def make(source, folder, settings):
    settings = dict(settings)
    model, saving, data = load(source), dict(settings.pop("saving", {})), {}
    if "prune" in settings:
        prune(model, *settings.pop("prune"))
        saving = {"skip_sparsity_compression_stats": False}
    if settings.pop("bitmask", False):  # left to itself, llmcompressor saves unstructured sparsity densely
        from compressed_tensors import BitmaskConfig

        saving = {"sparsity_config": BitmaskConfig(targets=["Linear"], ignore=["lm_head"], global_sparsity=0.7)}
    if settings.pop("calibrate", False):
        ids = samples(source)
        dataset = Dataset.from_dict({"input_ids": ids, "attention_mask": torch.ones_like(ids)})
        data = {"dataset": dataset, "num_calibration_samples": len(ids), "max_seq_length": ids.shape[1]}
    modifier = QuantizationModifier
    if settings.pop("gptq", False):
        modifier, settings["actorder"] = GPTQModifier, "group"
    if settings:
        targets = {"targets": "Linear"} if "scheme" in settings else {}
        with tempfile.TemporaryDirectory() as scratch:
            tokenizer = AutoTokenizer.from_pretrained(scratch_source(source, scratch))
            oneshot(model, processor=tokenizer, recipe=modifier(ignore=["lm_head"], **targets, **settings), **data)
    else:
        modify_save_pretrained(model)
    model.save_pretrained(folder, save_compressed=True, **saving)
    if modifier is GPTQModifier or "sparsity_config" in saving:  # transformers fails to load these two
        compressor = ModelCompressor.from_pretrained(folder)
        compressor.decompress_model(model.float())
        return matrices(model)
    config = CompressedTensorsConfig(run_compressed=False)
    return matrices(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, quantization_config=config))


main(make, VARIANTS)
