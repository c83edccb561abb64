"""AWQ by autoawq."""

import tempfile

from awq import AutoAWQForCausalLM
from awq.utils.packing_utils import dequantize_gemm
from common import main, matrices, samples, scratch_source
from transformers import AutoTokenizer

VARIANTS = {"awq": {"zero_point": True, "q_group_size": 64, "w_bit": 4, "version": "GEMM"}}


def make(source, folder, settings):
    with tempfile.TemporaryDirectory() as scratch:
        source = scratch_source(source, scratch)
        model = AutoAWQForCausalLM.from_pretrained(source, device_map="cpu")
        data = samples(source, 2, 32).tolist()
        tokenizer = AutoTokenizer.from_pretrained(source)
        model.quantize(tokenizer, settings, calib_data=data, max_calib_seq_len=32, apply_clip=False)
        model.save_quantized(str(folder))
    weights = matrices(model.model)
    for name, m in model.model.named_modules():
        if hasattr(m, "qweight"):
            weights[f"{name}.weight"] = dequantize_gemm(m.qweight, m.qzeros, m.scales.float(), m.w_bit, m.group_size).T
    return weights


main(make, VARIANTS)
