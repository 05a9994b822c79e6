"""The pretend GPU refuses what CUDA refuses, and its own kernels are right. A real one must agree."""

import pytest
import torch
import torch.nn.functional as F
from harness import in_a_process
from torch.nn.attention import SDPBackend, sdpa_kernel
from watching import noting_waits

pytestmark = pytest.mark.gpu


def mixed_devices_are_refused():
    on_gpu = torch.ones(2, device="cuda")
    assert (on_gpu * torch.tensor(3.0)).tolist() == [3, 3]
    for mistake in (lambda: on_gpu + torch.ones(2), lambda: torch.cat([on_gpu, torch.ones(2)]), on_gpu.numpy):
        with pytest.raises((RuntimeError, TypeError), match="device"):
            mistake()


def waits_are_counted():
    values = torch.arange(4.0, device="cuda")
    for work, expected in (
        (lambda: values.where(values > 1, 0).sum(), 0),
        (lambda: torch.ones(2).pin_memory().cuda(non_blocking=True), 0),
        (lambda: values.sum().item(), 1),
        (lambda: values[values > 1], 1),
        (values.cpu, 1),
    ):
        with noting_waits() as waits:
            work()
        assert len(waits) == expected


def draws_follow_the_devices_seed_alone():
    def drawn(host_seed, device_seed):
        torch.default_generator.manual_seed(host_seed)
        torch.cuda.manual_seed(device_seed)
        return [torch.rand(3, device="cuda").tolist() for _ in range(2)]

    assert drawn(0, 0) == drawn(1, 0) != drawn(0, 1) and drawn(0, 0)[0] != drawn(0, 0)[1]


def attention_and_norms_have_the_cpus_gradients():
    drawn = torch.randn(4, 2, 2, 16, 8, generator=torch.Generator().manual_seed(0)).bfloat16()

    def results(device, dtype):
        q, k, v = (each.to(device, dtype).requires_grad_() for each in drawn[:3])
        output = F.rms_norm(F.scaled_dot_product_attention(q, k, v, is_causal=True), [8], eps=1e-6)
        return [each.cpu().float() for each in (output, *torch.autograd.grad(output, (q, k, v), drawn[3].to(output)))]

    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        with sdpa_kernel(backend):
            found = results("cuda", torch.bfloat16)
        torch.testing.assert_close(found, results("cpu", torch.float32), atol=0.06, rtol=0.02)


@pytest.mark.parametrize(
    "check",
    [
        mixed_devices_are_refused,
        waits_are_counted,
        draws_follow_the_devices_seed_alone,
        attention_and_norms_have_the_cpus_gradients,
    ],
)
def test_as_on_cuda(check):
    in_a_process(check)
