"""`traffic` on a mesh of 2 workers with 4 devices each, against bytes worked out by hand."""

import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxgrad
from benchmarks.accelerators import environment
from jaxgrad._measure.traffic import read_traffic
from tests.measure.links import BOTH, BY_HAND, BYTES, FSDP, WORKERS, figures, mapped, mesh_of, over


@pytest.mark.parametrize("name", BY_HAND)
def test_each_collective_on_each_link(name):
    assert figures(name, jax.devices()) == pytest.approx(BY_HAND[name][1])


@pytest.mark.slow
@pytest.mark.skipif(bool(environment.why_unavailable()), reason=str(environment.why_unavailable()))
def test_the_h100_programs_send_the_same():
    environment.install()
    found = json.loads(environment.run("-m", "tests.measure.links"))
    assert found == {name: pytest.approx(list(sent)) for name, (_, sent) in BY_HAND.items()}


def test_by_axis_divides_what_a_device_sends():
    report = mapped(lambda x: over(WORKERS)(over(FSDP)(over(BOTH)(over(FSDP)(x)))))
    assert report.by_axis == {(FSDP,): 3 * BYTES, BOTH: 1.75 * BYTES, (WORKERS,): BYTES}
    assert report.bytes_per_worker == 5.75 * BYTES
    assert "12.3 kB over fsdp, 7.17 kB over workers+fsdp, 4.1 kB over workers" in str(report)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("names", [BOTH, BOTH[::-1]])
@pytest.mark.parametrize("axis", BOTH)
def test_the_partitioners_collectives_whatever_the_order_of_axes_and_devices(kind, names, axis):
    sizes = {WORKERS: 2, FSDP: 4}
    devices = np.array(jax.devices())[[3, 6, 0, 5, 1, 7, 2, 4]].reshape([sizes[name] for name in names])
    mesh = Mesh(devices, names, axis_types=(kind, kind))
    x = jax.ShapeDtypeStruct((8, 1024), jnp.float32, sharding=NamedSharding(mesh, P(axis)))
    whole, n = NamedSharding(mesh, P()), sizes[axis]
    for fn, sent in [(lambda x: x.sum(0), 2 * (n - 1) / n * BYTES), (lambda x: x, (n - 1) / n * 8 * BYTES)]:
        report = jaxgrad.traffic(jax.jit(fn, out_shardings=whole), x)
        assert report.by_axis == {(axis,): sent}
        assert report.between_workers(WORKERS) == (4 * sent if axis == WORKERS else 0)
        assert report.inside_worker(WORKERS) == (4 * sent if axis == FSDP else 0)


def test_workers_over_several_axes():
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2, 2), ("site", FSDP, "host"))
    report = mapped(lambda x: over(("site", "host"))(over(FSDP)(x)), mesh=mesh)
    assert report.by_axis == {(FSDP,): BYTES, ("site", "host"): 1.5 * BYTES}
    assert report.between_workers(("site", "host")) == 2 * 1.5 * BYTES
    assert report.inside_worker(("site", "host")) == 2 * BYTES
    # A site holds two devices of each of the two rings, which each leave it once.
    assert report.between_workers("site") == 2 * 1.5 * BYTES
    assert report.inside_worker("site") == 2 * 1.5 * BYTES + 4 * BYTES


def test_workers_of_one_device():
    step = jax.pmap(over(WORKERS), WORKERS)
    report = jaxgrad.traffic(step, jax.ShapeDtypeStruct((4, 1024), jnp.float32))
    assert report.between_workers(WORKERS) == report.bytes_per_worker == 1.5 * BYTES
    assert report.inside_worker(WORKERS) == 0


def test_each_link_counts_the_branch_that_is_costliest_for_it():
    report = mapped(lambda x, which: lax.cond(which, over(WORKERS), over(FSDP), x), True)
    assert report.bytes_per_worker == 1.5 * BYTES
    assert (report.between_workers(WORKERS), report.inside_worker(WORKERS)) == (4 * BYTES, 6 * BYTES)


