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

from safeops.gnn import Graph
from safeops_kernels import _launch
from safeops_kernels.capped_attention import capped_attention
from safeops_kernels.gather_qkv import gather_qkv
from safeops_kernels.gather_rows import gather_rows
from safeops_kernels.graph_attention import _kernel, op
from safeops_kernels.graph_attention.problem import Problem, Projected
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

    def graph(score, size, dtype, everything):
        """With everything, the graph also has a hub."""
        edges = 100 if everything else 20

        def ones(*shape, dtype=dtype):
            return torch.ones(shape, dtype=dtype, requires_grad=True)

        def call():
            given = {} if score == "dot" else {"att": ones(1 + (score == "gat"), HEADS, size)}
            if everything:
                given |= {"factor": ones(2, edges, HEADS, dtype=torch.float32), "live": torch.ones(1, edges) > 0}
            if everything and score == "gat":
                given["bias"] = ones(2, edges, HEADS)
            elif everything:
                given |= {"edge_weight": ones(3, HEADS * size), "edge_attr": ones(1, edges, 3)}
            topology = Graph([[0] * edges, [1] * edges], 3, self_loops="keep")._on(torch.device("cpu"))
            features = Projected(*(ones(2, 3, HEADS * size) for _ in range(2 + (score == "dot"))))
            out, weights = op.attend(features, Problem(topology, score, HEADS, 0.2, everything, everything, **given))
            (out.sum() + weights.sum()).backward()

        return call

    def capped(size, sinks):
        q, k = (torch.empty(10, count, size, dtype=half, requires_grad=True) for count in (16, 8))
        tables = [torch.tensor([0, 10], dtype=torch.int32), torch.zeros(10, 2, dtype=torch.int32)] * 2
        return lambda: capped_attention(q, k, k, sinks, tables, 0.1, 50.0)[0].sum().backward()

    return {
        "capped attention 128": capped(128, torch.empty(16)),
        "capped attention 256": capped(256, None),
        "gatv2 fp32": graph("gatv2", 64, torch.float32, False),
        "gatv2 odd": graph("gatv2", 300, torch.float16, True),
        "gat fp32": graph("gat", 32, torch.float32, False),
        "gat bf16, all options": graph("gat", 256, half, True),
        "graph dot, all options": graph("dot", 1024, torch.float32, True),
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
        if arg is None:
            fixed[parameter.name] = None
        elif isinstance(arg, float):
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
                found = {"name": f"{name} {kernel.fn.__name__}", "target": label, "streams_rows": "odd" not in name}
                report.append(found | inspect(compiled))
    print(json.dumps(report))


if __name__ == "__main__":
    main()
