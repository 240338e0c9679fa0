"""Make a GGUF file with llama.cpp's own converter."""

import shutil
import subprocess
import sys
from pathlib import Path

from hftrain.console import log
from hftrain.errors import HftrainError, UserError
from hftrain.publish.verify import load_tokenizer, stop_ids

CONVERTER = "convert_hf_to_gguf.py"


def find_converter(llama_cpp: str | None) -> Path:
    """The converter that `llama_cpp` is or holds, or else the one on PATH."""
    root = Path(llama_cpp or "").expanduser()
    places = [root, root / CONVERTER, root / "bin" / CONVERTER] if llama_cpp else [Path(shutil.which(CONVERTER) or "")]
    for path in places:
        if path.is_file():
            return path
    raise UserError(
        f"GGUF needs llama.cpp's {CONVERTER}, which is not {f'in {llama_cpp}' if llama_cpp else 'on PATH'}. "
        "Run 'git clone https://github.com/ggml-org/llama.cpp', and add --llama-cpp llama.cpp"
    )


def convert(converter: Path, model_dir: Path, destination: Path, outtype: str, trust_remote_code: bool) -> None:
    partial = model_dir.with_name(destination.name)
    command = [sys.executable, str(converter), str(model_dir), "--outfile", str(partial), "--outtype", outtype]
    log.info("Converting with %s", converter)
    done = subprocess.run([*command, "--model-name", destination.stem], capture_output=True, text=True)
    if done.returncode or not partial.is_file():
        output = "\n".join(done.stderr.strip().splitlines()[-12:])
        raise HftrainError(f"llama.cpp's converter failed. It runs in hftrain's environment, and said:\n{output}")
    partial.rename(destination)
    tokenizer = load_tokenizer(model_dir, trust_remote_code)
    if others := [token for token in stop_ids(model_dir) if tokenizer and token != tokenizer.eos_token_id]:
        log.warning(
            "GGUF records one stop token, %s, and this model also stops at %s. If replies run on, give llama.cpp "
            "or Ollama that as a stop string.",
            tokenizer.eos_token,
            ", ".join(tokenizer.convert_ids_to_tokens(others)),
        )
