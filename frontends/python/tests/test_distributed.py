"""FSDP2 and tensor parallelism in two processes, which train as they do in eager."""

import copy
import os

import opweld
import torch
from torch import distributed, nn
from torch.distributed import _functional_collectives as functional_collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.testing import assert_close

from compiling import compiled


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(16)
        self.up = nn.Linear(16, 24)
        self.down = nn.Linear(24, 16)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def trained(model, batches):
    """The losses, the parameters after those steps, and what the model then infers."""
    optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, foreach=False)
    losses = []
    for x in batches:
        loss = (model(x) - x.flip(-1)).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    parameters = [whole(parameter) for parameter in model.parameters()]
    with torch.no_grad():
        return losses, parameters, model(batches[0])


def check(parallel):
    """`parallel` takes a model, and a function that compiles a module in place or does nothing."""
    torch.manual_seed(0)
    model = nn.Sequential(Block(), Block())
    torch.manual_seed(1 + distributed.get_rank())
    batches = torch.randn(4, 3, 2, 16)

    def compile_in_place(module):
        module.compile(backend="opweld", options={"fallback": False})

    torch._dynamo.reset()
    before = opweld.stats()["compiles"]
    found = trained(parallel(copy.deepcopy(model), compile_in_place), batches)
    assert opweld.stats()["compiles"] > before
    assert_close(found, trained(parallel(model, lambda _: None), batches))


def sharded(model, prepare):
    mesh = init_device_mesh("cpu", (2,))
    for block in model:
        prepare(block)
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def split_by_tensor(model, prepare):
    """Each process has half of the sequence, and half of each linear layer."""
    mesh = init_device_mesh("cpu", (2,))
    for block in model:
        plan = {
            "norm": SequenceParallel(),
            "up": ColwiseParallel(input_layouts=Shard(1)),
            "down": RowwiseParallel(output_layouts=Shard(1)),
        }
        parallelize_module(block, mesh, plan)
        prepare(block)
    return model


def communicate(x, state):
    """Collectives that are functional, in place, and needed by nothing that is returned."""
    world = distributed.group.WORLD
    later = functional_collectives.all_reduce(x.sin(), "sum", world)
    y = (x * 2).T.contiguous()
    distributed.all_reduce(y)
    state += 1
    distributed.all_reduce(state)
    gathered = x.new_empty(2 * len(x), x.shape[1])
    distributed.all_gather_into_tensor(gathered, y.T.contiguous() + state)
    functional_collectives.all_reduce(x.cos(), "max", world)
    return later.T * y, gathered.tanh()


def process(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    check(sharded)
    check(split_by_tensor)

    x = torch.randn(3, 5)
    ours, eager = torch.zeros(5), torch.zeros(5)
    for _ in range(2):
        assert_close([compiled(communicate)(x, ours), ours], [communicate(x, eager), eager])
    distributed.destroy_process_group()


def test_in_two_processes(tmp_path):
    torch.multiprocessing.spawn(process, (tmp_path / "store",), nprocs=2)
