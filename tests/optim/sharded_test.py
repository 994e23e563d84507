"""DTensors, on four ranks over gloo. Each case is held against one process with the whole model."""

import copy
import datetime

import pytest
import torch
import torch.distributed.checkpoint as checkpoint
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import opkiln.optim
from tests.mock_device.session import mock_gpus
from tests.support import ranks, references

RANKS = 4


def model():
    torch.manual_seed(0)
    # The last layer has fewer rows than there are ranks, so some of its shards are empty.
    return torch.nn.Sequential(torch.nn.Linear(9, 13), torch.nn.Tanh(), torch.nn.Linear(13, 1))


def train(network, optimizer, steps, clip=None):
    for step in steps:
        batch = torch.randn(5, 9, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        (network(batch) - 3).square().sum().backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(network.parameters(), clip)
        optimizer.step()


def whole(tensors):
    return [each.full_tensor() if isinstance(each, DTensor) else each for each in tensors]


def fsdp_follows_one_process(folder):
    meshes = [
        init_device_mesh("cpu", [RANKS]),
        init_device_mesh("cpu", [2, 2], mesh_dim_names=("copy", "shard")),
    ]
    for mesh in meshes:
        for name, reference in references.BY_NAME.items():
            sharded, plain = fully_shard(model(), mesh=mesh), model()
            ours = getattr(opkiln.optim, name)(sharded.parameters(), lr=0.05, max_grad_norm=2.0)
            train(sharded, ours, range(3))
            train(plain, reference(plain.parameters(), lr=0.05), range(3), clip=2.0)
            torch.testing.assert_close(whole(sharded.parameters()), list(plain.parameters()))


def fsdp_on_a_gpu(folder):
    with mock_gpus("gfx942") as machine:
        sharded, plain = fully_shard(model(), mesh=init_device_mesh("cpu", [RANKS])), model()
        train(sharded, opkiln.optim.Lamb(sharded.parameters(), max_grad_norm=2.0), range(2))
    train(plain, references.Lamb(plain.parameters()), range(2), clip=2.0)
    torch.testing.assert_close(whole(sharded.parameters()), list(plain.parameters()))
    assert "lamb_apply_float32" in {launch.kernel for launch in machine.launches}


def a_distributed_checkpoint_resumes_with_the_same_bits(folder):
    mesh = init_device_mesh("cpu", [RANKS])
    networks = [fully_shard(model(), mesh=mesh) for _ in range(2)]
    options = {"lr": 0.05, "state_dtype": torch.bfloat16, "stochastic_rounding": True}
    running, resumed = (opkiln.optim.AdamW(each.parameters(), **options) for each in networks)
    train(networks[0], running, range(2))
    checkpoint.save(
        {"all": dict(enumerate(get_state_dict(networks[0], running)))}, checkpoint_id=folder
    )
    weights, state = get_state_dict(networks[1], resumed)
    checkpoint.load({"all": {0: weights, 1: state}}, checkpoint_id=folder)
    set_state_dict(networks[1], resumed, model_state_dict=weights, optim_state_dict=state)
    for network, optimizer in zip(networks, (running, resumed), strict=True):
        train(network, optimizer, range(2, 4))
    torch.testing.assert_close(*(whole(each.parameters()) for each in networks), rtol=0, atol=0)


def spread(values, grads, mesh, layouts):
    params = []
    for value, grad, placements in zip(values, grads, layouts, strict=True):
        place = (
            (lambda t, p=placements: distribute_tensor(t.clone(), mesh, p))
            if placements
            else torch.clone
        )
        params.append(place(value))
        params[-1].grad = place(grad)
    return params


def random_bits_do_not_depend_on_the_sharding(folder):
    torch.manual_seed(0)
    layouts = [[Shard(0), Shard(0)], [Replicate(), Shard(0)], [Replicate(), Replicate()], None]
    values, grads = torch.randn(2, len(layouts), 11, 50).bfloat16()
    results = []
    for each in (layouts, [None] * len(layouts)):
        params = spread(values, grads, init_device_mesh("cpu", [2, 2]), each)
        opkiln.optim.AdamW(params, stochastic_rounding=True).step()
        results.append(whole(params))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def each_element_counts_once_in_the_norms(folder):
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", [2, 2])
    layouts = [[Shard(1), Shard(0)], [Shard(1), Replicate()], [Replicate(), Replicate()], None]
    values, grads = torch.randn(2, len(layouts), 7, 5)
    params, plain = spread(values, grads, mesh, layouts), spread(values, grads, mesh, [None] * 4)
    params[2].grad = DTensor.from_local(grads[2] / 2, mesh, [Partial(), Replicate()])
    pending = AsyncCollectiveTensor(params[1].grad.to_local())
    params[1].grad._local_tensor = pending
    opkiln.optim.Lamb(params, lr=0.1, eps=0.01, max_grad_norm=1.0).step()
    torch.nn.utils.clip_grad_norm_(plain, 1.0)
    references.Lamb(plain, lr=0.1, eps=0.01).step()
    torch.testing.assert_close(whole(params), plain)


def state_that_is_spread_otherwise_is_refused(folder):
    mesh = init_device_mesh("cpu", [RANKS])
    (param,) = spread(torch.ones(1, 8), torch.ones(1, 8), mesh, [[Shard(0)]])
    optimizer = opkiln.optim.Lion([param])
    optimizer.step()
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][0]["exp_avg"] = optimizer.state[param]["exp_avg"] = torch.ones(8)
    with pytest.raises(TypeError, match=r"exp_avg of .* must be spread over the ranks"):
        optimizer.step()
    with pytest.raises(ValueError, match="not spread over the ranks"):
        optimizer.load_state_dict(saved)


CASES = [
    fsdp_follows_one_process,
    fsdp_on_a_gpu,
    a_distributed_checkpoint_resumes_with_the_same_bits,
    random_bits_do_not_depend_on_the_sharding,
    each_element_counts_once_in_the_norms,
    state_that_is_spread_otherwise_is_refused,
]


def on_rank(rank, case, folder):
    store = torch.distributed.FileStore(str(folder / "store"), RANKS)
    patience = datetime.timedelta(seconds=120)
    torch.distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=RANKS, timeout=patience
    )
    case(folder / "checkpoint")
    torch.distributed.barrier()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_on_four_ranks(case, tmp_path):
    ranks.run(RANKS, on_rank, case, tmp_path)


@pytest.mark.parametrize("mark", ["_fsdp_flattened", "_is_flat_param"])
def test_fsdp1s_pieces_are_refused_where_norms_matter(mark):
    param = torch.nn.Parameter(torch.ones(3))
    setattr(param, mark, True)
    opkiln.optim.AdamW([param])
    for make in (opkiln.optim.Lamb, lambda params: opkiln.optim.AdamW(params, max_grad_norm=1.0)):
        with pytest.raises(ValueError, match="norms of whole parameters"):
            make([param])
