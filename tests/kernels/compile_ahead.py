"""Compiles each kernel as its launcher would, with no driver, and prints what came out as JSON."""

import itertools
import json
import re
import subprocess
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from safeops.gnn import GATv2
from safeops_kernels import _launch
from safeops_kernels.capped_attention import capped_attention
from safeops_kernels.gather_qkv import gather_qkv
from safeops_kernels.gather_rows import gather_rows
from safeops_kernels.gatv2 import _kernel
from safeops_kernels.gatv2.node_sums import node_sums
from safeops_kernels.rotary import rotate
from safeops_kernels.softmax_tile import accumulate, gradient

TARGETS = {
    "sm_75": ("cuda", 75, 32),
    "sm_80": ("cuda", 80, 32),
    "sm_90": ("cuda", 90, 32),
    "gfx942": ("hip", "gfx942", 64),
}
HEADS = 4
TYPES = {
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
}


def cases():
    index = torch.arange(10)
    half = torch.bfloat16

    def heads(count, size=128, dtype=half):
        return torch.empty(2, count, 5, size, dtype=dtype).transpose(1, 2)

    def rope(size, rotary, dtype, angles, interleaved=False, transposed=False):
        cos = torch.empty(1, 5, rotary, dtype=angles)
        return lambda: rotate(heads(32, size, dtype), heads(8, size, dtype), cos, cos, dtype, interleaved, transposed)

    def softmax(operation, dtype, smoothing, softcap):
        return lambda: operation(torch.empty(10, 4096, dtype=dtype), index, smoothing, torch.empty(10, 4), 0, softcap)

    def gatv2(size, dtype, everything):
        options = {"edge_dim": 3, "attn_dropout": 0.1, "concat": False} if everything else {}
        layer = GATv2(16, size, HEADS, **options, backend="kernel").to(dtype)
        attr = torch.ones(20, 3, requires_grad=True)
        edges = {"edge_attr": attr, "edge_mask": torch.ones(20) > 0} if everything else {}

        def call():
            out, (_, weights) = layer(
                torch.ones(2, 3, 16, dtype=dtype), [[0, 1] * 10, [1, 2] * 10], **edges, return_attention=True
            )
            (out.sum() + weights.sum() if everything else out.sum()).backward()

        return call

    def capped(size, sinks):
        q, k = (torch.empty(10, count, size, dtype=half, requires_grad=True) for count in (16, 8))
        tables = [torch.tensor([0, 10], dtype=torch.int32), torch.zeros(10, 2, dtype=torch.int32)] * 2
        return lambda: capped_attention(q, k, k, sinks, tables, 0.1, 50.0)[0].sum().backward()

    return {
        "capped attention 128": capped(128, torch.empty(16)),
        "capped attention 256": capped(256, None),
        "gatv2 fp32": gatv2(64, torch.float32, False),
        "gatv2 bf16, all options": gatv2(256, half, True),
        "gatv2 odd": gatv2(300, torch.float16, True),
        "node sums": lambda: node_sums(torch.ones(2, 20, 48), torch.zeros(20, dtype=torch.int32), 3),
        "softmax sums": softmax(accumulate, half, None, 0.0),
        "softmax sums, all options": softmax(accumulate, torch.float32, torch.empty(4096), 30.0),
        "softmax gradient": softmax(gradient, half, None, 0.0),
        "softmax gradient, all options": softmax(gradient, torch.float16, torch.empty(4096), 30.0),
        "rows bf16": lambda: gather_rows(torch.empty(10, 4096, dtype=half), index, index),
        "rows fp32": lambda: gather_rows(torch.empty(10, 576), index, index),
        "rows odd": lambda: gather_rows(torch.empty(10, 32001, dtype=half), index, index),
        "qkv bf16": lambda: gather_qkv(heads(32), heads(8), heads(8), *[index] * 4),
        "qkv 9 heads": lambda: gather_qkv(heads(9, 64), heads(3, 64), heads(3, 64), *[index] * 4),
        "qkv narrow values": lambda: gather_qkv(heads(16, 192), heads(16, 192), heads(16), *[index] * 4),
        "rotary bf16": rope(128, 128, half, half),
        "rotary autocast backward": rope(64, 64, half, torch.float32, transposed=True),
        "rotary interleaved partial": rope(256, 64, torch.float16, torch.float16, interleaved=True),
    }


def source_of(kernel, args, constants):
    """Specialise as Triton does at launch: on the value 1, and on multiples of 16."""
    signature, fixed, attributes = dict.fromkeys(kernel.arg_names, "constexpr"), dict(constants), {}
    for number, (parameter, arg) in enumerate(zip(kernel.params, args, strict=False)):
        is_tensor, special = isinstance(arg, torch.Tensor), not parameter.do_not_specialize
        if isinstance(arg, float):
            signature[parameter.name] = "fp32"
        elif not is_tensor and special and arg == 1:
            fixed[parameter.name] = 1
        else:
            signature[parameter.name] = "*" + TYPES[arg.dtype] if is_tensor else "i32"
            if special and (arg.data_ptr() if is_tensor else arg) % 16 == 0:
                attributes[(number,)] = [["tt.divisibility", 16]]
    return ASTSource(kernel, signature, fixed, attributes)


def inspect(compiled):
    if "amdgcn" in compiled.asm:
        code = compiled.asm["amdgcn"]
        spilled = re.search(r"private_segment_fixed_size:?\s+(\d+)", code)[1]
        return {"spilled": int(spilled), "wide_loads": bool(re.search(r"load_dwordx4 v", code))}
    tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        usage = subprocess.run([tool, "-res-usage", file.name], capture_output=True, text=True, check=True).stdout
    wide = bool(re.search(r"ld\.global\S*\.v4\.b32", compiled.asm["ptx"]))
    return {"spilled": int(re.search(r"STACK:(\d+)", usage)[1]), "wide_loads": wide}


def main():
    report, launched, seen = [], [], set()
    _kernel.uses_triton = lambda device: True
    _launch.launch = lambda kernel, programs, device, *args, **constants: launched.append((kernel, args, constants))
    for name, call in cases().items():
        launched.clear()
        call()
        for (kernel, args, constants), (label, target) in itertools.product(launched, TARGETS.items()):
            if label == "sm_75" and any(getattr(arg, "dtype", None) == torch.bfloat16 for arg in args):
                continue  # It depends on Triton's version, and the choice of kernel knows that.
            fixed, options = dict(constants), {"num_warps": _launch.THREADS // target[2]}
            if (registers := fixed.pop("maxnreg", None)) and target[0] == "cuda":
                options["maxnreg"] = registers
            compiled = triton.compile(source_of(kernel, args, fixed), GPUTarget(*target), options)
            if compiled.hash not in seen:
                seen.add(compiled.hash)
                # GATv2's softmax has one value for each head, not rows of channels.
                streams = "odd" not in name and not ("gatv2" in name and fixed["D"] == HEADS)
                found = {"name": f"{name} {kernel.fn.__name__}", "target": label, "streams_rows": streams}
                report.append(found | inspect(compiled))
    print(json.dumps(report))


if __name__ == "__main__":
    main()
