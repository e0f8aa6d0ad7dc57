"""A linear classifier in closed form: linear discriminant analysis (Fisher, 1936)."""

from dataclasses import dataclass

import torch
from torch import Tensor

# This share of the mean variance is added to every direction's.
SHRINKAGE = 0.05
# A class's mean is drawn towards that of all samples, as if by this many more samples.
PRIOR_SAMPLES = 20
# Neighbouring samples are not independent, so the model's own logits would be far too sure. They
# are scaled to give a typical class's mean this margin, and class sizes count this many times.
MARGIN, SIZE_WEIGHT = 9.0, 4.0


@dataclass
class Moments:
    """Sums over labelled samples of D features and C classes. Those of several processes add up.

    Attributes:
        counts, sums: (C,) samples of each class, and (C, D) the sum of their features.
        products: (D, D) the sum of all samples' outer products.
    """

    counts: Tensor
    sums: Tensor
    products: Tensor

    @classmethod
    def of(cls, features: Tensor, shares: Tensor) -> "Moments":
        """From (N, D) features and (N, C) each class's share of a sample. Shares may sum to 0."""
        weighted = features * shares.sum(dim=1, keepdim=True)
        sums = shares.sum(dim=0), shares.T @ features, weighted.T @ features
        return cls(*(total.cpu().double() for total in sums))

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(
            self.counts + other.counts, self.sums + other.sums, self.products + other.products
        )


def fit_discriminant(moments: Moments) -> tuple[Tensor, Tensor]:
    """The (C, D) weight and (C,) bias of logits, if classes are Gaussians of one covariance Σ.

    logit_c(x) ∝ (μ_c − μ)ᵀ·Σ⁻¹·(x − (μ_c + μ) / 2) + SIZE_WEIGHT·log n_c

    A class without samples gets no weight and a low bias. Some class must have samples.
    """
    counts, sums = moments.counts[:, None], moments.sums
    centre = sums.sum(dim=0) / counts.sum()
    covariance = (moments.products - sums.T @ (sums / counts.clamp(min=1e-9))) / counts.sum()
    floor = SHRINKAGE * covariance.diagonal().mean() + 1e-9
    means = (sums + PRIOR_SAMPLES * centre) / (counts + PRIOR_SAMPLES)
    weight = torch.linalg.solve(covariance + floor * torch.eye(len(centre)), (means - centre).T).T
    bias = SIZE_WEIGHT * counts[:, 0].log1p() - (weight * (means + centre)).sum(dim=1) / 2

    present = moments.counts > 0
    distances = (weight * (means - centre)).sum(dim=1)[present]
    scale = MARGIN / distances.quantile(0.5).clamp(min=MARGIN)
    return (scale * weight).float(), (scale * bias - MARGIN * ~present).float()
