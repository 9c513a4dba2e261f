"""Sizes that derive from each other, on a few lines in the form that AOTInductor writes."""

import pytest

from shoal.errors import ShoalError
from shoal.workers.backends.pytorch.aoti_shapes import check_shapes, read_inputs

CHECK = """static void check_input_{0}(
) {{
    ConstantHandle arg{0} = ConstantHandle(input_handles[{0}]);
    int32_t arg{0}_expected_dtype = aoti_torch_dtype_float32();
    if (1 != arg{0}_stride[0]) {{
    }}
}}
"""
HEAD = f"AOTInductorModelBase(2,\n{CHECK.format(0)}{CHECK.format(1)}AOTInductorModel::run_impl\n"
FIRST = 'assert_size_stride(arg0, {1L + 2L*s1, }, {1L, }, "input");\n'


def inputs_with(second):
    return read_inputs(f'{HEAD}{FIRST}assert_size_stride(arg1, {{{second}}}, {{1L, }}, "input");')


def test_a_symbol_is_found_from_the_first_size_that_has_it():
    assert check_shapes(inputs_with("(-1L) + 3L*s1"), [(5,), (5,)], "ab", False) == {"s1": 2}


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(4,), (2,)], "'a' .* compiled for 3 on axis 0"),
        ([(1,), (2,)], "'a' .* compiled for at least 3 on axis 0"),
        ([(5,), (4,)], "'b' .* compiled for 5 on axis 0"),
        ([(5,), (5, 1)], "'b' .* compiled for 1 axes"),
    ],
)
def test_any_other_size_is_refused(shapes, message):
    with pytest.raises(ShoalError, match=message):
        check_shapes(inputs_with("(-1L) + 3L*s1"), shapes, "ab", False)


def test_a_size_that_cannot_be_checked_is_never_trusted():
    with pytest.raises(ValueError, match="not a multiple of one other"):
        inputs_with("s1*s2")
    with pytest.raises(ValueError, match="axis 0 of input 1 is derived from another size"):
        read_inputs(f"{HEAD}{FIRST}int64_t s1 = arg1_size[0] / 2;")
    with pytest.raises(ValueError, match="nothing says what axis 0 of input 0 equals"):
        read_inputs(HEAD)
