"""What the author of a planner can rely on."""

import concurrent.futures
import weakref

import pytest
import torch
from torch._subclasses import FakeTensorMode

from opkiln._core import custom_op, in_place, planning
from opkiln._core.planning import planned
from opkiln._core.row_kernels import operand
from opkiln.ops._activation import activate
from opkiln.ops._column_sums import column_sums
from tests.support.tensors import LAYOUTS, laid_out


def relu(plan, x):
    activate(plan, "relu", x, None, None, output := plan.new_like(x))
    return output


def relu_(plan, x):
    with in_place.writing(plan, (x,), x=x) as (written,):
        activate(plan, "relu", written, None, None, written)


def test_every_step_runs_at_every_call_and_the_planner_once(gpu):
    runs = []

    @planned
    def function(plan, x):
        runs.append(None)
        rows, width = x.shape
        padded = plan.zeros((rows + 1, width), x.dtype)
        activate(plan, "relu", x, None, None, padded.narrow(0, 1, rows))
        plan.call(torch.Tensor.mul_, padded, 2)
        return [padded, column_sums(plan, padded, x.dtype, (width,))], rows

    for rows in range(2, 8):
        x = gpu.on_gpu(torch.randint(-9, 9, (rows, 8)).float())
        (padded, sums), count = function(x)
        assert torch.equal(padded, torch.cat([0 * x[:1], 2 * x.relu()]))
        assert (sums.tolist(), count) == (padded.sum(0).tolist(), rows)
    assert len(runs) == 1


@pytest.mark.launches_nothing
def test_a_planner_cannot_compute_behind_the_plans_back(gpu):
    x = gpu.on_gpu(torch.ones(8))
    with pytest.raises(AttributeError, match="mul_"):
        planned(lambda plan, x: relu(plan, x).mul_(2))(x)
    with pytest.raises(TypeError, match="cannot keep a tensor; pass it as an argument"):
        planned(lambda plan, y: plan.call(torch.add, x, y))(x)


@pytest.mark.launches_nothing
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda f, x: f.pop("rows"), TypeError, "column_sums needs rows; its fields are input, "),
        (lambda f, x: f.update(row=1), TypeError, "column_sums has no field row;"),
        (lambda f, x: f.update(input={"address": x}), TypeError, "column_sums.input needs row_str"),
        (lambda f, x: f.update(rows=-1), ValueError, "column_sums.rows cannot hold -1"),
        (lambda f, x: f.update(rows=x.numel() << 32), ValueError, "rows cannot hold 34359738368"),
        (lambda f, x: f.update(input=operand(x)._replace(address=8)), TypeError, "is a pointer"),
    ],
    ids=["missing", "unknown", "inner", "negative", "large", "address"],
)
def test_a_wrong_field_is_an_error_before_any_launch(gpu, change, error, message):
    @planned
    def function(plan, x):
        fields = {"input": operand(x), "output": operand(relu(plan, x)), "width": 8, "rows": 1}
        change(fields, x)
        kernel = plan.kernel("column_sums", "column_sums")
        plan.launch(kernel, 1, rows_in_chunk=1, blocks_in_chunk=1, **fields)

    with pytest.raises(error, match=message):
        function(gpu.on_gpu(torch.ones(1, 8)))


def test_a_later_value_that_overflows_its_field_is_refused(gpu):
    @planned
    def total(plan, x, rows_in_chunk):
        kernel, output = plan.kernel("column_sums", "column_sums"), plan.new_like(x)
        fields = {"input": operand(x), "output": operand(output), "width": 8, "rows": 1}
        plan.launch(kernel, 1, rows_in_chunk=rows_in_chunk, blocks_in_chunk=1, **fields)
        return output

    x = gpu.on_gpu(torch.randn(1, 8))
    assert torch.equal(total(x, 5), x)
    with pytest.raises(ValueError, match="rows_in_chunk cannot hold 4294967296"):
        total(x, 2**32)


def test_a_temporary_is_freed_after_its_last_use(gpu):
    seen = []

    @planned
    def chain(plan, x):
        for _ in range(3):
            x = relu(plan, x)
            plan.call(lambda x: seen.append(weakref.ref(x)), x)
        return x, plan.call(lambda: [each() is not None for each in seen])

    x = gpu.on_gpu(torch.ones(8))
    output, are_alive = chain(x)
    assert are_alive == [False, False, True]
    references = weakref.ref(x), weakref.ref(output)
    del x, output
    assert [each() for each in references] == [None, None]


