"""One server for all of these tests, because an engine is slow to start."""

import pytest

from tests.support.backends import write_model
from tests.support.examples import ROOT, download
from tests.support.model_files.tree_models import LABELS, ROWS
from tests.support.server import Server

LOAD_LIMIT_S = 400  # The first load downloads the weights.


@pytest.fixture(scope="session")
def forest():
    import xgboost

    return xgboost.train({"nthread": 1}, xgboost.DMatrix(ROWS, LABELS["regression"]))


@pytest.fixture(scope="session")
def server(tmp_path_factory, forest):
    """Serves the examples `llm` (unchanged), `search` and `images`, and an XGBoost model."""
    search, images, forests = map(tmp_path_factory.mktemp, ("search", "images", "forests"))
    files = {"1/xgboost.json": bytes(forest.save_raw("json"))}
    write_model(forests / "forest", 'backend: "fil"', files)
    others = download("search", search), download("images", images), forests
    flags = [f"--model-repository={repository}" for repository in others]
    with Server(ROOT / "examples/llm/models", *flags, limit_s=LOAD_LIMIT_S) as server:
        yield server


@pytest.fixture(scope="session")
def client(server):
    from openai import OpenAI

    with OpenAI(base_url=f"http://{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client
