"""Every private name of PyTorch's eager side.

Each is looked up when it is called, so a release that drops one breaks a feature, not the import.
"""

import functools
import importlib
import sys
import traceback
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from octavo import _core
from octavo._bridge.watchers import call_before

# Operators to compare with. One that a release lacks is None, which matches no call.
TO_COPY: Any = getattr(torch.ops.aten, "_to_copy", None)
PIN_MEMORY = getattr(torch.ops.aten, "_pin_memory", None)
UNSAFE_VIEW: Any = getattr(torch.ops.aten, "_unsafe_view", None)
LOG_SOFTMAX: Any = getattr(torch.ops.aten, "_log_softmax", None)
CAN_SHALLOW_COPY = getattr(torch.ops.aten, "_has_compatible_shallow_copy_type", None)

_SIGNS_OF_HOOKS = (
    "forward",
    "_forward_pre_hooks",
    "_forward_hooks",
    "_backward_pre_hooks",
    "_backward_hooks",
)


def is_plain_eager() -> bool:
    """Whether no compiler, tracer, dispatch mode or torch.func transform has to see a call."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


def is_under_function_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def records_derivatives() -> bool:
    """In either mode of autograd."""
    return torch.is_grad_enabled() or torch.autograd.forward_ad._current_level >= 0


def backward_pass_id() -> int:
    """-1 outside a backward pass."""
    return torch._C._current_graph_task_id()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_in_autograd_function() -> bool:
    """`Function.forward` turns forward-mode gradients off, which `no_grad` doesn't."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def newest_node_number() -> int:
    """Autograd numbers its nodes in the order in which it makes them."""
    return torch._C._autograd._get_sequence_nr() - 1


def running_node_number() -> int:
    return torch._C._current_autograd_node()._sequence_nr()


def is_graph_retained() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def saved_tensors_hooks() -> Any:
    """The innermost pair, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def wants_all_gradients() -> bool:
    """Whether the running backward pass was given no `inputs`."""
    return bool(torch.autograd._is_checkpoint_valid())


def is_leaf_node(node: Any) -> bool:
    return type(node) is torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def will_execute(node: Any) -> bool:
    """Raises RuntimeError for a leaf that `torch.autograd.grad` wants."""
    return torch._C._will_engine_execute_node(node)


def without_dispatch_modes() -> Any:
    return torch.utils._python_dispatch._disable_current_modes()


def tree_leaves(tree: object) -> list[Any]:
    return torch.utils._pytree.tree_leaves(tree)


def tree_map_only(kind: type, change: Callable[[Any], Any], tree: object) -> Any:
    return torch.utils._pytree.tree_map_only(kind, change, tree)


def make_wrapper_subclass(kind: Any, *layout: Any, **options: Any) -> Any:
    return kind._make_wrapper_subclass(kind, *layout, **options)


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def local_tensor(dtensor: Any) -> Any:
    """The object that it holds, where `to_local` gives a view."""
    return dtensor._local_tensor


def shard_offsets(dtensor: Any) -> tuple[int, ...]:
    """Where this rank's part starts along each dimension."""
    layouts: Any = sys.modules["torch.distributed.tensor._utils"]
    layout = dtensor.shape, dtensor.device_mesh, dtensor.placements
    return tuple(layouts.compute_local_shape_and_global_offset(*layout)[1])


def is_flattened_by_fsdp1(parameter: torch.Tensor) -> bool:
    return "_fsdp_flattened" in vars(parameter)


def rebind_gradient_hooks(tensor: torch.Tensor) -> None:
    """`swap_tensors` leaves them on the Python object. Setting them ties them to its new data."""
    for hooks in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        setattr(tensor, hooks, getattr(tensor, hooks))


def forward_hook_tables(module: torch.nn.Module) -> tuple[dict[int, Any], ...]:
    return module._forward_pre_hooks, module._forward_hooks


def state_dict_hooks(module: torch.nn.Module) -> Collection[Any]:
    return module._state_dict_hooks.values()


def load_state_dict_pre_hook_table(module: torch.nn.Module) -> dict[int, Any]:
    return module._load_state_dict_pre_hooks


def is_convolution(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.modules.conv._ConvNd)


