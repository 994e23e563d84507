from opkiln.bench import _workloads
from opkiln.bench._families import attention


def test_evoformer(check_without_compiled_peers, monkeypatch):
    monkeypatch.setattr(_workloads, "EVOFORMER", [(2, 20, 2, 32)])
    check_without_compiled_peers(
        attention.evoformer, "attention_pair_grads_bfloat16_32", contenders=4
    )


def test_small_attention(check_benchmark, monkeypatch):
    monkeypatch.setattr(_workloads, "SMALL_ATTENTION", (2, 20, 2, 32))
    kernel = "attention_forward_bfloat16_32"
    for comparison in check_benchmark(attention.small_attention, kernel, rows=2):
        assert [each.contender for each in comparison.timings] == ["opkiln.ops", "torch"]


def test_block_sparse(check_without_compiled_peers, monkeypatch):
    monkeypatch.setattr(_workloads, "BLOCK_SPARSE", [(1, 2, 128, 16)])
    check_without_compiled_peers(attention.block_sparse, "attention_arrange", contenders=2)
