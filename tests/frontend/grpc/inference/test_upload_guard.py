"""This folder's server, unlike that of tests/system/clients, does not allow uploads."""

import pytest
from tritonclient.grpc import InferenceServerClient
from tritonclient.utils import InferenceServerException


def test_files_in_a_load_need_the_flag(server):
    with InferenceServerClient(server.grpc_url) as client:
        with pytest.raises(InferenceServerException, match="--allow-model-upload") as caught:
            client.load_model("sent", config="{}", files={"file:1/model.py": b"pass"})
        assert caught.value.status() == "StatusCode.INVALID_ARGUMENT"
        assert not client.is_model_ready("sent")
    assert not list(server.runtime_dir.glob("shoal-uploads/*"))
