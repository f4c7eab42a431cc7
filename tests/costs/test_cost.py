import pytest
import torch
from torch import nn

from nas.costs.counting import Cost, count_cost
from nas.layers import CircularConv2d, IntegratedConv2d, OptimalSeparableConv2d


class Network(nn.Module):
    def __init__(self, conv=nn.Conv2d):
        super().__init__()
        self.features = nn.Sequential(conv(4, 6, 3, 2, 1, groups=2), nn.BatchNorm2d(6))
        self.auxiliary = nn.Linear(6, 100)
        self.auxiliary_scale = nn.Parameter(torch.ones(()))
        self.classifier = nn.Linear(6, 5)

    def forward(self, x):
        x = self.features(x).mean((2, 3))
        return (self.classifier(x), self.auxiliary(x)) if self.training else self.classifier(x)


# On a 9×8 image: the convolution has 108 weights and 5×4 outputs, and the classifier 30 weights.
EXPECTED = Cost(parameters=(108 + 6) + 12 + 1 + (30 + 5), macs=108 * 20 + 30)


@pytest.mark.parametrize("conv", [nn.Conv2d, CircularConv2d, IntegratedConv2d])
@pytest.mark.parametrize("place", ["cpu", "meta", torch.float64])
def test_counts_match_arithmetic(conv, place):
    assert count_cost(Network(conv).to(place), (4, 9, 8)) == EXPECTED


def test_optimal_separable_convolution_costs_its_plan():
    assert count_cost(OptimalSeparableConv2d(62, 124, 3), (62, 5, 5)) == Cost(4288, 4288 * 25)


def test_a_shared_layer_has_its_weights_once_and_its_work_twice():
    conv = CircularConv2d(2, 2, 3, padding=1, bias=False)
    assert count_cost(nn.Sequential(conv, conv), (2, 4, 4)) == Cost(36, 2 * 36 * 16)


def test_counting_changes_nothing_and_allocates_no_image():
    model, state = Network(IntegratedConv2d), torch.get_rng_state()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert count_cost(model, (4, 2**20, 2**20)).macs == 108 * 2**38 + 30
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert model.training
    assert torch.equal(torch.get_rng_state(), state)