def uncompiled(model: Any) -> Any:
    """The module inside the wrapper that `torch.compile` returns, or else `model`."""
    return getattr(model, "_orig_mod", model)


def assert_at_run_time(condition: bool) -> None:
    """For a condition on data, on which a compiler can't branch."""
    torch._check(condition)


def run_while_tracing(function: Any) -> Any:
    """As `torch.compiler.assume_constant_result`, which would import Dynamo."""
    function._dynamo_marked_constant = True
    return function


def mark_effectful(operator: str) -> None:
    """This one is called at import, so it does nothing if PyTorch lacks the means."""
    with suppress(AttributeError):
        torch.library._register_effectful_op(operator, torch._library.effects.EffectType.ORDERED)


def live_flop_registries() -> list[dict[Any, Any]]:
    """A FlopCounterMode copies the global registry when it is made. Called at import too."""
    modes = []
    with suppress(AttributeError):
        modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    counters = (getattr(mode, "counter", None) for mode in modes)
    return [counter.flop_registry for counter in counters if hasattr(counter, "flop_registry")]  # type: ignore[union-attr]


def mark_compute_intensive(operators: Collection[Any]) -> bool:
    """Has the partitioner weigh `operators` by their FLOPs. Returns whether it is imported yet.

    Under a memory budget it takes every unknown operator as free to recompute. PyTorch's own switch
    would apply to every other library's operators too. `operators` may still grow afterwards.
    """
    partitioners: Any = sys.modules.get("torch._functorch.partitioners")
    is_included = getattr(partitioners, "is_non_builtin_to_include", None)
    if is_included is None or is_included.__module__ == __name__:
        return is_included is not None

    def with_products(node: Any) -> bool:
        is_product = getattr(node.target, "overloadpacket", None) in operators
        # A checkpoint's policy has decided already, and PyTorch would try to save the whole tuple.
        is_decided = node.meta.get("recompute") == partitioners.CheckpointPolicy.MUST_SAVE
        return (is_product and not is_decided) or is_included(node)

    partitioners.is_non_builtin_to_include = with_products
    return True


# Deferred tensors.


def become(tensor: Tensor, value: Tensor) -> None:
    """Gives a wrapper the memory and the history of `value`, which becomes the wrapper."""
    torch._C._swap_tensor_impl(tensor, value)
    tensor.__class__, value.__class__ = Tensor, type(tensor)


def allow_writes(view: Tensor) -> None:
    """Autograd refuses them for the parts of a split, though not for the same slices."""
    autograd: Any = torch._C._autograd
    autograd._set_creation_meta(view, autograd.CreationMeta.DEFAULT)


def innermost_function_mode() -> object:
    count = torch._C._len_torch_function_stack()
    return torch._C._get_function_stack_at(count - 1) if count else None


def call_past_innermost_mode(function: Any, arguments: Any, options: dict[str, Any]) -> Any:
    mode = torch._C._pop_torch_function_stack()
    try:
        return function(*arguments, **options)
    finally:
        torch._C._push_on_torch_function_stack(mode)


def function_mode_controls() -> tuple[Any, Any, Any]:
    """What gives the count of modes, the one at an index, and `without_function_modes`."""
    core = torch._C
    return core._len_torch_function_stack, core._get_function_stack_at, core.DisableTorchFunction


def without_function_modes() -> Any:
    return torch._C.DisableTorchFunction()


@contextmanager
def without_modes() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), without_dispatch_modes():
        yield


