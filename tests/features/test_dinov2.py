import pytest
import timm
import torch
import torch.nn.functional as F

from fastssl.networks import Student
from fastssl.networks.dinov2 import SMALL, shrink_input
from fastssl.networks.inference import for_inference
from fastssl.settings import Sides


def test_at_224_px_the_positions_are_the_authors_and_any_smaller_size_runs():
    network = timm.create_model(SMALL, depth=1)
    table = network.pos_embed[:, 1:].detach().reshape(1, 37, 37, 384).permute(0, 3, 1, 2)
    theirs = F.interpolate(table, scale_factor=(16.1 / 37, 16.1 / 37), mode="bicubic").permute(0, 2, 3, 1)
    shrink_input(network, Sides(224, 224))
    assert torch.equal(network.pos_embed[0, 1:], theirs.reshape(256, 384))
    shrink_input(network := timm.create_model(SMALL, depth=1), Sides(56, 112))
    timm.create_model(SMALL, depth=1, img_size=(56, 112)).load_state_dict(network.state_dict())
    assert network(torch.zeros(1, 3, 56, 112)).shape == (1, 384)


@pytest.mark.parametrize("options", [{}, {"global_pool": "avg"}, {"act_layer": "silu"}, {"qkv_bias": False}])
def test_a_network_for_inference_gives_timms_own_features_and_leaves_it_alone(options):
    torch.manual_seed(0)
    network = timm.create_model(SMALL, depth=2, img_size=56, num_classes=5, init_values=1.0, **options).eval()
    images = torch.randn(3, 3, 56, 56)
    expected = network.forward_head(network.forward_features(images), pre_logits=True)
    fast = for_inference(Student(network, "bf16", ends_in_classifier=True), torch.device("cpu"), "bf16")
    assert (fast.guess(images).features - expected).norm() < 0.02 * expected.norm()
    assert torch.equal(network.forward_head(network.forward_features(images), pre_logits=True), expected)
