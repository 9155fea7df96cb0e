import copy

import numpy as np
import pytest
import torch
from torchvision.transforms.v2 import functional

from fdgcli import FdgError
from fdgcli.models.close_calls import embed_with_exact_decisions
from fdgcli.models.embed import Embedder, seconds_per_image, to_inputs
from fdgcli.models.fused_blocks import is_plain_transformer
from fdgcli.runtime.hardware import best_precision

from ..support import network_for, photos, settings_for

CPU = torch.device("cpu")
needs_bfloat16 = pytest.mark.skipif(best_precision(CPU) != "bfloat16", reason="needs a processor with bfloat16")
# A class token; the mean of the patches; attention pooling; two heads; a tail; a method inside; no transformer.
NETWORKS = [
    ("test_vit", "erm"),
    ("test_vit2", "erm"),
    ("test_vit3", "erm"),
    ("deit_tiny_distilled_patch16_224", "erm"),
    ("test_vit", "tail"),
    ("test_vit", "mixstyle"),
    ("test_resnet", "erm"),
]


def trained(backbone, method="erm"):
    """With no weight left at the 0 or 1 that it starts from, which would hide one that is dropped."""
    torch.manual_seed(0)
    network = network_for(backbone, method, 32).eval()
    for parameter in network.parameters():
        if parameter.ndim == 1 or not parameter.any():
            parameter.data += 0.2 * torch.randn_like(parameter)
    return network


def distance(found, expected):
    return float(((found - expected).norm(dim=1) / expected.norm(dim=1)).max())


@pytest.mark.parametrize(("backbone", "method"), NETWORKS)
@pytest.mark.parametrize(("precision", "least", "most"), [(None, 0, 1e-5), ("bfloat16", 1e-5, 0.03)])
def test_features_and_logits_are_those_of_the_network_in_float64(backbone, method, precision, least, most):
    network, inputs = trained(backbone, method), torch.randn(19, 3, 32, 32)
    with torch.no_grad():
        reference = copy.deepcopy(network).double()
        features, logits = reference.pooled_features(inputs), reference(inputs)
    found = Embedder(network, precision).of_inputs(inputs)
    assert least <= distance(found.features, features) < most
    assert distance(found.logits, logits) < 5 * most


def test_the_network_is_left_as_it_was_and_its_new_head_is_followed():
    network, inputs = trained("test_vit"), torch.randn(2, 3, 32, 32)
    before, embedder = copy.deepcopy(network.state_dict()), Embedder(network, "bfloat16")
    embedder.of_inputs(inputs)
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    network.backbone.head.weight.data.zero_()
    torch.testing.assert_close(embedder.of_inputs(inputs).logits[0], network.backbone.head.bias)


def test_the_head_that_fit_makes_keeps_the_fast_path_and_its_unit_length():
    network, inputs = network_for("test_vit", "erm", 32, recipe="ridge").eval(), torch.randn(2, 3, 32, 32)
    assert network.has_unit_features
    assert is_plain_transformer(network)
    torch.testing.assert_close(Embedder(network).of_inputs(inputs).logits, network(inputs))


def test_rows_give_what_their_images_do():
    class Stored:
        images = photos(40, 40)

        def read(self, rows):
            return self.images[rows]

    embedder, rows = Embedder(trained("test_vit")), np.arange(21)[::-1] % len(Stored.images)
    torch.testing.assert_close(embedder.of_rows(Stored(), rows), embedder(Stored.images[rows]))
    torch.testing.assert_close(embedder(Stored.images), embedder.exact(to_inputs(Stored.images, 32, CPU)))


@needs_bfloat16
def test_auto_keeps_float32_for_a_network_that_rounding_upsets():
    network = trained("test_vit")
    assert Embedder(network, "auto").precision == "bfloat16"
    # The last norm takes an offset away again, but bfloat16 has by then rounded off what was added to it.
    network.backbone.blocks[0].mlp.fc2.bias.data += 1000
    assert Embedder(network, "auto").precision == "float32"
    assert Embedder(network, "bfloat16").error > 0.1


def test_what_overflows_in_float16_is_done_in_float32():
    network, inputs = trained("test_vit"), torch.randn(2, 3, 32, 32)
    network.backbone.blocks[0].mlp.fc1.bias.data += 1e5
    torch.testing.assert_close(Embedder(network, "float16").of_inputs(inputs), Embedder(network).exact(inputs))


def test_an_unknown_precision_is_refused():
    with pytest.raises(FdgError, match="bfloat16"):
        Embedder(trained("test_vit"), "bfloat")


def test_a_backbone_is_timed_without_its_weights():
    assert min(seconds_per_image(settings_for(backbone="test_vit", image_size=32), CPU, "auto")) > 0


@pytest.mark.parametrize("size", [32, 24])
def test_inputs_are_those_of_torchvision(size):
    images = photos(32, 32)
    planes = functional.resize(torch.from_numpy(images).permute(0, 3, 1, 2) / 255, [size, size])
    expected = functional.normalize(planes, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    torch.testing.assert_close(to_inputs(images, size, CPU), expected, atol=1e-4, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["auto", "float16"])
def test_a_gpu_gives_the_classes_and_nearly_the_features_of_a_cpu(precision):
    network, inputs = trained("test_vit3"), torch.randn(200, 3, 32, 32)
    expected = Embedder(network).of_inputs(inputs)
    found, _ = embed_with_exact_decisions(Embedder(network.cuda(), precision), inputs.cuda())
    assert 1e-5 < distance(found.features.cpu(), expected.features) < 0.03
    assert torch.equal(found.logits.argmax(dim=1).cpu(), expected.logits.argmax(dim=1))


def test_its_results_are_float32_within_a_callers_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        found = Embedder(network_for("test_resnet", "erm", 32))(photos(32, 32))
    assert {part.dtype for part in found} == {torch.float32}
