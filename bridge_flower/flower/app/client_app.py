"""The ClientApp that `flwr run simulations` starts."""

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from bridge_flower.flower.app import device_client, host_client
from bridge_flower.flower.records import NOTE
from bridge_flower.flower.seating import introduce, plain_errors

app = ClientApp(mods=[plain_errors])
app.query()(host_client.snapshot)


@app.train()
def train(message: Message, context: Context) -> Message:
    note = message.content.config_records[NOTE]
    if "hello" in note:
        return introduce(message, context)
    serve = device_client.train if "run" in note else host_client.train
    return serve(message, context)