def only_operators(names: Collection[str]) -> Any:
    """A context in which any other operator of ATen raises, as does any under `no_grad`."""

    class Mode(torch.utils._python_dispatch.TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            """Or the first use would import it."""
            return False

        def __torch_dispatch__(
            self, operator: Any, _: Any, arguments: Any = (), options: Any = None
        ) -> Any:
            if operator.overloadpacket.__name__ not in names or not torch.is_grad_enabled():
                raise NotImplementedError(operator)
            return operator(*arguments, **(options or {}))

    return Mode()  # type: ignore[no-untyped-call]


def has_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def regime_getters() -> tuple[Any, Any, Any, Any]:
    """Of the hooks on saved tensors, a GPU's stream, Dynamo's callback, and torch.func's state."""
    return (
        torch._C._autograd._top_saved_tensors_default_hooks,
        getattr(torch._C, "_cuda_getCurrentRawStream", None),
        torch._C._dynamo.eval_frame.get_eval_frame_callback,
        torch._C._are_functorch_transforms_active,
    )


def is_transformed() -> bool:
    """Whether a tracer or a transform tells tensors apart by their identity."""
    if torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None:
        return True
    is_traced = torch._C._is_tracing() or (
        has_dispatch_mode()
        and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    )
    return (
        is_traced or is_under_function_transform() or torch.autograd.forward_ad._current_level >= 0
    )


def is_mutating_operator(function: Any) -> bool:
    if isinstance(function, torch._ops.OpOverloadPacket):
        return any(schema.is_mutable for schema in function._schemas.values())
    return isinstance(function, torch._ops.OpOverload) and function._schema.is_mutable


def shares_memory(first: Tensor, second: Tensor) -> bool:
    return first is second or torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]


@contextmanager
def outer_saved_tensors_hooks(hooks: Any) -> Iterator[None]:
    """Lifts those that were pushed after `hooks`."""
    lifted = []
    while (top := saved_tensors_hooks()) is not None and top != hooks:
        lifted.append(top)
        torch._C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for top in reversed(lifted):
            torch._C._autograd._push_saved_tensors_default_hooks(*top)


@functools.lru_cache(256)
def _saves_its_result(node_type: Any) -> bool:
    return any(hasattr(node_type, f"_raw_saved_{name}") for name in ("output", "result"))


def is_saved_by_its_producer(x: Tensor) -> bool:
    """As attention's output is. `x` may be a view of all of it."""
    base = x if x._base is None else x._base
    node_type: Any = type(base.grad_fn)
    return _saves_its_result(node_type) and base.numel() == x.numel()


def save_copy_instead(nodes: Collection[Any], x: Tensor) -> None:
    """Lets `x` be changed in place, though these nodes of custom functions have saved it."""
    saved = (zip(each._raw_saved_tensors, each.saved_tensors, strict=True) for each in nodes)
    places = [raw for pairs in saved for raw, tensor in pairs if tensor is x]
    copy = x.detach().clone() if places else None
    for raw in places:
        raw.register_hooks(lambda _: None, lambda _: copy)


def write_detector(x: Tensor) -> Callable[[], bool]:
    """Tells later whether `x` was changed in place, and doesn't keep its memory until then."""
    witness, version = x.detach(), x._version
    witness.data = x.new_empty(0)
    return lambda: witness._version != version


def is_fsdp_hook(hook: object) -> bool:
    """FSDP gathers and frees parameters in its hooks, and reads neither values nor gradients."""
    home = getattr(getattr(hook, "func", hook), "__module__", None)
    return str(home).startswith("torch.distributed.fsdp.")


def gradient_hooks(tensor: Tensor) -> Collection[Any]:
    return (tensor._backward_hooks or {}).values()


@functools.cache
def watch_backward_passes(watcher: Callable[[tuple[Any, ...]], None]) -> None:
    """Has `watcher` see the `inputs` of each call of `grad` and `backward`."""
    call_before(torch.autograd, "_engine_run_backward", lambda *call, **_: watcher(call[4]))


@functools.cache
def watch_custom_functions(watcher: Callable[[tuple[Any, ...]], None]) -> bool:
    """Has `watcher` see the arguments of each `autograd.Function.apply`. Returns whether it does.

    PyTorch has no hook there, but `apply` first hands its arguments to this helper.
    """
    helpers: Any = torch._functorch.utils
    unwrap, seen = getattr(helpers, "unwrap_dead_wrappers", None), []

    class Trial(torch.autograd.Function):
        @staticmethod
        def forward(*_: object) -> None: ...

    helpers.unwrap_dead_wrappers = lambda arguments: seen.append(arguments) or arguments  # type: ignore[func-returns-value]
    Trial.apply()  # type: ignore[no-untyped-call]
    helpers.unwrap_dead_wrappers = unwrap
    if seen:
        call_before(helpers, "unwrap_dead_wrappers", watcher)
    return bool(seen)


