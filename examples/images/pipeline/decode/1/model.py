"""Turns each JPEG into the pixels that ResNet expects."""

import io

import numpy as np
import triton_python_backend_utils as pb_utils
from PIL import Image, ImageOps, UnidentifiedImageError

SIDE = 224
CROP = 0.875  # The share of the picture's shorter side that is kept.
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)


def decode(jpeg):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(jpeg), formats=["JPEG"])).convert("RGB")
    x, y, half = image.width / 2, image.height / 2, min(image.size) * CROP / 2
    centre = (x - half, y - half, x + half, y + half)
    image = image.resize((SIDE, SIDE), Image.Resampling.BICUBIC, centre)
    pixels = np.asarray(image, np.float32) / 255
    return ((pixels - IMAGENET_MEAN) / IMAGENET_DEVIATION).transpose(2, 0, 1)


def refuse(cause):
    """INVALID_ARG makes the reply a 400. An exception would make it a 500."""
    error = pb_utils.TritonError(f"cannot read the JPEG: {cause}", pb_utils.TritonError.INVALID_ARG)
    return pb_utils.InferenceResponse(error=error)


def respond(request):
    jpegs = pb_utils.get_input_tensor_by_name(request, "jpeg").as_numpy()
    try:
        pixels = np.stack([decode(jpeg) for jpeg in jpegs.flat])
    except UnidentifiedImageError:
        return refuse("it has no JPEG header")
    except (OSError, Image.DecompressionBombError) as cause:
        return refuse(cause)
    return pb_utils.InferenceResponse([pb_utils.Tensor("pixels", pixels)])


class TritonPythonModel:
    def execute(self, requests):
        return [respond(request) for request in requests]
