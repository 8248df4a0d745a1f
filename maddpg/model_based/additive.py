"""A quick regression in closed form: a sum of broken lines."""

import torch
import torch.nn.functional as F
from torch import Tensor

PIECES, RIDGE = 6, 1e-2


class Additive:
    """For the (R, inputs) standardised rows `x`.

    Each input has a line of its own. So do so many fixed `mixtures` of them, for interactions.
    """

    def __init__(self, x: Tensor, mixtures: int = 0) -> None:
        self.knots = x.quantile(torch.arange(PIECES).to(x) / PIECES, 0)
        mixing = torch.randn(x.shape[1] + 1, mixtures, generator=torch.Generator().manual_seed(0))
        self.mixing = mixing.to(x)
        self.basis = self.expand(x)
        basis = self.basis.double()
        gram = basis.T @ basis + RIDGE * torch.eye(basis.shape[1]).to(basis)
        self._solver = (basis @ gram.inverse()).T.float()

    def expand(self, x: Tensor) -> Tensor:
        """Its product with the `coefficients` is the prediction."""
        own, mixed = (x[:, None] - self.knots).flatten(1), F.pad(x, (0, 1), value=1) @ self.mixing
        return F.pad(torch.cat([own, mixed], 1).relu(), (0, 1), value=1)

    def coefficients(self, y: Tensor) -> Tensor:
        return self._solver @ y

    def residuals(self, y: Tensor) -> Tensor:
        """Of (..., R, outputs)."""
        return y - self.basis @ self.coefficients(y)