def test_a_budget_between_workers_ignores_the_other_link():
    def looping(axis):
        return mapped(lambda x, n: lax.fori_loop(0, n, lambda _, x: over(axis)(x), over(WORKERS)(x)), 3)

    looping(FSDP).assert_at_most(4 * BYTES, axis_name=WORKERS)
    with pytest.raises(AssertionError, match="sends 16,384 bytes"):
        looping(FSDP).assert_at_most(4 * BYTES - 1, axis_name=WORKERS)
    with pytest.raises(AssertionError, match="loop of unknown length"):
        looping(WORKERS).assert_at_most("1 GB", axis_name=WORKERS)


def test_an_axis_that_the_program_lacks_or_has_twice_is_refused():
    with pytest.raises(ValueError, match=r"data is not in the mesh.*'workers': 2, 'fsdp': 4"):
        mapped(over(WORKERS)).between_workers("data")
    with pytest.raises(ValueError, match="on no mesh"):
        jaxgrad.traffic(jnp.sin, 1.0).inside_worker(WORKERS)
    other = Mesh(np.array(jax.devices()).reshape(4, 2), BOTH)
    x = jax.ShapeDtypeStruct((8,), jnp.float32, sharding=NamedSharding(mesh_of(jax.devices()), P(WORKERS)))
    report = jaxgrad.traffic(jax.jit(jnp.sin, out_shardings=NamedSharding(other, P(WORKERS))), x)
    with pytest.raises(ValueError, match="on one mesh"):
        report.between_workers(WORKERS)


def written(kind, groups):
    line = f"%g = f32[8] {kind}(%x), channel_id=1, replica_groups={groups}, use_global_device_ids=true"
    text = (
        f"HloModule m, num_partitions=8\nENTRY %m () -> f32[] {{\n  %x = f32[1024] parameter(0)\n  {line}\n}}"
    )
    return read_traffic(text, (("a", 2), ("b", 2), ("c", 2)))


@pytest.mark.parametrize(
    ("groups", "axes"),
    [
        ("{}", "abc"),
        ("{{0,4},{1,5},{2,6},{3,7}}", "a"),
        ("{{0,3},{1,2},{4,7},{5,6}}", "bc"),
        ("[4,2]<=[8]", "c"),
        ("[4,2]<=[2,4]T(1,0)", "a"),
        ("[2,4]<=[2,2,2]T(1,0,2)", "ac"),
        ("[4,2]<=[2,2,2]T(2,0,1)", "b"),
        ("mesh['x'=2,'y'=4] {'x'}", "a"),
        ("mesh['x'=2,'u'=1,'y'=4] {'y','u'}", "bc"),
        ("mesh['x'=2,'y'=4] {'y':(1)2}", "b"),
        ("mesh['x'=2,'y'=4] {'y':(2)2,'x'}", "ac"),
        ("mesh['x'=8] {'x':(1)2,'x':(4)2}", "ac"),
        ("mesh['x'=4,'y'=2], device_ids=([2,4]T(1,0)) {'x'}", "bc"),
        ("mesh['x'=4,'y'=2], device_ids=([2,2,2]T(0,2,1)) {'x':(2)2}", "c"),
        ("mesh['x'=4,'y'=2], device_ids=(0,2,1,3,4,6,5,7) {'y'}", "b"),
    ],
)
def test_every_spelling_of_groups(groups, axes):
    (found,) = written("all-gather", groups).collectives
    assert found.axes == tuple(axes)


def test_unequal_groups_each_send_their_own_bytes():
    report = written("all-gather", "{{0,4},{1,2,3},{5},{6},{7}}")
    assert (report.between_workers("a"), report.inside_worker("a")) == (BYTES, 3 * 2 * BYTES)


def test_only_a_link_that_an_unread_collective_may_use_is_unknown():
    ragged = written("ragged-all-to-all", "[2,4]<=[8]")
    assert ragged.between_workers("a") == 0
    assert math.isnan(ragged.inside_worker("a"))
    unread = written("all-reduce", "a_new_notation")
    assert math.isnan(unread.between_workers("a"))
    assert math.isnan(unread.by_axis[None])
