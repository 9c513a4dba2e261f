"""Download all-MiniLM-L6-v2 and lay it out as a model repository."""

import argparse
import shlex
import shutil
from pathlib import Path

from huggingface_hub import hf_hub_download

HERE = Path(__file__).parent
HUB_MODEL = "Xenova/all-MiniLM-L6-v2"
FILES = {"onnx/model.onnx": "1/model.onnx", "tokenizer.json": "tokenizer.json"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repository", type=Path, default=HERE / "models")
    repository = parser.parse_args().repository

    model = repository / "minilm"
    (model / "1").mkdir(parents=True, exist_ok=True)
    for source, destination in FILES.items():
        # This shows a progress bar, and keeps the file in Hugging Face's cache for next time.
        shutil.copyfile(hf_hub_download(HUB_MODEL, source), model / destination)
    shutil.copyfile(HERE / "config.pbtxt", model / "config.pbtxt")

    folder = shlex.quote(str(repository))
    print(f"Serve it:\n  shoal serve --model-repository={folder} --http-address=127.0.0.1")


if __name__ == "__main__":
    main()
