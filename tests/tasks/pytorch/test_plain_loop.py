"""One node, on the same batches, gives the model of a plain torch loop, whatever the module."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from own_tasks import ALONE, points, stop_at
from torch.nn import functional
from unlike_modules import TASKS, OwnLossInTraining

from bridge_flower import load_model, simulate
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan
from bridge_flower.runtime.results import writing
from bridge_flower.tasks.pytorch.module.model import FORWARD

pytestmark = pytest.mark.filterwarnings("ignore")
ROUNDS, LOCAL_STEPS, RATE = 4, 2, 0.2


def call(module, x, y):
    return module(x, y) if isinstance(module, OwnLossInTraining) else module(x)


def plain_loop(task, plan):
    """Of the plan it takes only the rows of each batch, and the seed of its dropout."""
    x, y = points()[0]
    torch.manual_seed(plan.config.seed)
    module, loss_of = task.model(), deepcopy(task.loss) or functional.cross_entropy
    if any(map(torch.nn.parameter.is_lazy, module.parameters())):
        module.eval()(x)
    optimiser = (task.optimizer or partial(torch.optim.SGD, lr=RATE))(module.train().parameters())

    def closure():
        optimiser.zero_grad()
        torch.manual_seed(seed)
        output = call(module, x[rows], y[rows])
        loss = output if isinstance(module, OwnLossInTraining) else loss_of(output, y[rows])
        loss.backward()
        return loss

    for step in range(ROUNDS * LOCAL_STEPS):
        rows, seed = plan.task.trainer.rows(0, step), plan.task.model.seed_of((0, step), FORWARD)
        if isinstance(optimiser, torch.optim.LBFGS):
            optimiser.step(closure)
        else:
            closure()
            optimiser.step()
    return module.eval()


@pytest.mark.parametrize(("seed", "name"), list(enumerate(TASKS)))
def test_a_stopped_and_resumed_run_loads_as_the_model_of_a_plain_loop(seed, name, monkeypatch):
    monkeypatch.setattr(writing, "draw_curves", lambda *_: None)  # it takes most of the time
    task, (x, y) = TASKS[name], points()[1]
    keys = ALONE | {"task": f"unlike_modules:{name}", "seed": seed, "batch-size": 16}
    keys |= {"rounds": ROUNDS, "local-steps": LOCAL_STEPS, "eval-every": 1, "checkpoint-every": 2}
    keys |= {} if task.optimizer else {"learning-rate": RATE, "weight-decay": 0.0}
    plain = plain_loop(task, make_plan(make_config(keys)))

    stop_at(3, keys)
    run = simulate(resume="cut")
    ours = load_model(run.out, task.model())

    close = partial(torch.testing.assert_close, rtol=1e-4, atol=2e-5)
    close(ours.state_dict(), plain.state_dict())
    expected = call(plain, x, y)
    close(call(ours, x, y), expected)
    logits = expected[0] if isinstance(expected, tuple) else expected
    accuracy = (logits.argmax(1) == y).double().mean().item()
    assert run.summary["accuracy"]["mean"] == pytest.approx(accuracy)
