"""One of two gloo ranks: prints the bytes that ZeRO keeps beside bfloat16 weights after a step."""

import json

import torch

from tests.stacks import engines
from tests.test_memory import allocated
from tests.test_memory_fine_tuning import small


def main():
    engines.join("deepspeed")
    import deepspeed

    model, ids = small(), torch.arange(8).view(2, 4)
    adam, config = torch.optim.Adam(model.parameters()), engines.zero_config(2) | {"bf16": {"enabled": True}}
    engine = deepspeed.initialize(model=model, optimizer=adam, config=config)[0]
    engine.backward(engine(input_ids=ids, labels=ids).loss)
    engine.step()
    masters = [own for group in adam.param_groups for own in group["params"]]
    state = [x for own in masters for key, x in adam.state[own].items() if key != "step"]
    print(json.dumps({"master weights": allocated(masters), "optimizer state": allocated(state)}))


if __name__ == "__main__":
    main()