def watch_start_of_custom_functions(watcher: Callable[[], None]) -> bool:
    """For newer releases, where `apply` is in C++ and shows nobody its arguments.

    It looks up the class's `setup_context` before it reads them, and `watcher` is called then.
    Returns whether that is so.
    """
    metaclass: Any = type(torch.autograd.Function)
    look_up = metaclass.__getattribute__

    class Trial(torch.autograd.Function):
        @staticmethod
        def forward(_: object, x: Tensor) -> Tensor:
            return x.clone()

    def watched(kind: type, name: str) -> Any:
        if name == "setup_context":
            before()
        return look_up(kind, name)

    with without_modes(), torch.inference_mode(False), torch.enable_grad():
        x = torch.empty(0, dtype=torch.float32, device="cpu")
        before: Callable[[], object] = x.requires_grad_
        metaclass.__getattribute__ = watched
        is_in_time: bool = Trial.apply(x).requires_grad  # type: ignore[no-untyped-call]
    before = watcher
    return is_in_time


def watch_checkpoint_inputs(watcher: Callable[[tuple[Any, ...]], None]) -> None:
    """Has `watcher` see what a checkpoint saves. Older releases save it by a custom function."""
    frame = importlib.import_module("torch.utils.checkpoint")._CheckpointFrame
    if hasattr(frame, "save_inputs"):
        call_before(frame, "save_inputs", lambda _, *inputs: watcher(inputs))


@functools.cache
def watch_script_functions(watcher: Callable[[tuple[Any, ...]], None]) -> None:
    """Has `watcher` see the arguments of each function of TorchScript, which no mode does."""
    call_before(
        torch._C.ScriptFunction,
        "__call__",
        lambda _, /, *arguments, **options: watcher((*arguments, *options.values())),
    )


def watch_compiled_calls(watcher: Callable[[object], None]) -> None:
    """Has `watcher` see Dynamo's callback as it is set: not None before a compiled function."""
    if hasattr(frames := sys.modules.get("torch._dynamo.eval_frame"), "_maybe_set_eval_frame"):
        call_before(frames, "_maybe_set_eval_frame", watcher)


@functools.cache
def _data_watchers() -> tuple[list[Callable[[Tensor], None]], torch.library.Library]:
    """With the library, whose kernel lasts only as long as it does.

    The setter of `.data` passes by a subclass's handlers, but asks this operator whether the two
    tensors fit. Only subclasses and dispatch modes have the key, so no other tensor is slowed.
    """
    operator, key = torch.ops.aten._has_compatible_shallow_copy_type.default, "PythonTLSSnapshot"
    plain, library = torch.library.get_kernel(operator, key), torch.library.Library("aten", "IMPL")
    watchers: list[Callable[[Tensor], None]] = []

    def watched(keys: Any, target: Tensor, source: Tensor) -> Any:
        for watcher in watchers:
            watcher(source)
        return plain.call_boxed(keys, target, source)

    library.impl(operator, watched, key, with_keyset=True)
    return watchers, library


def watch_data_assignments(watcher: Callable[[Tensor], None]) -> None:
    """Has `watcher` see a wrapper subclass before `other.data = wrapper` takes its memory."""
    _data_watchers()[0].append(watcher)


def with_side_effects(function: Callable[[], object]) -> None:
    torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function)


@run_while_tracing
def traced_graph_id() -> int:
    """The body of a checkpoint is a graph of its own. It is 0 unless Dynamo is tracing."""
    with suppress(AttributeError):
        translator = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator
        return id(translator.current_tx().output.current_tracer)
    return 0


# Deferred logits.


def version_of(tensor: Tensor) -> int:
    return -1 if tensor.is_inference() else tensor._version


def assert_on_device(condition: Tensor, message: str) -> None:
    """On a GPU it doesn't wait, and fails as an index out of range does."""
    torch._assert_async(condition, message)


def is_autograd_metadata(function: Any) -> bool:
    """Whether it is a private getter that needs no values."""
    name = getattr(getattr(function, "__self__", function), "__name__", None)
    return name in ("_version", "_base", "_is_view", "_backward_hooks", "_is_zerotensor")


