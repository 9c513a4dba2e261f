"""One program, as a torch.export archive and as AOTInductor compiles it by default."""

import io
import re
import zipfile

import numpy as np
import pytest

from shoal.testing import ShoalError
from tests.support.backends import write_model
from tests.support.configs import parameter
from tests.support.model_files.torch_models import compiled, eager, export, saved
from tests.support.server import Server, tensor
from tests.workers.backends.pytorch.configs import inputs, lists, outputs

pytestmark = [pytest.mark.torch, pytest.mark.timeout(300)]

PT2 = "model.pt2"
SUBSCRIPTED = ("ARGS[0]", "ARGS[1][mask]", "KWARGS[image]", "RESULT[sum]", "RESULT[more][0]")
ORDINAL = ("INPUT__0", "INPUT__1", "INPUT__2", "OUTPUT__0", "OUTPUT__1")


def config_of(x, mask, image, total, features, max_rows=4):
    """In an order of its own."""
    listed = inputs(image, dims="[2, 3, 3]") + inputs(mask, x) + outputs(features, total)
    return f"max_batch_size: {max_rows}\n{listed}"


def sample(rows, length, names=ORDINAL, mask_length=None):
    random = np.random.default_rng(rows * 100 + length)
    shapes = [(rows, length), (rows, mask_length or length), (rows, 2, 3, 3)]
    return dict(zip(names, (random.random(one, np.float32) for one in shapes), strict=False))


@pytest.fixture(scope="module")
def net(torch):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(18, 4)

        def forward(self, x, extra, *, image):
            features = self.linear(image.relu().flatten(1))
            return {"sum": x.mul_(2) + extra["mask"], "more": (features,)}

    return Net().eval()


@pytest.fixture(scope="module")
def archives(torch, net):
    rows, length = torch.export.Dim("rows", max=4), torch.export.Dim("length", max=16)
    image = torch.ones(2, 2, 3, 3).to(memory_format=torch.channels_last)
    both = {0: rows, 1: length}
    program = export(
        net,
        (torch.ones(2, 5), {"mask": torch.ones(2, 5)}),
        {"image": image},
        dynamic_shapes={"x": both, "extra": {"mask": both}, "image": {0: rows}},
    )
    return {"exported": saved(program), "aoti": compiled(program)}


@pytest.fixture
def expect(torch, net):
    def expect(given, total, features):
        x, mask, image = map(torch.tensor, given.values())
        with torch.no_grad():
            result = net(x, {"mask": mask}, image=image)
        np.testing.assert_allclose(total, result["sum"], rtol=1e-6)
        np.testing.assert_allclose(features, result["more"][0], atol=1e-5)

    return expect


def rewritten(archive, change):
    """With another text for the C++ that it carries. The machine code stays."""
    with zipfile.ZipFile(io.BytesIO(archive)) as old, io.BytesIO() as stream:
        with zipfile.ZipFile(stream, "w") as new:
            for name in old.namelist():
                is_source = name.endswith("wrapper.cpp")
                new.writestr(name, change(old.read(name).decode()) if is_source else old.read(name))
        return stream.getvalue()


@pytest.mark.parametrize("kind", ["exported", "aoti"])
@pytest.mark.parametrize("names", [SUBSCRIPTED, ORDINAL], ids=["subscripted", "ordinal"])
def test_tritons_names_give_torchs_own_answers(load, archives, expect, kind, names):
    model = load(archives[kind], config_of(*names), PT2)
    for batch in ([sample(1, 5, names)], [sample(3, 16, names), sample(1, 16, names)]):
        for given, answer in zip(batch, model.infer_batch(batch), strict=True):
            expect(given, answer[names[3]], answer[names[4]])