def test_the_plan_that_has_gone_unused_the_longest_is_dropped(monkeypatch):
    monkeypatch.setattr(planning, "MOST_PLANS", 3)
    runs, before = [], planning.count_plans()
    function = planned(lambda plan, x, name: runs.append(name))
    for name in "abcadab":
        function(torch.ones(1), name)
    assert "".join(runs) == "abcdb"
    assert planning.count_plans() == before + 3


def test_torchs_steps_record_no_gradients_and_an_error_leaves_the_mode_alone():
    x = torch.ones(2, requires_grad=True)
    function = planned(lambda plan, x, size: plan.call(torch.Tensor.view, x, size))
    assert function(x, 2).grad_fn is None
    with pytest.raises(RuntimeError, match="invalid for input of size 2"):
        function(x, 3)
    assert torch.is_grad_enabled()


def relu_of_a_result(function):
    @planned
    def planner(plan, x):
        return relu(plan, plan.computed(x.shape, x.dtype, function, x))

    return planner


def test_a_kernel_is_never_given_a_fake_tensor(gpu):
    function, x = relu_of_a_result(torch.clone), gpu.on_gpu(torch.ones(8))
    function(x)
    with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(RuntimeError, match="no memory"):
        function(x)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_what_torch_computes_is_given_the_layout_that_was_planned(gpu, layout, dtype):
    x = gpu.on_gpu(torch.randint(-9, 9, (4, 16)).float())
    assert torch.equal(relu_of_a_result(lambda x: laid_out(x.to(dtype), layout))(x), x.relu())
    with pytest.raises(RuntimeError, match=r"a result of \(3, 16\), and not of \(4, 16\)"):
        relu_of_a_result(lambda x: x[1:].clone())(x)


def test_a_size_cannot_hide_from_the_plan():
    in_closure = planned(lambda plan, x: plan.call(lambda y: y[: x.size(0)], x))
    with pytest.raises(RuntimeError, match="has outlived its planner"):
        in_closure(torch.ones(3))
    in_slice = planned(lambda plan, x: plan.call(torch.Tensor.__getitem__, x, slice(x.size(0))))
    with pytest.raises(TypeError, match="cannot see into a slice"):
        in_slice(torch.ones(3))


def test_threads_may_drop_a_plan_that_another_is_running(gpu, monkeypatch):
    monkeypatch.setattr(planning, "MOST_PLANS", 1)
    function = planned(lambda plan, x, name: relu(plan, relu(plan, x)))

    def work(name):
        x = gpu.on_gpu(torch.randn(8))
        return all(torch.equal(function(x, name), x.relu()) for _ in range(20))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, "abcd"))


@pytest.fixture
def define(monkeypatch):
    """An op is defined for one test, so that no other finds it among opkiln's."""
    with torch.library._scoped_library("opkiln", "FRAGMENT") as library:
        monkeypatch.setattr(custom_op, "_LIBRARY", library)
        yield custom_op.define


@pytest.fixture
def op_in_place(define):
    return define("test_relu_(Tensor(a!) x) -> ()", relu_, lambda x: None)


def test_an_op_may_save_a_view_and_differentiate_with_torch(gpu, define):
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0].t())
        ctx.factor = inputs[1]

    def backward(ctx, grad):
        return grad * (ctx.saved_tensors[0].t() > 0) * ctx.factor, None

    schema = "test_relu(Tensor x, float factor) -> Tensor"
    op = define(schema, lambda plan, x, _: relu(plan, x), torch.relu, backward, setup_context)
    for factor in (2.0, 3.0):
        x = gpu.on_gpu(torch.randn(4, 8)).requires_grad_()
        op(x, factor).sum().backward()
        assert torch.equal(x.grad, (x > 0) * factor)


def test_an_op_may_write_to_its_argument(gpu, op_in_place):
    def doubled(x):
        op_in_place(x)
        return 2 * x

    compiled = torch.compile(doubled, fullgraph=True, backend="aot_eager")
    for function in (doubled, doubled, compiled):
        for view in (torch.Tensor.detach, torch.t):
            x = view(gpu.on_gpu(torch.randn(4, 8)))
            expected, version = x.relu(), x._version
            assert torch.equal(function(x), 2 * expected)
            assert torch.equal(x, expected)
            assert x._version > version
    torch.library.opcheck(torch.ops.opkiln.test_relu_.default, (x,))
    with torch.inference_mode():
        x = gpu.on_gpu(-torch.ones(8))
    op_in_place(x)
    assert not x.any()


def test_autograd_notices_a_write(gpu, op_in_place):
    leaf, x = gpu.on_gpu(torch.ones(8)).requires_grad_(), gpu.on_gpu(torch.randn(8))
    product = leaf * x
    op_in_place(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()
    with pytest.raises(RuntimeError, match="works in place and has no derivative"):
        op_in_place(leaf)
