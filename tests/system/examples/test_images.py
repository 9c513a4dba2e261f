"""The images example, against ResNet run directly."""

import io
import sys
from importlib.metadata import distribution

import numpy as np
import pytest
import tritonclient.http as triton

from tests.support.examples import DirectModel, download, run
from tests.support.server import Server

pytestmark = [pytest.mark.download, pytest.mark.timeout(600)]

# What Transformers 5.27 gives for the photo with the published model and its own preprocessing.
PUBLISHED = {
    "military uniform": 0.378466,
    "bearskin, busby, shako": 0.113758,
    "bow tie, bow-tie, bowtie": 0.099822,
}


@pytest.fixture(scope="module")
def photo():
    """Grace Hopper in uniform, 512 by 600 pixels."""
    return distribution("matplotlib").locate_file(
        "matplotlib/mpl-data/sample_data/grace_hopper.jpg"
    )


@pytest.fixture
def image(photo):
    from PIL import Image

    with Image.open(photo) as image:
        yield image


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return download("images", tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="module")
def server(repository):
    with Server(repository) as server:
        yield server


def classify(server, *jpegs):
    tensor = triton.InferInput("jpeg", [len(jpegs), 1], "BYTES")
    tensor.set_data_from_numpy(np.array([[jpeg] for jpeg in jpegs], object))
    with triton.InferenceServerClient(server.url) as client:
        return client.infer("classify", [tensor]).as_numpy("probabilities")


def as_jpeg(image, **options):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=95, **options)
    return file.getvalue()


def test_the_client_prints_the_published_models_classes_in_order(server, photo):
    printed = run(sys.executable, "examples/images/client.py", photo, "--url", server.url)
    lines = (line.split(" ", 1) for line in printed.splitlines())
    classes = {label: float(score) for score, label in lines}
    assert list(classes) == list(PUBLISHED)
    assert classes == pytest.approx(PUBLISHED, abs=2e-3)  # JPEG decoders round differently.


def test_each_jpeg_of_a_request_gets_what_onnx_runtime_gives(server, repository, image):
    from PIL import Image

    def preprocess(jpeg):
        """At 256 pixels a side, preprocessing is only a crop and a change of scale."""
        centre = np.asarray(Image.open(io.BytesIO(jpeg)).convert("RGB"))[16:240, 16:240]
        pixels = (centre / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        return pixels.transpose(2, 0, 1).astype(np.float32)

    jpegs = [as_jpeg(image.resize((256, 256)).convert(mode)) for mode in ("RGB", "L", "CMYK")]
    resnet = DirectModel(repository, "resnet")
    expected = [resnet(pixels=preprocess(jpeg)) for jpeg in jpegs]
    np.testing.assert_allclose(classify(server, *jpegs), expected, rtol=0, atol=1e-5)


def test_a_photo_is_turned_upright_as_its_exif_data_says(server, image):
    from PIL import ExifTags, Image

    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3  # Upside down.
    turned = image.rotate(180)
    upright, tagged, untagged = classify(
        server, as_jpeg(image), as_jpeg(turned, exif=exif), as_jpeg(turned)
    )
    assert tagged.argmax() == upright.argmax() != untagged.argmax()


@pytest.mark.parametrize(("kept_bytes", "cause"), [(0, "no JPEG header"), (20_000, "truncated")])
def test_a_jpeg_that_is_cut_short_gets_a_400_that_says_why(server, photo, kept_bytes, cause):
    with pytest.raises(triton.InferenceServerException, match=cause) as refusal:
        classify(server, photo.read_bytes()[:kept_bytes])
    assert refusal.value.status() == "400"