@pytest.mark.parametrize("kind", ["exported", "aoti"])
@pytest.mark.parametrize(
    ("config", "message"),
    [
        (config_of(*ORDINAL, max_rows=5), "max_batch_size is 5, but the model takes at most 4"),
        (config_of("ARGS[7]", *SUBSCRIPTED[1:]), r"input 'ARGS\[7\]' is not in the model"),
        (config_of(*SUBSCRIPTED[:4], "RESULT[x]"), r"output 'RESULT\[x\]' is not in the model"),
        (inputs("INPUT__0", dims="[-1, -1]") + outputs("sum", dims="[-1, -1]"), "input 'mask'"),
    ],
    ids=["rows", "input", "output", "missing"],
)
def test_a_config_that_the_archive_contradicts_does_not_load(load, archives, kind, config, message):
    with pytest.raises(ShoalError, match=message):
        load(archives[kind], config, PT2)


@pytest.mark.parametrize("has_assertions", [True, False])
def test_machine_code_is_never_given_a_shape_that_it_was_not_compiled_for(
    load, archives, expect, has_assertions
):
    archive = archives["aoti"]
    if not has_assertions:  # As an older PyTorch writes it, had `image` been contiguous.
        strides = r"if \(\d+ != \w+_stride\[(\d)\]\)"
        archive = rewritten(
            archive,
            lambda text: re.sub(
                r"(?s)(?<=check_input_2\().*?(?=\n})",
                lambda body: re.sub(
                    strides,
                    lambda m: f"if ({(18, 9, 3, 1)[int(m[1])]} != a_stride[{m[1]}])",
                    body[0],
                ),
                text.replace("assert_size_stride", ""),
                count=1,
            ),
        )
    whole = inputs(*ORDINAL[:2], dims="[-1, -1]") + inputs(ORDINAL[2], dims="[-1, 2, 3, 3]")
    model = load(archive, whole + outputs(*ORDINAL[3:], dims="[-1, -1]"), PT2)
    for given, message in [
        (sample(5, 5), r"'INPUT__0' has the shape \[5, 5\], .* at most 4 on axis 0"),
        (sample(2, 17), "at most 16 on axis 1"),
        (sample(2, 1), "at least 2 on axis 1; compile it with aot_inductor.check_lowerbound off"),
        (sample(1, 5), "at least 2 on axis 0"),
        (sample(2, 9, mask_length=3), r"'INPUT__1' .* compiled for 9 on axis 1, given the other"),
        (sample(2, 5) | {"INPUT__2": sample(3, 5)["INPUT__2"]}, "'INPUT__2' .* for 2 on axis 0"),
    ]:
        with pytest.raises(ShoalError, match=message):
            model.infer(given)
    if has_assertions:
        expect(sample(2, 5), *model.infer(sample(2, 5)).values())


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("check_input_1", "other", "it does not describe each input"),
        ("assert_size_stride", "", "an example input was not contiguous"),
        (", 3L, 3L}", ", 3L, f(3L)}", r"'f\(3L\)' is not a sum of products"),
    ],
)
def test_machine_code_whose_shapes_are_unclear_does_not_load(load, archives, old, new, reason):
    archive = rewritten(archives["aoti"], lambda text: text.replace(old, new))
    with pytest.raises(ShoalError, match=f"cannot be served safely, .*: {reason}"):
        load(archive, config_of(*ORDINAL), PT2)


def test_machine_code_for_another_device_does_not_load(load, archives):
    with zipfile.ZipFile(io.BytesIO(archives["aoti"])) as old, io.BytesIO() as stream:
        with zipfile.ZipFile(stream, "w") as new:
            for name in old.namelist():
                new.writestr(name, old.read(name).replace(b'KEY": "cpu"', b'KEY": "cuda"'))
        with pytest.raises(ShoalError, match="compiled for cuda, and this instance runs on cpu"):
            load(stream.getvalue(), config_of(*ORDINAL), PT2)


def test_an_aoti_config_needs_only_its_outputs(load, archives):
    with pytest.raises(ShoalError, match="does not describe its outputs"):
        load(archives["aoti"], "", PT2)
    model = load(archives["aoti"], "max_batch_size: 4 " + outputs("sum"), PT2)
    listed = {one["name"]: one["dims"] for one in model.config["input"]}
    assert listed == {"INPUT__0": [-1], "mask": [-1], "image": [2, 3, 3]}


