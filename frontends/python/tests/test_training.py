"""Small models follow eager's loss curve, alone and under DistributedDataParallel."""

import copy
import os
from functools import partial

import pytest
import torch
from torch import distributed, nn

STEPS = 200


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(10, 32), nn.Linear(32, 10)
        self.layer = nn.TransformerEncoderLayer(32, 4, 64, 0, "gelu", batch_first=True)

    def forward(self, tokens):
        return self.head(self.layer(self.embedding(tokens))[:, -1])

    @staticmethod
    def batch():
        tokens = torch.randint(10, (16, 6))
        return tokens, tokens.max(1).values


class Convolutional(nn.Sequential):
    def __init__(self):
        first = nn.Conv2d(2, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()
        super().__init__(*first, nn.MaxPool2d(3, 2, 1), nn.Flatten(), nn.Linear(128, 4))

    @staticmethod
    def batch():
        images = torch.randn(16, 2, 8, 8)
        return images, images[:, 0, ::4, ::4].flatten(1).argmax(1)


def losses(model, batches):
    optimiser, curve = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9), []
    for x, labels in batches:
        loss = nn.functional.cross_entropy(model(x), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        curve.append(loss.item())
    return torch.tensor(curve)


def check(kind, seed=0, wrap=lambda model: model):
    torch.manual_seed(seed)
    eager, batches = kind(), [kind.batch() for _ in range(STEPS)]
    ours = copy.deepcopy(eager)
    found = losses(
        torch.compile(wrap(ours), backend="opweld", options={"fallback": False}), batches
    )
    expected = losses(wrap(eager), batches)
    torch.testing.assert_close(found, expected, rtol=0.01, atol=0)
    assert found[-10:].mean() < 0.9 * found[:3].mean()
    torch.testing.assert_close(ours.state_dict(), eager.state_dict(), rtol=0.01, atol=1e-3)


@pytest.mark.parametrize("kind", [Transformer, Convolutional])
def test_training(kind):
    check(kind)


class Residual(nn.Module):
    """Its images are wide enough to be saved with their channels last."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 32, 5, 2, 2), nn.BatchNorm2d(32), nn.Tanh(), nn.MaxPool2d(3, 2, 1)
        )
        self.inner = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.GroupNorm(8, 32), nn.SiLU())
        self.head = nn.Sequential(
            nn.Conv2d(32, 32, 3, 2, 1, groups=32), nn.Conv2d(32, 16, 1), nn.AvgPool2d(2)
        )

    def forward(self, x):
        x = self.stem(x)
        return self.head(x + self.inner(x))


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_gradients_of_a_convolutional_network(dynamic):
    torch._dynamo.reset()
    torch.manual_seed(0)
    model, x = Residual(), torch.randn(4, 3, 48, 61)
    exact = copy.deepcopy(model).double()
    ours = torch.compile(model, backend="opweld", dynamic=dynamic, options={"fallback": False})
    ours(x).square().sum().backward()
    exact(x.double()).square().sum().backward()
    found, expected = (
        torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (model, exact)
    )
    assert (found - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.filterwarnings("ignore:.*[Pp]rofiler")
@pytest.mark.parametrize(
    "kind", [partial(torch.optim.AdamW, amsgrad=True), partial(torch.optim.SGD, momentum=0.9)]
)
def test_an_optimisers_step_with_clipping(kind):
    def trained(wrap):
        torch._dynamo.reset()
        torch.manual_seed(0)
        parameters = [nn.Parameter(torch.randn(shape)) for shape in [(40, 7), (3,), ()]]
        optimiser = kind(parameters, lr=0.1, weight_decay=0.01, foreach=True)

        @wrap
        def step():
            nn.utils.clip_grad_norm_(parameters, 5.0, foreach=True)
            optimiser.step()

        for _ in range(4):
            for parameter in parameters:
                parameter.grad = torch.randn_like(parameter)
            step()
        return parameters

    found = trained(torch.compile(backend="opweld", options={"fallback": False}))
    torch.testing.assert_close(found, trained(lambda step: step))


def replica(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    for kind in (Transformer, Convolutional):
        check(kind, rank, nn.parallel.DistributedDataParallel)
    distributed.destroy_process_group()


def test_training_in_two_processes(tmp_path):
    torch.multiprocessing.spawn(replica, (tmp_path / "store",), nprocs=2)
