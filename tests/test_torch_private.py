"""Each private torch API that safeops uses still does what it is used for."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from safeops._core import backends, torch_private
from safeops_kernels import _torch_private as of_kernels
from tests.support import allocations, run_python

can_compile = pytest.mark.skipif(not backends.HAS_CUSTOM_OPS, reason="needs torch 2.4")


def traced_operations(function, *inputs):
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    for x in inputs:
        compiled(x)
    return [[node.target for node in graph.graph.nodes if node.op == "call_method"] for graph in graphs]


@can_compile
@pytest.mark.parametrize(
    ("decorator", "expected"), [(torch_private.never_compiled, []), (torch_private.compile_only_callees, [["cos"]])]
)
def test_what_the_compiler_leaves_out(decorator, expected):
    def inner(x):
        return x.cos()

    def outer(x):
        return inner(x.sin())

    decorated = decorator(outer)
    assert traced_operations(decorated if expected else lambda x: decorated(x), torch.ones(2)) == expected


@can_compile
def test_a_size_left_open_compiles_once():
    inputs = [torch.ones(size) for size in (3, 4, 5)]
    for x in inputs:
        torch_private.leave_size_open(x)
    assert traced_operations(lambda x: x.sin(), *inputs) == [["sin"]]


@can_compile
def test_compiled_modules_are_recognised():
    plain, in_place = nn.ReLU(), nn.ReLU()
    in_place.compile(backend="eager")
    modules = plain, in_place, torch.compile(plain, backend="eager")
    assert list(map(torch_private.is_compiled, modules)) == [False, True, True]


def test_transforms_are_noticed():
    seen = [(torch_private.is_transformed(), of_kernels.has_storage(torch.ones(1)))]
    torch.vmap(lambda x: seen.append((torch_private.is_transformed(), of_kernels.has_storage(x))) or x)(torch.ones(1))
    assert seen == [(False, True), (True, False)]
    with forward_ad.dual_level():
        assert torch_private.is_transformed()


def test_dispatch_modes_are_noticed():
    with allocations():
        assert of_kernels.has_dispatch_mode()
    assert not of_kernels.has_dispatch_mode()


def test_whatever_intercepts_operators_is_noticed():
    seen = []

    def function(x):
        seen.append(of_kernels.is_intercepted())
        return 2 * x

    function(torch.ones(1))
    with allocations():
        function(torch.ones(1))
    torch.vmap(function)(torch.ones(1))
    torch.jit.trace(function, torch.ones(1), check_trace=False)
    assert seen == [False, True, True, True]


@can_compile
def test_an_operator_can_use_autograd():
    @torch.library.custom_op("safeops_test::slope", mutates_args=())
    def slope(x: torch.Tensor) -> torch.Tensor:
        with torch_private.autograd_inside_operator():
            leaf = x.detach().requires_grad_()
            return torch.autograd.grad(leaf.square().sum(), leaf)[0]

    assert slope(torch.tensor([3.0])) == 6


def test_a_new_tensor_is_reshaped_without_a_copy_or_a_view():
    x = torch.ones(6, requires_grad=True) * 2
    reshaped = torch_private.reshape_new(x, (2, -1))
    assert (reshaped.shape, reshaped.data_ptr(), reshaped._base) == ((2, 3), x.data_ptr(), None)


@pytest.mark.skipif(not torch_private.has_onednn_linear(), reason="this torch has no oneDNN")
def test_onednns_linear():
    x, weight, bias = torch.randn(2, 8), torch.randn(4, 8), torch.randn(4)
    torch.testing.assert_close(torch_private.onednn_linear(x, weight, bias), x @ weight.T + bias)
    packed = torch_private.onednn_pack(weight)
    torch.testing.assert_close(torch_private.onednn_linear(x, packed, bias), x @ weight.T + bias)


def test_a_twin_has_other_children_and_the_same_hooks():
    module, calls = nn.Sequential(nn.ReLU()), []
    module.register_forward_hook(lambda *_: calls.append(1))
    twin = torch_private.with_children(module, {"0": nn.Identity()})
    assert (twin(-torch.ones(())), module(-torch.ones(())), calls) == (-1, 0, [1, 1])


def test_every_kind_of_hook_is_found_and_plain_ones_are_removed():
    module, hooks = nn.Sequential(nn.ReLU()), [lambda *args: None for _ in range(4)]
    kinds = ("forward_pre", "forward", "full_backward_pre", "full_backward")
    for kind, hook in zip(kinds, hooks, strict=True):
        getattr(module, f"register_{kind}_hook")(hook)
        with getattr(nn.modules.module, f"register_module_{kind}_hook")(hook):
            assert sum(torch_private.hooks(None), ()) == (hook,)
    assert torch_private.hooks(module) == ((hooks[0],), tuple(hooks[1:]))
    with module.register_forward_hook(hooks[2], with_kwargs=True):
        assert torch_private.hooks_with_arguments(module) == (hooks[0], hooks[2])
    torch_private.remove_hooks(module, *hooks[:2])
    assert torch_private.forward_pre_hooks(module) == torch_private.forward_hooks(module) == ()
    assert torch_private.children(module) == {"0": torch_private.child(module, "0")} == {"0": module[0]}


def test_a_watch_notices_an_edit_through_a_view():
    x = torch.ones(2)
    watch = torch_private.TensorWatch(x)
    assert watch.is_unchanged(x)
    assert not watch.is_unchanged(x.clone())
    x[:1].zero_()
    assert not watch.is_unchanged(x)


@pytest.mark.slow
@pytest.mark.cpu_only
def test_inductor_can_be_left_out():
    program = (
        "import torch; from safeops._core.torch_private import ask_before_inductor;"
        "ask_before_inductor(lambda: print('asked')); model = torch.compile(torch.nn.Linear(1, 1), fullgraph=True);"
        "print(model(torch.ones(1)).grad_fn.name().startswith('Compiled'), *model.state_dict())"
    )
    assert run_python("-c", program).split() == ["asked", "False", "_orig_mod.weight", "_orig_mod.bias"]


@can_compile
def test_the_outermost_graph_is_told_from_a_higher_order_operators():
    def number(x):
        return x + torch_private.is_tracing() + 2 * torch_private.traces_outermost_graph()

    def both(x):
        return number(x), torch.cond(x.sum() == 0, number, number, (x,))

    torch.compiler.reset()
    assert torch.compile(both, backend="eager", fullgraph=True)(torch.zeros(1)) == (3, 1)
    assert not torch_private.is_tracing()


def test_only_torchs_own_backward_formulas_are_named():
    seen, x = [], torch.ones(1, requires_grad=True)

    class Custom(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: seen.append(torch_private.builtin_backward()) or grad)

    out = Custom.apply(x).sin()
    out.grad_fn.register_hook(lambda *_: seen.append(torch_private.builtin_backward()))
    out.backward()
    assert (*seen, torch_private.builtin_backward()) == ("SinBackward0", "", "")


def test_torch_function_can_be_left_out():
    with torch.device("meta"), torch_private.without_torch_function():
        assert torch.ones(1).is_cpu


@pytest.mark.parametrize(
    ("name", "count", "written"), [("tril_", 1, ["self"]), ("fliplr", 1, []), ("unheard_of", 0, [])]
)
def test_an_overload_is_met_before_its_kernel_until_it_is_unregistered(name, count, written):
    def kernel(keys, *args, **kwargs):
        seen.append(overload.parameters[0])
        return overload.proceed(keys, args, kwargs)()

    overloads, x = torch_private.Overload.all_of(name), torch.arange(4.0).view(2, 2)
    assert len(overloads) == count
    for overload in overloads:
        expected, seen, library = getattr(x.clone(), name)(), [], torch.library.Library("aten", "IMPL")
        overload.register(library, kernel)
        assert torch.equal(getattr(x.clone(), name)(), expected)
        torch_private.unregister(library)
        del library
        getattr(x, name)()
        assert (seen, overload.written) == (["self"], written)


def test_a_backward_to_all_leaves_is_told_from_one_to_some():
    x, found = torch.ones(1, requires_grad=True), []
    y = 2 * x
    y.register_hook(lambda _: found.append(torch_private.is_whole_backward()))
    (2 * y).backward(retain_graph=True), (2 * y).backward(inputs=[x], retain_graph=True), torch.autograd.grad(2 * y, x)
    assert found == [True, False, False]


def test_a_lazy_copy_outlives_an_edit():
    x = torch.ones(3, requires_grad=True)
    y = 2 * x
    total = torch_private.lazy_copy(y).square().sum()
    y.zero_()
    assert torch.autograd.grad(total, x)[0].tolist() == [8] * 3


def test_plain_sdpa_is_sdpa():
    q, mask = torch.randn(1, 2, 3, 4), torch.ones(3, 3, dtype=torch.bool).triu()
    for arguments, options in (((mask, 0.0), {"scale": 0.3}), ((None, 0.0), {"is_causal": True})):
        functions = torch_private.plain_sdpa, nn.functional.scaled_dot_product_attention
        torch.testing.assert_close(*(function(q, q, q, *arguments, **options) for function in functions))