def test_an_exported_program_needs_no_config(load, archives, expect):
    model = load(archives["exported"], "", PT2)
    listed = {one["name"]: one["dims"] for one in model.config["input"] + model.config["output"]}
    assert listed == {"x": [-1], "mask": [-1], "image": [2, 3, 3], "sum": [-1], "OUTPUT__1": [4]}
    assert (model.config["max_batch_size"], "dynamic_batching" in model.config) == (4, True)
    given = sample(2, 3, ("x", "mask", "image"))
    expect(given, *model.infer(given).values())
    with pytest.raises(ShoalError, match=r"not exported for these shapes: .*<= 16"):
        model.infer(sample(2, 17, ("x", "mask", "image")))


@pytest.mark.parametrize(("is_shared", "max_rows"), [(True, 3), (False, 0)])
def test_batching_needs_one_first_axis_and_keeps_to_its_limit(torch, load, is_shared, max_rows):
    rows = torch.export.Dim("rows", max=3)
    shapes = [{0: rows}, {0: rows if is_shared else torch.export.Dim("other")}]
    module = eager("def forward(self, a, b): return a + 1, b + 1")
    program = export(module, (torch.ones(2, 2), torch.ones(2, 2)), dynamic_shapes=shapes)
    assert load(saved(program), "", PT2).config["max_batch_size"] == max_rows


def test_constants_scalars_and_results_that_are_not_tensors(torch, load):
    module = eager("def forward(self, times, x, nothing): return None, x * times")
    model = load(saved(export(module, (3, torch.tensor(1.0), None))), "", PT2)
    assert lists(model.infer({"x": [2]})) == {"OUTPUT__1": [6]}


def test_the_format_is_told_from_the_archive_and_not_its_name(load, archives, expect):
    for archive in archives.values():
        answer = load(archive, config_of(*ORDINAL), "model.pt").infer(sample(2, 2))
        expect(sample(2, 2), answer["OUTPUT__0"], answer["OUTPUT__1"])


def test_an_exported_program_is_compiled_when_asked(torch, load, archives, expect):
    graphs = []

    @torch._dynamo.register_backend
    def recording(graph, examples):
        graphs.append(graph)
        return graph.forward

    asked = parameter("TORCH_COMPILE_OPTIONAL_PARAMETERS", r"{\"backend\": \"recording\"}")
    answer = load(archives["exported"], config_of(*ORDINAL) + asked, PT2).infer(sample(2, 2))
    expect(sample(2, 2), answer["OUTPUT__0"], answer["OUTPUT__1"])
    assert graphs


def test_all_three_formats_behind_a_server(torch, net, archives, expect, tmp_path):
    class Flat(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net

        def forward(self, x, mask, image):
            result = self.net(x, {"mask": mask}, image=image)
            return result["sum"], result["more"][0]

    traced = torch.jit.trace(Flat(), tuple(map(torch.tensor, sample(2, 5).values())))
    models = {kind: {"1/model.pt2": archive} for kind, archive in archives.items()}
    models["script"] = {"1/model.pt": traced.save_to_buffer()}
    for name, files in models.items():
        write_model(tmp_path / name, config_of(*ORDINAL), files)

    def infer(name, given):
        listed = (tensor(n, "FP32", one.shape, one.ravel().tolist()) for n, one in given.items())
        return server.infer(name, *listed)

    with Server(tmp_path) as server:
        workers = {worker.pid for worker in server.workers()}
        for name in models:
            refused = infer(name, sample(2, 9, mask_length=3))
            assert refused.status == (500 if name == "script" else 400), refused.body
            assert "Traceback" not in refused.error
            for given in (sample(1, 4), sample(4, 16)):
                flat, rows = infer(name, given).outputs, len(given["INPUT__0"])
                expect(given, *(np.reshape(flat[output], (rows, -1)) for output in ORDINAL[3:]))
        assert {worker.pid for worker in server.workers()} == workers
        assert "not writable" not in server.log
