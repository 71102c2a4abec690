"""The jobs that compute on every value: statistics, averages, decoding and merging."""

import sys

from harness import CKPTTOOL, HERE, cache_only, make, row, table

SCRIPT = [sys.executable, HERE / "values_scripts.py"]


def values(data, out, race):
    standard, folder = make("standard", data), make("values", data, "values_data.py")
    a, b = standard / "a.safetensors", standard / "b.safetensors"
    fp8, base, lora, blocks = (folder / name for name in ("fp8", "base", "lora", "Q4_K_M.gguf"))
    made = out / "out.safetensors"
    small_a, small_b = (make("many_tensors", data) / f"60000-{side}" for side in "ab")
    cache_only(data, a, b, standard / "float32.pt", folder, small_a, small_b)
    # The limit of a job that writes is a copy of a file as large as its output.
    jobs = {
        "`inspect --stats`": (["inspect", a, "--stats"], ["stats", a], ["cat", a]),
        "`average` of two": (["average", a, b, "-o", made], ["average", a, b, made], ["cp", a, made]),
        "`convert --dequantize`, block fp8": (
            ["convert", fp8, made, "--dequantize"],
            ["block_fp8", fp8, made],
            ["cp", a, made],
        ),
        "`convert --base`, a rank-16 LoRA": (
            ["convert", lora, made, "--base", base],
            ["merge_lora", lora, base, made],
            ["cp", a, made],
        ),
        "`convert --dequantize`, Q4_K_M GGUF to float32": (
            ["convert", blocks, made, "--dequantize"],
            ["gguf_blocks", blocks, made],
            ["cp", standard / "float32.pt", made],
        ),
        "`inspect --stats`, 60,000 small tensors": (
            ["inspect", small_a, "--stats"],
            ["stats", small_a],
            ["cat", *small_a.iterdir()],
        ),
        "`average` of two such": (
            ["average", small_a, small_b, "-o", made],
            ["average", small_a, small_b, made],
            ["cp", "-r", small_a, out],
        ),
    }
    table("job", "ckpttool", "script", "script / ckpttool", "limit", "ckpttool / limit")
    for name, (ours, theirs, limit) in jobs.items():
        times = race({"ours": CKPTTOOL + ours, "script": SCRIPT + theirs, "limit": limit}, exits=(0,))
        tool, script, floor = times.values()
        speedup, overhead = script.seconds / tool.seconds, tool.seconds / floor.seconds
        row(name, tool, script, f"{speedup:.1f}x", f"`{limit[0]}` {floor.seconds:.2f} s", f"{overhead:.1f}x")
