"""The schema that is in force in a run: the file's, with what the rosters have added to it."""

from dataclasses import replace

from bridge_flower.common import ConfigError
from bridge_flower.data.growth import grown, grown_data
from bridge_flower.data.schema import Schema, load_schema
from bridge_flower.devices.fleet.federation_file import Federation
from bridge_flower.devices.local.carry_over import CANNOT_GROW
from bridge_flower.devices.trust.roster import Roster
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.tasks.kinds.builtin import BuiltinTask
from bridge_flower.tasks.models.resizing import Resizing


def schema_of(plan: Plan) -> Schema:
    """Return the schema of a run that can grow."""
    if not isinstance(plan.task, BuiltinTask):
        raise ConfigError(CANNOT_GROW)
    if not plan.config.data_schema:
        raise ConfigError("The federation file has no data-schema, so there is none to grow.")
    if plan.algorithm.fitted(1).min_neighbours != plan.algorithm.fitted(2).min_neighbours:
        raise ConfigError(
            f"{plan.config.algorithm} needs more neighbours for a larger model, so it cannot grow "
            "while it trains. Give the peers a grown data-schema, and restart them."
        )
    return load_schema(plan.config.data_schema)


def growth_key(federation: Federation) -> str:
    """What a roster adds holds for one run and one first schema."""
    return f"{federation.name} {federation.plan.identity.get('data-schema')}"


def schema_in_force(federation: Federation, roster: Roster) -> Schema:
    """The roster's additions come first, so their places are the same under an edited file."""
    written = schema_of(federation.plan)
    return grown(written.first, [*roster.grown.get(growth_key(federation), []), *written.added])


def plan_in_force(federation: Federation, roster: Roster) -> Plan:
    """Return the file's plan, which has no data yet, under the schema that is in force."""
    if growth_key(federation) not in roster.grown:
        return federation.plan
    return _under(federation.plan, schema_in_force(federation, roster))


def grown_plan(plan: Plan, schema: Schema) -> tuple[Plan, Resizing]:
    """Return a running device's plan under a grown schema. It reads no file, which could fail."""
    task, before = plan.task, schema_of(plan)
    assert isinstance(task, BuiltinTask)
    resizing = Resizing(before, schema, task.model.shapes)
    larger = replace(_under(plan, schema), loaded=grown_data(task.data, before, schema))
    # `cached_property` keeps it there. It would check the graph, in which former members remain.
    vars(larger).update(fitted=larger.fitted_to(resizing.layout(schema).size))
    return larger.with_members(plan.topology), resizing


def _under(plan: Plan, schema: Schema) -> Plan:
    return replace(plan, config=plan.config.model_copy(update={"data_schema": schema.text()}))
