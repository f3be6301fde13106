"""Random changes to a schedule. They know no dependence, so the validator must refuse many."""

from dataclasses import replace

from tilegen.schedule import ASSIST, COMPUTE, LOAD, MMA, ROLES

LAST_STAGE = 2


def move(random, schedule, tiles):
    operations = list(schedule.operations)
    moved = operations.pop(random.randrange(len(operations)))
    operations.insert(random.randint(0, len(operations)), moved)
    return replace(schedule, operations=operations)


def swap(random, schedule, tiles):
    """Only the order within a role matters, so this swaps two neighbours there."""
    operations, role = list(schedule.operations), random.choice(schedule.operations).role
    places = [n for n, operation in enumerate(operations) if operation.role == role]
    pair = places[random.randrange(max(len(places) - 1, 1)) :][:2]
    operations[pair[0]], operations[pair[-1]] = operations[pair[-1]], operations[pair[0]]
    return replace(schedule, operations=operations)


def restage(random, schedule, tiles):
    name = random.choice(schedule.operations).name
    return schedule.moved(name, stage=random.randint(0, LAST_STAGE))


def rotate(random, schedule, tiles):
    """The end of a trip runs with the next one, anywhere among that one's operations."""
    in_time = sorted(schedule.operations, key=lambda operation: operation.stage)
    late = in_time[random.randrange(len(in_time)) :]
    early = [each for each in schedule.operations if each not in late]
    late = [each._replace(stage=min(each.stage + 1, LAST_STAGE)) for each in late]
    turns = random.sample([early] * len(early) + [late] * len(late), len(in_time))
    return replace(schedule, operations=[turn.pop(0) for turn in turns])


def flatten(random, schedule, tiles):
    in_time = sorted(schedule.operations, key=lambda operation: operation.stage)
    return replace(schedule, operations=[each._replace(stage=0) for each in in_time])


def reassign(random, schedule, tiles):
    """Another role for one operation, or for a run of them."""
    start = random.randrange(len(schedule.operations))
    role = random.choice([*ROLES, ASSIST, COMPUTE])
    for operation in schedule.operations[start : start + random.choice([1, 1, 1, 2])]:
        schedule = schedule.moved(operation.name, role=role)
    return schedule


def assist(random, schedule, tiles):
    """A pass over tensor memory goes to the further warpgroup, or comes back."""
    sweeps = [each for each in schedule.operations if each.name.startswith(("update", "store"))]
    name, role, _ = random.choice(sweeps or schedule.operations)
    return schedule.moved(name, role=COMPUTE if role == ASSIST else ASSIST)


def issue(random, schedule, tiles):
    for operation in (each for each in schedule.operations if each.name.startswith("mma ")):
        schedule = schedule.moved(operation.name, role=MMA)
    return schedule


def dissolve(random, schedule, tiles):
    """The author's threads take over all the work of another role."""
    role = random.choice([LOAD, MMA, MMA, ASSIST])
    for operation in (each for each in schedule.operations if each.role == role):
        schedule = schedule.moved(operation.name, role=COMPUTE)
    return schedule


def rebudget(random, schedule, tiles):
    roles = [
        role._replace(registers=max(8, role.registers + random.choice([-32, -8, 0, 0, 8, 3])))
        for role in schedule.roles
    ]
    return replace(schedule, roles=random.choice([roles, roles, ()]))


def deepen(random, schedule, tiles):
    names = [name for name, _ in schedule.depths] * 2 + [tile.name for tile in tiles]
    depth = {random.choice(names): random.choice([1, 1, 2, 2, 3, 4])}
    return replace(schedule, depths=dict(schedule.depths) | depth)


def deepen_all(random, schedule, tiles):
    depths = {name: random.randint(1, 4) for name, _ in schedule.depths}
    return replace(schedule, depths=depths)


def alias(random, schedule, tiles):
    aliases = list(schedule.aliases)
    if aliases and random.random() < 0.4:
        aliases.pop(random.randrange(len(aliases)))
        return replace(schedule, aliases=aliases)
    scope = random.choice(tiles).scope
    names = [tile.name for tile in tiles if tile.scope == scope and len(tile.shape) == 2]
    group = random.sample(names, min(len(names), random.choice([2, 2, 2, 3])))
    group = sorted(group, key=names.index) if random.random() < 0.8 else group
    others = [each for each in aliases if not set(each) & set(group)]
    depth = random.choice([1, 1, 2])
    depths = dict(schedule.depths) | dict.fromkeys(group, depth)
    return replace(schedule, aliases=[*others, group], depths=depths)


def reslice(random, schedule, tiles):
    slices = random.choice([1, 2, 2, 2, 3, 4])
    return replace(schedule, slices=slices, roles=random.choice([(), (), schedule.roles]))


def toggle_prefetch(random, schedule, tiles):
    return replace(schedule, prefetch=not schedule.prefetch)


WEIGHTS = {
    move: 4,
    swap: 3,
    restage: 3,
    rotate: 5,
    flatten: 0.5,
    reassign: 2,
    assist: 3,
    issue: 0.7,
    dissolve: 0.7,
    rebudget: 0.5,
    deepen: 3,
    deepen_all: 1.5,
    alias: 5,
    reslice: 2,
    toggle_prefetch: 2,
}


def some_changes(random):
    return random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=random.randint(2, 7))


def mutated(random, change, schedule, tiles):
    """After `change`, and at times another that could make it valid. `tiles` are the loop's."""
    schedule = change(random, schedule, tiles)
    if random.random() < 0.3:
        schedule = random.choice([move, restage, deepen, flatten])(random, schedule, tiles)
    return replace(schedule, lines=())