def refuse_data_pointer(wrapper: Tensor) -> None:
    """Has C++ raise where it would get a null pointer."""
    torch._C._set_throw_on_mutable_data_ptr(wrapper)


def set_memory(wrapper: Tensor, value: Tensor) -> None:
    """Gives a wrapper the memory and the layout of `value`. Its history and its version stay."""
    with without_dispatch():
        wrapper.data = value


def without_dispatch() -> Any:
    """Operators then take a subclass's memory as it is."""
    return torch._C._DisableTorchDispatch()


def log_softmax_gradient(axis: Any, gradient: Tensor, result: Tensor) -> Tensor:
    return torch._log_softmax_backward_data(gradient, result, axis, result.dtype)


def without_fake_tensors() -> Any:
    return torch._subclasses.fake_tensor.unset_fake_temporarily()


def without_subclass_functions() -> Any:
    return torch._C.DisableTorchFunctionSubclass()


def is_call_of_ddp_sink(arguments: tuple[Any, ...]) -> bool:
    """The custom function through which DDP passes a model's outputs gets the DDP module first."""
    owner = arguments[0]() if arguments and type(arguments[0]) is weakref.ref else None
    return isinstance(owner, torch.nn.parallel.DistributedDataParallel)


def is_in_ddp_sink() -> bool:
    forward = torch.nn.parallel.distributed._DDPSink.forward.__code__
    return any(frame.f_code is forward for frame, _ in traceback.walk_stack(None))


def _traced_output() -> Any:
    return sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx().output


def traced_graph() -> Any:
    return _traced_output().current_tracer.graph


def wrap_compiler(wrapper: Callable[..., Any]) -> None:
    """Has `wrapper(compiler, graph, examples)` compile the frame that Dynamo is tracing."""
    output = _traced_output()
    if getattr(output.compiler_fn, "func", None) is not wrapper:
        compiler = output.compiler_fn
        output.compiler_fn = functools.partial(wrapper, compiler)
        output.compiler_fn.__name__ = getattr(compiler, "__name__", "compiler")


def trace_as_tensor(kind: type, on_input: Callable[[], None]) -> None:
    """Has Dynamo take an input of this subclass for an ordinary tensor, and guard on its type."""
    variables: Any = importlib.import_module("torch._dynamo.variables")

    def wrap(builder: Any, tensor: Tensor) -> Any:
        on_input()
        with without_subclass_functions():
            variable = builder.wrap_tensor(tensor)
        variable.__class__, variable.class_type = variables.TensorVariable, Tensor
        return variable

    for traces_numpy in (False, True):
        variables.builder.VariableBuilder._type_dispatch_impl(traces_numpy)[kind] = wrap


def fake_tensors() -> Any:
    return torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)


def hooks_of(module: torch.nn.Module) -> Collection[Any]:
    """All that run around its forward, with None for any global ones."""
    is_global = torch.nn.modules.module._has_any_global_hook()
    forward = module._forward_pre_hooks, module._forward_hooks
    backward = module._backward_pre_hooks, module._backward_hooks
    if not (is_global or forward[0] or forward[1] or backward[0] or backward[1]):
        return ()
    return [None] * bool(is_global) + [
        hook for each in forward + backward for hook in each.values()
    ]


def may_have_hooked_parts(module: torch.nn.Module) -> bool:
    """A quick look for hooks, or a forward of its own, on any module below it."""
    is_global = torch.nn.modules.module._has_any_global_hook()
    return bool(is_global) or _core.any_part_has(module, "_modules", _SIGNS_OF_HOOKS)


def children_of(module: torch.nn.Module) -> Any:
    """Several times as quick as `children()`. Some may be None."""
    return module._modules.values()


def attribute_tables(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """A module of TorchScript keeps its buffers in C++, and can't gain or lose one."""
    return tuple(each for each in (vars(module), module._buffers) if isinstance(each, dict))


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


def replace_parameters(module: torch.nn.Module, values: dict[str, Tensor]) -> None:
    """In a shallow copy, which shares the dictionary with its original."""
    module._parameters = module._parameters | values  # type: ignore[assignment]
