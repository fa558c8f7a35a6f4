"""The ClientApp that `flwr run simulations` starts."""

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from bridge_flower.flower.bundled.device_client import run_device
from bridge_flower.flower.bundled.host_client import run_host
from bridge_flower.flower.bundled.plan_cache import PlanCache
from bridge_flower.flower.client import answer
from bridge_flower.flower.protocol import Payload, RunDevice, RunHost

app = ClientApp()
plans = PlanCache()


@app.train()
def train(message: Message, context: Context) -> Message:
    def handle(request: RunHost | RunDevice) -> Payload:
        if isinstance(request, RunHost):
            return run_host(request, plans.get(request.plan), context)
        return run_device(request, plans.get(request.plan), context)

    return answer(message, context, handle)
