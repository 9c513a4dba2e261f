"""Print the likeliest ImageNet classes of a JPEG."""

import argparse
from pathlib import Path

import numpy as np
import tritonclient.http as triton


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", type=Path)
    parser.add_argument("--classes", type=int, default=3)
    parser.add_argument("--url", default="127.0.0.1:8000")
    arguments = parser.parse_args()

    jpeg = triton.InferInput("jpeg", [1, 1], "BYTES")
    jpeg.set_data_from_numpy(np.array([[arguments.photo.read_bytes()]], object))
    # With a class count, the server sends "score:index:label" strings in place of the numbers.
    classes = triton.InferRequestedOutput("probabilities", class_count=arguments.classes)
    with triton.InferenceServerClient(arguments.url) as client:
        result = client.infer("classify", [jpeg], outputs=[classes])

    for entry in result.as_numpy("probabilities")[0]:
        score, _, label = entry.decode().split(":", 2)
        print(f"{float(score):.4f} {label}")


if __name__ == "__main__":
    main()
