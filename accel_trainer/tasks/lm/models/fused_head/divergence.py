"""How far a student's distribution of the next token is from a teacher's, over the whole vocabulary.

With the teacher's distribution t, the student's s, and m = beta t + (1 - beta) s (Agarwal et al., 2024):

    beta = 0    KL(t || s)
    beta = 1    KL(s || t)
    between     beta KL(t || m) + (1 - beta) KL(s || m)

Only one chunk's logits are held at a time. The backward pass computes them again.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from accel_trainer import never_compiled, on_gpu
from accel_trainer.tasks.lm.models.fused_head.loss import ScoredHead

CPU_LOGITS = 2**22  # In a chunk.
GPU_LOGITS = 2**26
FEWEST_ROWS = 64


@never_compiled  # It would unroll the loop.
def divergences(student: ScoredHead, teacher: ScoredHead, beta: float, temperature: float) -> Tensor:
    """(2, targets): the divergence at each target, and the student's cross-entropy there, which has no gradient."""
    size = max(FEWEST_ROWS, (GPU_LOGITS if on_gpu(student.hidden) else CPU_LOGITS) // student.vocabulary)

    def of_chunk(rows: slice) -> Tensor:
        logits = student.logits(rows)
        with torch.no_grad():
            of_teacher = (teacher.logits(rows) / temperature).log_softmax(1)
            cross_entropy = F.cross_entropy(logits, student.targets[rows], reduction="none")
        of_student = (logits / temperature).log_softmax(1)
        return torch.stack([_divergence(of_student, of_teacher, beta), cross_entropy])

    chunks = [slice(start, start + size) for start in range(0, max(1, len(student.hidden)), size)]
    if len(chunks) == 1 or not torch.is_grad_enabled():
        return torch.cat([of_chunk(rows) for rows in chunks], 1)
    return torch.cat([checkpoint(of_chunk, rows, use_reentrant=False, preserve_rng_state=False) for rows in chunks], 1)


def _divergence(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """From log-probabilities, (rows, vocabulary), to (rows,)."""
    if beta == 0:
        return _kl(teacher, student)
    if beta == 1:
        return _kl(student, teacher)
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log(1 - beta))
    return beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return (first.exp() * (first - second)).sum(1)
