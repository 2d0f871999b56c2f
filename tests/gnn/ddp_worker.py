import torch

from tests.gnn.graphs import NODES
from tests.gnn.test_encoder import encoder
from tests.support import assert_near, join_ranks

if __name__ == "__main__":
    rank, whole, own = join_ranks(), encoder(), torch.nn.parallel.DistributedDataParallel(encoder())
    for x in torch.randn(2, 2, NODES, 4, 3):
        whole(x)[0].mean().backward()
        own(x[rank])[0].mean().backward()
    for ours, expected in zip(own.parameters(), whole.parameters(), strict=True):
        assert_near(ours.grad, expected.grad)
    torch.distributed.destroy_process_group()
    print("matched")
