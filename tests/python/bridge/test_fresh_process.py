"""What can be seen only in a process that has done nothing else yet."""

import pytest

from fresh_process import output_of


def test_neither_importing_nor_eager_training_loads_transformers_or_the_compiler():
    program = """
        import sys
        import octavo
        import torch

        heavy = {"transformers", "torch._dynamo", "torch._inductor", "triton", "sympy"}
        print(sorted(heavy & set(sys.modules)))
        octavo.convert(torch.nn.Linear(4, 4), force=True)(torch.ones(2, 4)).sum().backward()
        print(sorted(heavy & set(sys.modules)))
    """
    assert output_of(program) == ["[]", "[]"]


def test_the_backend_is_found_without_importing_the_package():
    assert output_of("import torch; print('octavo' in torch.compiler.list_backends())") == ["True"]


@pytest.mark.gpu
def test_importing_starts_no_context_and_octavo_may_be_a_threads_first_cuda_call():
    program = """
        from concurrent.futures import ThreadPoolExecutor
        import octavo
        import torch

        print("context:", torch.cuda.is_initialized() or torch._C._cuda_hasPrimaryContext(0))

        x, weight, gradient = (torch.ones(256, 256, device="cuda") for _ in range(3))
        leaves = x.requires_grad_(), weight.requires_grad_()
        # With free blocks of both size classes at hand, PyTorch's allocator has no need to call
        # CUDA, which would give the thread a context before Octavo runs.
        blocks = [torch.empty(size, device="cuda") for size in [2**17] * 32 + [2**24]]
        del blocks

        y = ThreadPoolExecutor().submit(octavo.linear, *leaves).result()
        for result in (y, *torch.autograd.grad(y, leaves, gradient)):
            print(result.detach().cpu().round().unique().tolist())
    """
    assert output_of(program) == ["context: False", "[256.0]", "[256.0]", "[256.0]"]
