"""Streams, threads, other GPUs and CUDA graphs change no bit."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import octavo
from checks import assert_same_bits
from passes import Inputs, assert_same_results, run
from samples import RECIPES, each, mlp

# Products of several waves, whose blocks draw their tiles from a counter.
LARGE = 4200, 1100, 2056


def every_operation(inputs):
    a, b = octavo.quantize(inputs.x, (1, 128)), octavo.quantize(inputs.weight.mT, "column")
    results = {"matmul": octavo.matmul(a, b, inputs.bias), "dequantize": b.dequantize()}
    for recipe in RECIPES:
        passes = run(inputs, recipe)._asdict()
        results |= {f"{recipe} {name}": result for name, result in passes.items()}
    return results


def keep_the_stream_busy():
    """For about 30 ms, by which time the host has enqueued all that follows."""
    torch.cuda._sleep(50_000_000)


def overwrite(tensors, sources):
    for tensor, source in zip(tensors, sources, strict=True):
        tensor.copy_(source)


@pytest.mark.gpu
def test_input_written_late_on_a_side_stream():
    inputs, late = (Inputs.normal(*LARGE, device="cuda") for _ in range(2))
    expected = every_operation(inputs)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # Allocating may wait for the GPU, so the stream gets its memory beforehand.
        every_operation(late)
        keep_the_stream_busy()
        overwrite(late, inputs)
        results = every_operation(late)
    torch.cuda.synchronize()
    assert_same_results(results, expected)


@pytest.mark.gpu
def test_two_streams_at_once():
    cases = [Inputs.normal(*LARGE, device="cuda") for _ in range(2)]
    expected = [every_operation(inputs) for inputs in cases]
    streams = [torch.cuda.Stream() for _ in cases]
    for _ in range(3):
        # Both streams wait for this, and so start together.
        keep_the_stream_busy()
        start = torch.cuda.current_stream().record_event()
        results = []
        for stream, inputs in zip(streams, cases, strict=True):
            stream.wait_event(start)
            with torch.cuda.stream(stream):
                results.append(every_operation(inputs))
        torch.cuda.synchronize()
        for actual, alone in zip(results, expected, strict=True):
            assert_same_results(actual, alone)


def test_two_threads_at_once(device):
    on_gpu = device == "cuda"
    cases = [
        Inputs.normal(*(LARGE if on_gpu else (300, 200, 260)), device=device) for _ in range(2)
    ]
    expected = [every_operation(inputs) for inputs in cases]
    torch.get_device_module(device).synchronize()
    both_ready = threading.Barrier(2, timeout=60)

    def repeat(inputs, alone):
        with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else contextlib.nullcontext():
            both_ready.wait()
            for _ in range(5):
                assert_same_results(every_operation(inputs), alone)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(repeat, cases, expected))


@pytest.mark.gpu
def test_tensors_on_another_gpu_than_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    inputs = Inputs.normal(300, 200, 260)
    with torch.cuda.device(0):
        expected = every_operation(inputs.to("cuda:0"))
        results = every_operation(inputs.to("cuda:1"))
        assert torch.cuda.current_device() == 0
    assert {result.device.index for result in results.values()} == {1}
    assert_same_results(results, expected)


def captured(function):
    """A graph of `function`, and the tensors that each replay fills. It runs once beforehand."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    with torch.cuda.graph(graph, stream=stream):
        outputs = function()
    return graph, outputs


@pytest.mark.gpu
@each("sizes", [(17, 40, 24), LARGE])
def test_a_graph_replayed_with_new_data_and_weights(sizes):
    static = Inputs.normal(*sizes, device="cuda")
    graph, results = captured(lambda: every_operation(static))
    for size in (1, 100, 0.01):
        inputs = Inputs(*(size * tensor for tensor in Inputs.normal(*sizes, device="cuda")))
        overwrite(static, inputs)
        graph.replay()
        assert_same_results(results, every_operation(inputs))


@pytest.mark.gpu
@each("recipe", RECIPES)
def test_a_captured_training_step(recipe):
    graphed, eager = (octavo.convert(mlp("cuda"), recipe, force=True) for _ in range(2))
    x = torch.randn(33, 24, device="cuda")

    def step(model):
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = model(x).float().square().mean()
        parameters = list(model.parameters())
        for parameter, gradient in zip(
            parameters, torch.autograd.grad(loss, parameters), strict=True
        ):
            parameter.detach().sub_(gradient)
        return loss.detach()

    graph, loss = captured(lambda: step(graphed))
    graphed.load_state_dict(eager.state_dict())
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_same_bits(loss, step(eager))
    assert_same_results(graphed.state_dict(), eager.state_dict())
