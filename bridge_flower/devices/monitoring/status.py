"""What a peer says of itself to the watcher. It may be false, so only its form can be trusted."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from bridge_flower.devices.notices import printable

MAX_BYTES = 2**19

Text = Annotated[str, AfterValidator(lambda text: printable(text, 300))]
Count = Annotated[int, Field(ge=0, le=2**63 - 1)]
Number = Annotated[float, Field(ge=-1e300, le=1e300)]
Time = Annotated[float, Field(ge=0, le=2**35)]
"""Seconds since 1970."""


class LinkStatus(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    heard: bool = False
    """Whether the neighbour's packet was in time for the last exchange."""
    problem: Text = ""
    bytes_per_second: Annotated[Number, Field(ge=0)] | None = None
    """The rate at which its packets arrive, once they are ready."""
    score: Number | None = None
    """The detector's mean score for it."""
    suspect: bool = False
    unusual: bool = False
    """In place of `suspect`, if honest data could explain its messages."""


class Verdict(BaseModel):
    """What is wrong with a peer's own model."""

    model_config = ConfigDict(frozen=True)

    kind: Literal["lost", "stalled"]
    reason: Text


class DataStatus(BaseModel):
    """Of a peer's own files."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    samples: Count | None = None
    """How many it trains on."""
    newest: Time | None = None
    """When it last got new ones, by its own clock."""
    problem: Text = ""
    """Why it keeps its last good data, if it does."""
    lacking: Text = ""
    """A class or a value that its files have, and the schema has not."""
    notes: list[Text] = Field(default=[], max_length=5)
    """What else it leaves out."""
    drift: Text = ""
    """What differed most clearly, when its data last drifted."""
    drifted_at: Time | None = None

    def private(self) -> "DataStatus":
        """Leave out all that quotes the samples, or is computed from their values."""
        problem = self.problem and "Its log says why, which may quote its samples."
        return DataStatus(samples=self.samples, newest=self.newest, problem=problem)


class PrivacyStatus(BaseModel):
    """A peer's `Spent`."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    epsilon: Number
    budget: Number
    delta: Number
    steps: Count
    stopped: Text = ""


class PeerStatus(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    format: Literal[1] = 1
    state: Literal["joining", "training", "short", "finished"]
    """`short` means that it hears too few neighbours to screen."""
    round: Count
    rounds: Count | None = None
    """None if they are unlimited."""
    metric: Text = "accuracy"
    accuracy: Number | None = None
    loss: Number | None = None
    roster: Count = 0
    roster_digest: Text = ""
    time: Time
    certificate_expiry: Time | None = None
    storage: Text = ""
    """Why its results cannot be written, if so."""
    verdict: Verdict | None = None
    data: DataStatus | None = None
    privacy: PrivacyStatus | None = None
    neighbours: dict[Text, LinkStatus] = Field({}, max_length=2000)
