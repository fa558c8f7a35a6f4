"""Every method, with what it needs and what it promises."""

from dataclasses import dataclass, field

from hosts import method


@dataclass
class Case:
    name: str
    robust: bool
    options: dict = field(default_factory=dict)
    tiny: bool = False
    """It has an exchange for each coordinate, and so is run on a model of four."""

    def __str__(self):
        return " ".join([self.name, self.text]).strip()

    @property
    def text(self):
        return ",".join(f"{key}={value}" for key, value in self.options.items())

    def make(self, b=1):
        return method(self.name, b, **self.options)


METHODS = [
    Case("bridge-t", robust=True),
    Case("bridge-m", robust=True),
    Case("bridge-k", robust=True),
    Case("bridge-b", robust=True),
    Case("robust", robust=True),
    Case("dgd", robust=False),
    Case("local", robust=False),
    Case("centralized", robust=False),
    Case("byrdie", robust=True),
    Case("byrdie", robust=True, options={"inner-steps": 2}, tiny=True),
    Case("kuwaranancharoen", robust=True),
    Case("brdso", robust=True),
    Case("mozi", robust=True),
    Case("icwtm", robust=True),
    Case("next", robust=False),
    Case("d-get", robust=False),
    Case("gt-sarah", robust=False),
    Case("rd-svm", robust=True),
    Case("clipped-gossip", robust=True),
    Case("cs-plus", robust=True),
    Case("nna", robust=True),
    Case("ios", robust=True),
    Case("balance", robust=True),
    Case("resist", robust=True),
    Case("geometric-median", robust=True),
    Case("multi-krum", robust=True),
    Case("centered-clipping", robust=True),
    Case("nnm", robust=True),
    Case("nnm+bridge-m", robust=True),
    Case("bucketing", robust=True),
    Case("bucketing+ios", robust=True, options={"size": 3}),
    Case("arc", robust=True),
    Case("arc+nnm+bridge-t", robust=True, options={"from-zero": True}),
    Case("caf", robust=True),
    Case("mean-around-median", robust=True),
    Case("ios-original", robust=True),
    Case("step-first", robust=True),
    Case("step-first+clipped-gossip", robust=True),
]
