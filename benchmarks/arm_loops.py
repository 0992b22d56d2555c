"""Estimate the cycles of the kernels' inner loops on aarch64 cores, without the hardware.

It needs llvm-mc and llvm-mca on the PATH, from an LLVM that has a model of each core, such as 22.
"Stack" counts a loop's loads and stores there. At "peak", the loop would take only as long as its
vector arithmetic occupies the core's units. Every load is taken to hit the level 1 cache.
"""

import argparse
import heapq
import re
import subprocess

from nntcli.executable.target import target_named
from nntcli.kernels.cache import KernelCache

MODELS = {
    "cortex-a72": "cortex-a57",
    "cortex-a76": "neoverse-n1",  # its close relative; LLVM would model it as an A57
    "neoverse-v1": "neoverse-v1",
}
"""For each core, the scheduling model that stands for it."""

LOOPS = {
    "float32 tile, 6 rows": ("matmul", {"fmla": [24]}),
    "float32 tile, 2 rows": ("matmul", {"fmla": [8], "fmul": [0], "str": [0]}),
    "float32, one row": ("matmul", {"fmla|fmul": [4], "str": [1], "fdiv|fcm..": [0]}),
    "bfloat16 tile": ("matmul_bfloat16", {"fmla|bfdot": [24]}),
    "qint8 tile": ("matmul_int8", {"sdot|smull2?|smmla": [24, 12], "and": [0]}),
    "q4_0 tile": ("matmul_int8", {"sdot|smull2?|smmla": [24, 12], "shl": [4, 2]}),
    "Attention's tile": ("attend", {"fmla": [24]}),
    "Attention's softmax": ("attend", {"frintn": [2]}),
    "Depthwise, 3 taps": ("depthwise_convolve", {"fmla": [24, 23]}),
    "Depthwise gradient": ("depthwise_gradient", {"fmla": [24, 23]}),
    "Winograd's tile": ("winograd_convolve", {"fmla": [24], "str": [0]}),
    "Winograd's input transform": ("winograd_convolve", {"fadd|fsub|fml[as]": [16], "str": [6]}),
    "Adam": ("apply_gradient", {"fsqrt": [1], "str": [3]}),
    "Addition": ("map_tiles", {"fadd": [1], "ldr": [2], "str": [1]}),
    "Relu": ("map_tiles", {"fcm[gl]t": [2], "fmla": [1], "ldr": [4]}),
    "Sigmoid": ("map_tiles", {"frintn": [1], "fdiv": [1]}),
    "Gelu": ("map_tiles", {"fabs": [1], "fmla": [17]}),
}
"""Each loop's kernel, and how many of some instructions it has. Earlier counts are preferred."""

ARITHMETIC = re.compile(r"f(?!mov)\w+ .*\.4s|(bfdot|sdot|smmla|smull2?|addp|sadalp) ")
BRANCH = re.compile(r"(b|b\.\w+|cbn?z|tbn?z) .*#(-?\d+)$")
LONGEST_LOOP = 100  # instructions
ITERATIONS = 200


def run(*command, text):
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def disassemble(code):
    """The constants after the code are skipped, or give instructions that nothing reaches."""
    options = "--disassemble", "-triple=aarch64", "-mattr=+all"
    listing = run("llvm-mc", *options, text="\n".join(map(hex, code)))
    lines = (" ".join(line.partition("//")[0].split()) for line in listing.splitlines())
    return [line for line in lines if line and not line.startswith(".")]


def successors(instructions, index):
    """Yields each instruction that may run next, and whether a jump leads there."""
    if branch := BRANCH.match(instructions[index]):
        yield index + int(branch[2]) // 4, True
    if instructions[index].split()[0] not in ("b", "br", "ret"):
        yield index + 1, False


def loop_through(instructions, start):
    """The way back to `start` with the fewest jumps, since LLVM makes the likely way straight."""
    queue, seen = [(0, [start])], set()
    while queue:
        jumps, path = heapq.heappop(queue)
        if len(path) > 1 and path[-1] == start:
            return [instructions[index] for index in path[:-1]]
        if path[-1] in seen or len(path) > LONGEST_LOOP or not 0 <= path[-1] < len(instructions):
            continue
        seen.add(path[-1])
        for following, is_jump in successors(instructions, path[-1]):
            heapq.heappush(queue, (jumps + is_jump, [*path, following]))
    return []


def find_loop(instructions, counts):
    """The shortest loop that has those counts."""
    starts = (index for index, line in enumerate(instructions) if ARITHMETIC.match(line))
    loops = [loop_through(instructions, start) for start in starts]
    for pattern, choices in counts.items():
        found = [sum(bool(re.match(f"({pattern}) ", line)) for line in loop) for loop in loops]
        wanted = next((choice for choice in choices if choice in found), None)
        if wanted is None:
            raise SystemExit(f"No loop has {counts}. Update LOOPS.")
        loops = [loop for loop, count in zip(loops, found, strict=True) if count == wanted]
    return min(loops, key=len)


def simulate(lines, model):
    """The cycles of an iteration, and the fewest that the core's units would allow."""
    options = "-mtriple=aarch64", f"-mcpu={model}", f"-iterations={ITERATIONS}"
    report = run("llvm-mca", *options, text="\n".join(lines))
    total, fewest = (
        float(re.search(rf"{name}: +([\d.]+)", report)[1])
        for name in ("Total Cycles", "Block RThroughput")
    )
    return total / ITERATIONS, fewest


def check_model(model):
    """An older LLVM knows a core's name, but silently uses the model of another."""
    text = run("llvm-mca", "-mtriple=aarch64", f"-mcpu={model}", text="nop")
    if f"{model.split('-')[1].upper()}Unit" not in text:
        raise SystemExit(f"This llvm-mca has no model of {model}. Put a newer one on the PATH.")


def report(core, shows_code):
    kernels = KernelCache(target_named(core, "")).get(kernel for kernel, _ in LOOPS.values())
    listings = {name: disassemble(kernel.code) for name, kernel in kernels.items()}
    print(f"\n{core}, modelled as {MODELS[core]}")
    print(f"{'Loop':28}{'Instructions':>13}{'Stack':>7}{'Cycles':>8}{'Of peak':>9}")
    for name, (kernel, counts) in LOOPS.items():
        loop = find_loop(listings[kernel], counts)
        cycles, _ = simulate(loop, MODELS[core])
        _, at_peak = simulate(filter(ARITHMETIC.match, loop), MODELS[core])
        stack = sum("[sp" in line for line in loop)
        print(f"{name:28}{len(loop):13}{stack:7}{cycles:8.1f}{at_peak / cycles:9.0%}")
        if shows_code:
            print(*(f"    {line}" for line in loop), sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cores", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--code", action="store_true", help="print each loop's instructions")
    options = parser.parse_args()
    for core in options.cores:
        check_model(MODELS[core])
        report(core, options.code)


if __name__ == "__main__":
    main()
