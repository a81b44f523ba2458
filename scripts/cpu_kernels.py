"""Compile the few CPU kernels that a small dense model needs, from vLLM's source archive.

vLLM's own CPU build fetches oneDNN and triton-cpu from outside any package registry. Without
them vLLM multiplies matrices with torch, and these kernels do the rest.
"""

import re
import runpy
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from scripts import processor

SOURCES = (
    "cpu_attn",  # First, because it takes the longest.
    "activation",
    "block_table",
    "cpu_isa",
    "input_batch",
    "layernorm",
    "pos_encoding",
    "sampling_kernels",
    "topk_topp_exact",
    "utils",
)
HEAD_SIZE = 64  # The test model's. Each further size compiles the attention kernel again.
AVX2 = ("avx2", "fma", "f16c")
AVX512 = ("avx512f", "avx512vl", "avx512bw", "avx512dq")

# One statement that declares an operator or gives it a function, such as `ops.impl("x", &x);`.
REGISTRATION = re.compile(r'\bops\.(?:def|impl)\(\s*"(?P<operator>\w+).*?\);$', re.S | re.M)
REGISTERED_FUNCTION = re.compile(r"&([\w:]+)\);$")


def library_name() -> str:
    """Return the file name under which vLLM looks for its kernels on this processor."""
    features = processor.features()
    if not features.issuperset(AVX512):
        return "_C_AVX2.abi3.so"
    return "_C.abi3.so" if "avx512_bf16" in features else "_C_AVX512.abi3.so"


def build(csrc: Path, site_packages: Path, jobs: int) -> None:
    """Compile the kernels in `csrc` into the vLLM package installed in `site_packages`."""
    cpu, torch = csrc / "cpu", site_packages / "torch"
    flags = compiler_flags(csrc, torch)

    def compile_source(name: str) -> Path:
        print(f"    {name}.cpp", flush=True)
        subprocess.run(["g++", *flags, "-c", f"{name}.cpp"], cwd=cpu, check=True)
        return cpu / f"{name}.o"

    write_attention_dispatch(cpu)
    with ThreadPoolExecutor(jobs) as pool:
        objects = list(pool.map(compile_source, SOURCES))
    bindings = cpu / "torch_bindings.cpp"
    bindings.write_text(drop_missing_operators(bindings.read_text(), defined_functions(objects)))
    objects.append(compile_source(bindings.stem))

    link = ["-shared", "-fopenmp", "-o", site_packages / "vllm" / library_name(), *objects]
    link += [f"-L{torch}/lib", "-Wl,-rpath,$ORIGIN/../torch/lib", "-lc10", "-ltorch", "-ltorch_cpu"]
    subprocess.run(["g++", *map(str, link)], check=True)


def compiler_flags(csrc: Path, torch: Path) -> list[str]:
    instructions = AVX2 + AVX512 if processor.features().issuperset(AVX512) else AVX2
    macros = ("VLLM_CPU_EXTENSION", "VLLM_NUMA_DISABLED", "VLLM_STANDALONE_CPU_MRV2")
    includes = (
        csrc,
        csrc / "cpu",
        torch / "include",
        torch / "include/torch/csrc/api/include",
        sysconfig.get_path("include"),
    )
    return [
        *("-std=c++20", "-O2", "-fPIC", "-fopenmp", "-w", "-DTORCH_EXTENSION_NAME=_C"),
        *(f"-m{name}" for name in instructions),
        *(f"-D{name}" for name in macros),
        *(f"-I{folder}" for folder in includes),
    ]


def write_attention_dispatch(cpu: Path) -> None:
    """Run vLLM's generator of attention variants for one head size."""
    generator = runpy.run_path(str(cpu / "generate_cpu_attn_dispatch.py"))
    generator["HEAD_DIMS_32"][:] = [HEAD_SIZE]
    generator["HEAD_DIMS_16"].clear()
    (cpu / "cpu_attn_dispatch_generated.h").write_text(generator["generate_header_file"]())


def defined_functions(objects: list[Path]) -> set[str]:
    symbols = subprocess.check_output(["nm", "--demangle", "--defined-only", *objects], text=True)
    return set(re.findall(r" T ([\w:]+)", symbols))


def drop_missing_operators(bindings: str, functions: set[str]) -> str:
    """Unregister the operators that were not compiled, so that vLLM sees them as absent."""
    compiled = {
        statement["operator"]
        for statement in REGISTRATION.finditer(bindings)
        if functions.intersection(REGISTERED_FUNCTION.findall(statement[0]))
    }
    return REGISTRATION.sub(lambda s: s[0] if s["operator"] in compiled else "", bindings)
