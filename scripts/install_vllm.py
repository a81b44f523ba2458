"""Install the official vLLM release so that it runs on a CPU, for tests only.

Run as `python -m scripts.install_vllm`; docs/development.md lists the build's limits.
"""

import argparse
import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import venv
from pathlib import Path

from scripts import cpu_kernels, processor

SCRIPTS = Path(__file__).resolve().parent
HOME = Path(os.environ.get("TEST_VLLM_DIR") or SCRIPTS.parent / ".vllm").absolute()
PYTHON = HOME / "venv/bin/python"
REQUIREMENTS = SCRIPTS / "vllm-requirements.txt"

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VLLM_VERSION = "0.36.0"
TORCH = "torch==2.13.0+cpu"
UV = "uv==0.14.0"
TEMPLATES = {
    "glm4": "examples/tool_chat_template_glm4.jinja",
    "glm5": "rust/src/chat/src/renderer/glm5_next/fixtures/glm_5_3.jinja",
    "llama3.2": "examples/tool_chat_template_llama3.2_json.jinja",
    "mistral": "examples/tool_chat_template_mistral.jinja",
    "qwen3": "rust/src/chat/tests/templates/qwen3.jinja",
    "qwen3coder": "examples/tool_chat_template_qwen3coder.jinja",
}
# vLLM has a model runner that needs no Triton, but offers it only on processors other than x86.
PLATFORM_EDITS = {
    " and cls.get_cpu_architecture() != CpuArchEnum.X86": "",
    'raise RuntimeError("vLLM on x86 CPUs requires Triton (triton-cpu).")': "pass",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2, help="compilers to run at once (default 2)")
    jobs = parser.parse_args().jobs
    if jobs < 1:
        parser.error("--jobs must be at least 1")
    if reason := processor.why_unsupported():
        print(f"\n*** vLLM NOT INSTALLED, and its tests will be SKIPPED: {reason} ***\n")
        return

    HOME.mkdir(parents=True, exist_ok=True)
    with (HOME / "stamp").open("a+") as stamp:
        fcntl.flock(stamp, fcntl.LOCK_EX)  # A second installer waits, then finds the work done.
        stamp.seek(0)
        wanted = fingerprint()
        if stamp.read() != wanted or not PYTHON.exists():
            check_build_tools()
            stamp.truncate(0)
            install(jobs)
            stamp.write(wanted)
    print(f"vLLM {VLLM_VERSION} is installed in {HOME}")


def fingerprint() -> str:
    """Return a digest of everything that calls for a new build when it changes."""
    inputs = (Path(__file__), Path(cpu_kernels.__file__), REQUIREMENTS)
    parts = [sys.version, str(HOME), cpu_kernels.library_name(), *map(Path.read_text, inputs)]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def check_build_tools() -> None:
    if not shutil.which("g++"):
        sys.exit("vLLM's kernels need g++ 12 or newer. On Debian or Ubuntu: apt-get install g++")
    header = Path(sysconfig.get_path("include"), "Python.h")
    if not header.exists():
        sys.exit(f"vLLM's kernels need {header}. On Debian or Ubuntu: apt-get install python3-dev")


def install(jobs: int) -> None:
    announce(f"Installing vLLM {VLLM_VERSION} in {HOME}: a few minutes and about 2.5 GB")
    if (HOME / "venv").exists():
        shutil.rmtree(HOME / "venv")
    venv.create(HOME / "venv", symlinks=True, with_pip=True)
    site_packages = next(HOME.glob("venv/lib/python*/site-packages"))
    python("-m", "pip", "install", "--quiet", UV)
    install_torch()
    uv_install(f"vllm=={VLLM_VERSION}", "--requirements", REQUIREMENTS)
    allow_x86_without_triton(site_packages / "vllm/platforms/cpu.py")

    announce(f"Downloading {MODEL}")
    # The patterns leave out the repository's copies of the weights in other formats.
    download = f"snapshot_download({MODEL!r}, allow_patterns=['*.json', '*.txt', '*.safetensors'])"
    python("-c", f"from huggingface_hub import snapshot_download; {download}")

    with tempfile.TemporaryDirectory(dir=HOME) as scratch:
        announce("Fetching vLLM's source")
        source = fetch_source(Path(scratch))
        (HOME / "templates").mkdir(exist_ok=True)
        for name, path in TEMPLATES.items():
            shutil.copyfile(source / path, HOME / "templates" / f"{name}.jinja")
        announce("Compiling the CPU kernels")
        cpu_kernels.build(source / "csrc", site_packages, jobs)
    # vLLM only warns about a library that does not load, so find out here.
    library = site_packages / "vllm" / cpu_kernels.library_name()
    python("-c", f"import torch; torch.ops.load_library({str(library)!r})")


def install_torch() -> None:
    """Take torch's CPU build from pip's sources if they have it, else from PyTorch's own index."""
    pip = [str(PYTHON), "-m", "pip", "install", "--no-deps", TORCH]
    if subprocess.run(pip, capture_output=True).returncode != 0:
        uv_install("--torch-backend=cpu", TORCH)


def allow_x86_without_triton(platform: Path) -> None:
    code = platform.read_text()
    for old, new in PLATFORM_EDITS.items():
        if code.count(old) != 1:
            sys.exit(f"{platform} should contain {old!r} exactly once")
        code = code.replace(old, new)
    platform.unlink()  # It is a hard link into uv's cache, which must keep the original.
    platform.write_text(code)


def fetch_source(folder: Path) -> Path:
    """Unpack the kernel sources and chat templates into `folder` and return their root."""
    # pip runs the archive's setup.py for its metadata; the empty target keeps that from building.
    python(
        *("-m", "pip", "download", "--quiet", "--no-deps", "--no-build-isolation"),
        *("--no-binary=vllm", f"--dest={folder}", f"vllm=={VLLM_VERSION}"),
        VLLM_TARGET_DEVICE="empty",
        VLLM_VERSION_OVERRIDE=VLLM_VERSION,
    )
    root = f"vllm-{VLLM_VERSION}"
    wanted = tuple(f"{root}/{path}" for path in ("csrc/", *TEMPLATES.values()))
    with tarfile.open(folder / f"{root}.tar.gz") as archive:
        members = (member for member in archive if member.name.startswith(wanted))
        # Set as an attribute because Python before 3.11.4 has no `filter` argument.
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder, members)
    return folder / root


def uv_install(*arguments: str | Path) -> None:
    # Without --no-deps, vLLM's wheel would bring in CUDA libraries and the CUDA build of torch.
    python("-m", "uv", "pip", "install", "--quiet", "--no-deps", f"--python={PYTHON}", *arguments)


def python(*arguments: str | Path, **env: str) -> None:
    subprocess.run([PYTHON, *arguments], env=os.environ | env, check=True)


def announce(step: str) -> None:
    print(f"==> {step}", flush=True)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"Installing vLLM failed at: {' '.join(map(str, error.cmd))}")
