"""Numbers and dates as vectors, which the encoder adds to the tokens that spell them."""

import math
from collections.abc import Callable
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .configuration_mimir import MimirConfig
from .inputs import Inputs
from .layers import ZeroLinear

NUMBER, DATE = 0, 1
CALENDAR_FEATURES = 8
VALUES_A_MEAN = 10
NUDGES = 16


def signed_log(numbers: Tensor) -> Tensor:
    finite = torch.nan_to_num(numbers.float(), nan=0.0, posinf=0.0, neginf=0.0)
    return finite.sign() * finite.abs().log1p()


def days_since_1970(year: Tensor, month: Tensor, day: Tensor) -> Tensor:
    # Years are counted from March, which puts the leap day last.
    year = year - (month <= 2).long()
    day_of_year = (153 * ((month + 9) % 12) + 2) // 5 + day - 1
    days_from_year_0_to_1970 = 719_468
    return year * 365 + year // 4 - year // 100 + year // 400 + day_of_year - days_from_year_0_to_1970


def bin_features(values: Tensor, edges: Tensor) -> Tensor:
    """V x bins: 1 for each bin below the value, 0 for each above it, and a fraction for the bin that holds it.

    The first bin may go below 0 and the last above 1, so that values outside the edges still differ.
    """
    lower, upper, values = edges[:-1], edges[1:], values[:, None]
    widths = upper - lower
    filled = (values - lower) / torch.where(widths > 0, widths, 1.0)
    index = torch.arange(len(widths), device=edges.device)
    filled = torch.where(index > 0, filled.clamp(min=0), filled)
    filled = torch.where(index < len(widths) - 1, filled.clamp(max=1), filled)
    return torch.where(widths > 0, filled, (values >= upper).float())


def blurred_quantiles(values: Tensor, count: int) -> Tensor:
    """`count` rising edges with about as many values between each two. They are published, so none may be a value.

    The inner edges follow the means of runs of values, and the outer two are round numbers beyond all of them.
    """
    ordered = values.double().sort().values
    means = torch.stack([run.mean() for run in ordered.tensor_split(min(count, len(ordered) // VALUES_A_MEAN))])
    edges = F.interpolate(means[None, None], count, mode="linear", align_corners=True)[0, 0]
    step = 2 ** ((ordered[-1] - ordered[0]) / 4).log2().ceil()
    edges[0], edges[-1] = ((ordered[0] / step).floor() - 0.1) * step, ((ordered[-1] / step).ceil() + 0.1) * step
    # Many rows may share a value, which is then a mean too. So each edge moves a little, to where no value is near.
    tried = edges[:, None] + step * torch.linspace(0.001, 0.01, NUDGES)
    above = torch.searchsorted(ordered, tried).clamp(1, len(ordered) - 1)
    clearance = torch.minimum((tried - ordered[above - 1]).abs(), (tried - ordered[above]).abs())
    return tried.gather(1, clearance.argmax(1, keepdim=True))[:, 0].sort().values


class TypedValues(nn.Module):
    number_edges: Tensor
    day_edges: Tensor

    def __init__(self, config: MimirConfig) -> None:
        super().__init__()
        number_edges, day_edges = self.unfitted_edges(config.value_bins)
        self.register_buffer("number_edges", number_edges)
        self.register_buffer("day_edges", day_edges)
        self.hidden = nn.Linear(2 * config.value_bins + CALENDAR_FEATURES, config.width, bias=False)
        self.output = ZeroLinear(config.width, config.hidden_size, bias=False)

    @staticmethod
    def unfitted_edges(bins: int) -> tuple[Tensor, Tensor]:
        """Even bins for numbers from about -9e6 to 9e6, on the log scale, and for days from 1970 to 2050."""
        number_edges = torch.linspace(-16, 16, bins + 1, dtype=torch.float32)
        return number_edges, torch.linspace(0, 29_220, bins + 1, dtype=torch.float32)

    def fit_edges(self, numbers: Tensor, days: Tensor) -> None:
        """Spreads the edges as the training values are spread. A kind with too few values gets the unfitted edges."""
        kinds = zip((self.number_edges, self.day_edges), (signed_log(numbers), days.float()))
        for (edges, values), unfitted in zip(kinds, self.unfitted_edges(len(self.day_edges) - 1)):
            has_enough = len(values) >= 2 * VALUES_A_MEAN and values.min() < values.max()
            edges.copy_(blurred_quantiles(values, len(edges)) if has_enough else unfitted)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # The edges follow the device but not the dtype: bfloat16 would round a date to 128 days.
        number_edges, day_edges = self.number_edges, self.day_edges
        super()._apply(fn, recurse)
        if self.number_edges.dtype != torch.float32:
            self.number_edges = number_edges.to(self.number_edges.device, torch.float32)
            self.day_edges = day_edges.to(self.day_edges.device, torch.float32)
        return self

    def forward(self, inputs: Inputs) -> Tensor:
        """V x E: one vector for each typed value."""
        month, day = inputs.typed_month, inputs.typed_day
        days = days_since_1970(inputs.typed_year, month, day)
        weekday = (days + 3) % 7  # 1970-01-01 was a Thursday
        turns = torch.stack([(month - 1) / 12, (day - 1) / 31, weekday / 7, inputs.typed_second / 86_400], dim=-1)
        angles = 2 * math.pi * turns.float()
        number = bin_features(signed_log(inputs.typed_number), self.number_edges)
        date = torch.cat([bin_features(days.float(), self.day_edges), angles.sin(), angles.cos()], dim=-1)
        is_date = (inputs.typed_kind == DATE)[:, None]
        features = torch.cat([torch.where(is_date, 0.0, number), torch.where(is_date, date, 0.0)], dim=-1)
        return self.output(F.silu(self.hidden(features.to(self.hidden.weight.dtype))))
